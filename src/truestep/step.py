"""One optimizer step: accumulate the gradient, reduce it, clip it, check it and apply it.

The gradients of summed losses are added up over micro-batches and ranks, and divided by the summed
target count. That is why any split gives one process's gradient on the whole batch. Dividing,
undoing fp16's loss scale and clipping are folded into one number, `grad_scale`. It stays on the
device with `found_inf`, the flag that skips an update, so the host does not wait for either.
"""

import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from truestep.callbacks.runner import CallbackRunner
from truestep.config import Config
from truestep.data.batches import Batch
from truestep.data.seeding import seed_generators
from truestep.diagnostics.split_check import SplitCheck
from truestep.distributed.control import OUT_OF_MEMORY, ControlFlags
from truestep.errors import UsageError
from truestep.losses.contract import Loss, LossFunction, Number
from truestep.losses.exact_count import with_exact_count
from truestep.metrics.accumulator import StepResult
from truestep.optim import grad_hooks
from truestep.optim.grad_scaler import GradScaler
from truestep.optim.optimizers import may_draw_random_numbers
from truestep.optim.skip_policy import SkipPolicy
from truestep.parallel.engine import Engine
from truestep.parallel.grads import divide_grads, grad_norm, has_grads
from truestep.state.module_state import ModuleState, StepSnapshot
from truestep.utils.memory import is_out_of_memory, keep_freed_memory

# On these devices the control flags are sent in the gradients' all-reduce. On an accelerator,
# reading them would stall the host, so they are exchanged on the CPU instead.
_FLAGS_WITH_GRADIENTS_ON = ("cpu",)
_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_OPTIMIZER_SEED_RANK = -1  # seeds in place of the rank, so all optimizers draw the same numbers


@dataclass(slots=True)
class Gradients:
    """What is known about the gradient that the parameters now hold."""

    batch: Batch
    losses: list[Loss]
    """One loss for each of this rank's micro-batches."""
    total: Tensor
    count: Number
    """The number of targets. It and `total`, the loss, are summed over all ranks."""
    grad_scale: Number
    """The gradient divided by this is the gradient of the mean loss."""


