"""One optimizer step: accumulate, normalise, clip, guard, update.

Gradients are summed over micro-batches and ranks, and divided once, by the summed count. That is
why any split gives one process's gradient on the whole batch. Normalising, unscaling and clipping
make one divisor, which stays on the device with the flag that skips the update. Only fp16,
`guard.spike` and a shared `"auto"` micro-batch size make the host wait for a step's result.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.callbacks.base import Hooks
from truestep.data.batches import Batch
from truestep.data.build import StepLoader
from truestep.data.seeding import seed_generators
from truestep.distributed.control import Ballot
from truestep.errors import TrainingError, UsageError
from truestep.guards import LossScale, Skips
from truestep.losses.contract import Loss, Number
from truestep.metrics.accumulator import Outcome
from truestep.parallel.base import Engine, Learned
from truestep.utils.messages import say

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


@dataclass(slots=True)
class Passes:
    """The forward and backward passes over a step's micro-batches."""

    losses: list[Loss]
    """This rank's."""
    total: Tensor
    count: Number
    """Over all ranks, like `total`."""
    scale: float


class Step:
    def __init__(self, engine: Engine, feed: StepLoader, hooks: Hooks) -> None:
        self._engine, self._feed, self._hooks = engine, feed, hooks
        self._config = config = engine.config
        self.skips = Skips(config.guard)
        fp16 = config.precision == "fp16"
        self.loss_scale = LossScale(config.loss_scale, config.batch_size) if fp16 else None
        # An embedding with max_norm changes its weight in the forward pass.
        self._passes_write = any(getattr(each, "max_norm", None) for each in engine.model.modules())
        self._constant = functools.cache(self._make_constant)
        self.ballot: Ballot | None = None

    def run(self, data: Batch, number: int) -> Outcome:
        """Make step `number`, counted from 1."""
        engine, hooks = self._engine, self._hooks
        if self._passes_write:
            engine.before_write()
        hooks("on_backward_start")
        self.seed(number)
        learn = functools.partial(self._learn, number=number)
        losses, norm, skipped = engine.perform(data, learn, alone=not hooks.interrupt_steps)
        hooks("on_update_end")
        return Outcome(number, losses, norm, skipped, data.samples, data.indices, data.ends_epoch)

    def _learn(self, data: Batch, number: int) -> Learned:
        engine, hooks = self._engine, self._hooks
        if engine.buffers:
            engine.buffers.remember()
        passes = self._accumulate(data, number)

        divisor = self._divisor(passes)
        if hooks.see_gradients:
            engine.divide_gradients(divisor)
            divisor = 1.0
        engine.divisor = divisor
        hooks("on_backward_end")

        norm = engine.gradient_norm() / divisor
        skip = self._must_skip(passes.total, norm)
        if number == 1:
            self._check_something_learns(passes)
        hooks("on_update_start")
        engine.before_write()
        engine.update(self._clipped(divisor, norm), skip, lambda: self._reevaluate(data, number))
        engine.discard()
        if engine.buffers:
            engine.buffers.settle(skip)
        return Learned(passes.losses, norm, skip)

    def _accumulate(self, data: Batch, number: int) -> Passes:
        """Leave the summed gradient in the model, repeating the passes until they succeed."""
        while True:
            passes = self._passes(data)
            if passes is None:
                data = self._halved(data, number)
            elif self.loss_scale is None or not self._overflowed(passes, self.loss_scale, number):
                return passes
            self._start_over(number)

    def _start_over(self, number: int) -> None:
        self._engine.discard()
        self._engine.buffers.revert()
        self.seed(number)

    def seed(self, number: int) -> None:
        seed_generators(self._engine.device, self._config.seed, number, self._engine.seed_rank)

    def _passes(self, data: Batch) -> Passes | None:
        """Run all micro-batches and sum over the ranks. None if any rank ran out of memory."""
        engine, adapts = self._engine, self._config.micro_batch_size == "auto"
        scale = self.loss_scale.factor if self.loss_scale else 1.0
        try:
            losses, fits = engine.backward(data.micro_batches, scale), True
        except (RuntimeError, MemoryError) as error:
            if not (adapts and _is_out_of_memory(error)):
                raise
            losses, fits = [], False

        total, count = (losses[0].total, losses[0].count) if losses else (self._constant(0.0), 0.0)
        for loss in losses[1:]:
            total, count = total + loss.total, count + loss.count
        if engine.world.size > 1:
            votes = self.ballot.cast() if self.ballot else ()
            own = torch.stack([total, self._on_device(count).to(total.dtype)])
            sums = engine.synchronise(torch.cat([own, self._constant((not fits, *votes))]))
            total, count, fits = sums[0], sums[1], not (adapts and sums[2])
            if self.ballot:
                self.ballot.receive(sums[3:])
        return Passes(losses, total, count, scale) if fits else None

    def _divisor(self, passes: Passes) -> Number:
        """A step with no targets at all has a gradient of zero, not of 0/0."""
        count = passes.count + (passes.count == 0)
        return count if passes.scale == 1 else count * passes.scale

    def _clipped(self, divisor: Number, norm: Tensor) -> Tensor:
        limit = self._config.clip_norm
        if limit is None:
            return self._on_device(divisor)
        return (norm + self._constant(_CLIP_EPSILON)).clamp_min_(limit).mul_(divisor / limit)

    def _must_skip(self, total: Tensor, norm: Tensor) -> Tensor:
        """1.0 if the loss or the gradient is not finite, else 0.0. The same on every rank."""
        if self._config.guard.spike and self.skips.is_spike(float(norm)):
            return self._constant(1.0)
        both = total + norm
        both -= both  # 0 if finite, and otherwise NaN, which alone differs from itself
        return both.ne_(both).float()

    def _overflowed(self, passes: Passes, loss_scale: LossScale, number: int) -> bool:
        if not math.isfinite(passes.total):  # no scale mends the loss itself: skip the step
            return False
        if math.isfinite(self._engine.gradient_norm()):
            loss_scale.succeeded(float(passes.count))
            return False
        loss_scale.overflowed(number, float(passes.count))
        return True

    def _halved(self, data: Batch, number: int) -> Batch:
        halved = self._feed.halve(data)
        if halved is None:
            raise TrainingError(
                f"Step {number} runs out of memory with one sample a pass. Try precision='bf16', "
                "parallel.activation_checkpointing, or parallel.engine='fsdp' on more devices."
            )
        say(
            f"Out of memory at step {number}: micro-batches now hold {self._feed.micro_batch_size}."
        )
        return halved

    def _check_something_learns(self, passes: Passes) -> None:
        if (
            not any(self._engine.world.all_gather_object(self._engine.has_gradients()))
            and passes.count
        ):
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for .detach(), "
                ".item(), argmax or no_grad between the model and the loss."
            )

    def _on_device(self, number: Number) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(self._engine.device)
        return torch.full((), number, dtype=torch.float32, device=self._engine.device)

    def _make_constant(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._engine.device)

    def _reevaluate(self, data: Batch, number: int) -> Tensor:
        """The mean loss and its gradient at the present weights, for L-BFGS."""
        self._start_over(number)
        passes = self._accumulate(data, number)
        divisor = self._divisor(passes)
        norm = self._engine.gradient_norm() / divisor
        self._engine.divide_gradients(self._clipped(divisor, norm))
        return passes.total * passes.scale / divisor


def _is_out_of_memory(error: Exception) -> bool:
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(text in str(error) for text in ("out of memory", "can't allocate memory"))