@dataclass(eq=False)
class TrainStep:
    engine: Engine
    loss: LossFunction
    config: Config
    callbacks: CallbackRunner
    control: ControlFlags
    module_state: ModuleState
    split_check: SplitCheck
    phase: Literal["idle", "forward", "reducing", "updating"] = "idle"
    """How far the present step has come, which decides whether an error can be undone."""

    def __post_init__(self) -> None:
        config, self._dims = self.config, self.engine.dims
        self._params = list(self.engine.params.values())
        self._constant = functools.cache(self._tensor)  # a number as a tensor on the device
        self._exact_count_loss = with_exact_count(self.loss)
        keep_freed_memory()
        self.skip_policy = SkipPolicy(config.guard)
        self.scaler = None
        if config.precision == "fp16":
            self.scaler = GradScaler(config.loss_scale, config.batch_size)
        self._reduces_flags = self._dims.device.type in _FLAGS_WITH_GRADIENTS_ON

    def seed(self, number: int) -> None:
        """Every random draw in a step follows from the run's seed, the step and the rank."""
        seed_generators(self._dims.device, self.config.seed, number, self._dims.seed_rank)

    def compute_gradients(self, batch: Batch, number: int, snapshot: StepSnapshot) -> Gradients:
        """Compute the whole batch's gradient for step `number`, which counts from 1."""
        gradients = self._accumulate(batch, number, snapshot)
        if self.callbacks.has_gradient_hooks:
            self._normalize(gradients)
        self.engine.grad_scale = gradients.grad_scale
        if number == 1 and not has_grads(self.engine, self._params) and gradients.count:
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for .detach(), "
                ".item(), argmax or no_grad between the model and the loss."
            )
        return gradients

    def update(self, gradients: Gradients, number: int, snapshot: StepSnapshot) -> StepResult:
        """Clip, step the optimizers unless the update is skipped, and zero the gradients."""
        norm = self._grad_norm(gradients)
        found_inf = self._should_skip(gradients.total, norm)
        self.callbacks.run("on_update_start")

        self.phase = "updating"
        optimizers = self.engine.optimizers
        if any(map(may_draw_random_numbers, optimizers)):
            seed_generators(self._dims.device, self.config.seed, number, _OPTIMIZER_SEED_RANK)
        closure = functools.partial(self._closure, gradients.batch, number, snapshot)
        divisor = self._clipping_divisor(gradients, norm)
        self.engine.optimizer_step(optimizers, divisor, found_inf, closure)
        self.engine.zero_grad(self._params)
        self.module_state.finish_step(snapshot, found_inf)
        return StepResult(gradients.losses, norm, found_inf)

    def undo(self, snapshot: StepSnapshot) -> None:
        """Undo the forward and backward passes."""
        self.engine.zero_grad(self._params)
        snapshot.restore()

    def _accumulate(self, batch: Batch, number: int, snapshot: StepSnapshot) -> Gradients:
        """Run the batch, and again in smaller pieces or at a lower loss scale if that fails."""
        while True:
            self.seed(number)
            gradients = self._forward_backward(batch, snapshot)
            if self.control.pop(OUT_OF_MEMORY):
                batch = self.split_check.halve(batch, number)
            elif not self._update_loss_scale(gradients, number):  # no overflow
                return gradients
            self.undo(snapshot)

    def _forward_backward(self, batch: Batch, snapshot: StepSnapshot) -> Gradients:
        self.phase = "forward"
        is_split = self._dims.batch.size > 1 or len(batch.micro_batches) > 1
        loss_fn = self._exact_count_loss if is_split else self.loss
        scale = self._loss_scale(batch, is_split, snapshot)
        scale_of = _inverse_count if scale is None else (lambda _: scale)
        is_sharded = self._dims.shards_model
        param_hooks = grad_hooks.find_grad_hooks(self._params, is_sharded) if is_split else []
        guard = self.split_check.guarding(batch) if is_split else nullcontext()
        try:
            with guard, grad_hooks.suspended(param_hooks):
                losses = self.engine.forward_backward(
                    loss_fn, batch.micro_batches, self._params, scale_of
                )
        except (RuntimeError, MemoryError) as error:
            if self.config.micro_batch_size != "auto" or not is_out_of_memory(error):
                raise
            losses = []
            self.control.request(OUT_OF_MEMORY)
            if self._dims.world.size == 1:  # with several ranks, `reduce` exchanges the flags
                self.control.sync()

        total, count = self.reduce(losses)
        grad_scale = 1.0 if scale is None else _nonzero(count) * scale
        gradients = Gradients(batch, losses, total, count, grad_scale)
        if param_hooks:
            self._normalize(gradients)
            grad_hooks.call_grad_hooks(param_hooks)
        return gradients

    def _loss_scale(self, batch: Batch, is_split: bool, snapshot: StepSnapshot) -> float | None:
        """What to multiply each summed loss by before `backward`. None means 1 / its own count.

        1 / count gives a plain loop's mean loss, which is what gradient hooks expect to see.
        A split step does not know its target count beforehand, so it uses its number of samples.
        """
        if self.scaler:
            return self.scaler.scale_for_sum
        if not is_split:
            return None
        if self.split_check.found_activation_hooks:
            return 1 / self.split_check.count_targets(batch, snapshot)
        return 1 / batch.samples

    def reduce(self, losses: list[Loss]) -> tuple[Tensor, Number]:
        """Sum the gradients, the loss, the target count and the control flags over the ranks."""
        self.phase = "reducing"
        total, count = (losses[0].total, losses[0].count) if losses else (self._constant(0.0), 0.0)
        for loss in losses[1:]:
            total, count = total + loss.total, count + loss.count
        if self._dims.world.size == 1:
            return total, count
        scalars = torch.stack([total, self._tensor(count).to(total.dtype)])
        if self._reduces_flags:
            scalars = torch.cat([scalars, self._constant(self.control.local_flags())])
        sums = self.engine.reduce_gradients(self._params, scalars)
        if self._reduces_flags:
            self.control.update(sums[2:].numpy())
        else:
            self.control.sync()
        return sums[0], sums[1]

    def _normalize(self, gradients: Gradients) -> None:
        if not _is_one(gradients.grad_scale):
            divide_grads(self.engine, self._params, gradients.grad_scale)
            gradients.grad_scale = 1.0

    def _grad_norm(self, gradients: Gradients) -> Tensor:
        norm, scale = grad_norm(self.engine, self._params), gradients.grad_scale
        return norm if _is_one(scale) else norm / scale

    def _clipping_divisor(self, gradients: Gradients, norm: Tensor) -> Number:
        """`grad_scale` times max(1, norm / clip_norm)."""
        limit = self.config.clip_norm
        if limit is None:
            return gradients.grad_scale
        at_least_limit = (norm + self._constant(_CLIP_EPSILON)).clamp_min_(limit)
        factor = gradients.grad_scale / limit
        return at_least_limit if _is_one(factor) else at_least_limit.mul_(factor)

    def _should_skip(self, total: Tensor, norm: Tensor) -> Tensor:
        """1.0 for a spike, or a loss or gradient that is not finite. Otherwise 0.0."""
        if self.config.guard.spike and self.skip_policy.is_spike(float(norm)):
            return self._constant(1.0)
        # This is `~isfinite(x)` in fewer kernels: x - x is NaN unless x is finite, and NaN != NaN.
        both = total + norm
        both -= both
        return both.ne_(both).float()

    def _update_loss_scale(self, gradients: Gradients, number: int) -> bool:
        """Adjust fp16's loss scale. Returns True if the gradient overflowed."""
        # No loss scale helps if the loss itself is not finite. That step is skipped instead.
        if self.scaler is None or not math.isfinite(gradients.total):
            return False
        if math.isfinite(grad_norm(self.engine, self._params)):
            self.scaler.on_success(float(gradients.count))
            return False
        self.scaler.on_overflow(number, float(gradients.count))
        return True

    def _closure(self, batch: Batch, number: int, snapshot: StepSnapshot) -> Tensor:
        """The mean loss and its clipped gradient at the present weights, for L-BFGS."""
        self.undo(snapshot)
        try:
            gradients = self._accumulate(batch, number, snapshot)
        finally:
            self.phase = "updating"
        gradients.grad_scale = self._clipping_divisor(gradients, self._grad_norm(gradients))
        self._normalize(gradients)
        return gradients.total / _nonzero(gradients.count)

    def _tensor(self, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self._dims.device)
        if isinstance(values, tuple):
            return torch.tensor(values, dtype=torch.float32, device=self._dims.device)
        return torch.full((), values, dtype=torch.float32, device=self._dims.device)


def _is_one(number: Number) -> bool:
    return not isinstance(number, Tensor) and number == 1  # reading a tensor would sync the GPU


def _inverse_count(loss: Loss) -> Number:
    if isinstance(loss.count, Tensor):  # two kernels, where `1 / _nonzero(count)` takes four
        return loss.count.reciprocal().nan_to_num_(posinf=1.0)
    return 1 / (loss.count or 1)


def _nonzero(count: Number) -> Number:
    """The count, or 1 in place of 0: a step without targets has a gradient of 0, not of 0 / 0."""
    return count + (count == 0)
