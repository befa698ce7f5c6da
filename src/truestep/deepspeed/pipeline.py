"""A pipeline whose passes run on DeepSpeed's `PipelineModule`, with ZeRO stage 0 or 1."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe import schedule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.data.batches import MicroBatch, map_tensors
from truestep.deepspeed.common import DeepSpeed
from truestep.deepspeed.file import File, lookup
from truestep.distributed.group import Group
from truestep.losses.contract import Loss
from truestep.parallel.pipeline.cutting import Split
from truestep.parallel.pipeline.staged import Staged, inputs_of

_AFTER_THE_PASSES = (schedule.ReduceTiedGrads, schedule.ReduceGrads, schedule.OptimizerStep)


class _Layers(PipelineModule):  # type: ignore[misc]
    """Takes its stages as they were cut, and lets the engine wrap each forward pass."""

    around: Callable[[Callable[[Any], Any], Any], Any] | None = None

    def __init__(self, layers: list[nn.Module], starts: list[int]) -> None:
        self.parts = [0, *starts, len(layers)]
        super().__init__(layers, num_stages=len(starts) + 1, dynamic_shape=True)

    def _partition_layers(self, method: str) -> None:
        self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])

    def forward(self, received: Any) -> Any:
        assert self.around is not None
        return self.around(super().forward, received)


class _Passes(schedule.TrainSchedule):  # type: ignore[misc]
    """DeepSpeed's 1F1B, up to the last backward pass."""

    def __init__(self, engine: Any, micro_batches: int) -> None:
        super().__init__(micro_batches, engine.num_stages, engine.stage_id)
        self._buffers = engine.pipe_buffers

    def steps(self) -> Iterator[list[Any]]:
        for command in itertools.chain.from_iterable(super().steps()):
            if isinstance(command, schedule.SendGrad):
                map_tensors(_ensure_gradient, self._buffers["inputs"][command.buffer_id])
            if not isinstance(command, _AFTER_THE_PASSES):
                yield [command]


class DeepSpeedPipeline(Staged, DeepSpeed):
    def split_method(self) -> Split:
        method = str(lookup(self.file, "pipeline.partition"))
        return method if method.startswith("type:") else super().split_method()

    def root(self, deepspeed: Any, settings: File) -> nn.Module:
        layers: nn.Module = _Layers(*self.cut.chain())
        # Its own checkpoints drop a first embedding's gradient. This setting leaves ours in place.
        settings["pipeline"] = {**settings.get("pipeline", {}), "use_reentrant": True}
        layers.activation_checkpoint_func = functools.partial(checkpoint, use_reentrant=False)  # type: ignore[assignment]
        return layers

    def describe(self) -> str:
        return f"DeepSpeed pipeline with ZeRO-{self.stage} of {self.describe_stages()}"

    def backward(self, micro_batches: list[MicroBatch], scale: float) -> list[Loss]:
        engine, coming = self.deepspeed, iter(micro_batches)
        losses: list[Loss] = []

        def forward(layers: Callable[[Any], Any], received: Any) -> Any:
            micro_batch = next(coming)
            self.enter(micro_batch)
            with self.autocast():
                outputs = layers(received if self.stages.rank else inputs_of(micro_batch))
                if self.reports:
                    outputs = self.weigh(outputs, micro_batch, scale, losses)
            return map_tensors(_sendable, outputs)

        # The batches are already here, in any form, so DeepSpeed is given none to load.
        nothing = torch.empty(0, device=self.device)
        engine.set_dataiterator(itertools.repeat((nothing, nothing)))
        engine._compute_loss, engine.total_loss = False, None
        engine.module.around = forward
        try:
            engine._exec_schedule(_Passes(engine, len(micro_batches)))
        finally:
            engine.module.around = None
        self.sum_tied_gradients()
        self.reduce_whole_gradients(engine._exec_reduce_grads)
        return losses

    def synchronise(self, totals: Tensor) -> Tensor:
        return super().synchronise(totals.float())

    def finish_step(self) -> None:
        self.deepspeed._exec_optimizer_step()
        if self.stage or self.data.size > 1:  # each stage's sums and kernels round in their own way
            self.share_ties()

    def sharers(self) -> Group:
        return self.world if self.stage else self.stages

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        repeated = self.repeated()  # each stage cuts a tied parameter's state in other places
        return {name: x for name, x in super().optimizer_state().items() if name not in repeated}


def _sendable(tensor: Tensor) -> Tensor:
    """DeepSpeed differentiates every floating-point output, even a frozen stage's."""
    tensor = tensor.contiguous()
    frozen = tensor.is_floating_point() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if frozen else tensor


def _ensure_gradient(tensor: Tensor) -> None:
    if tensor.requires_grad and tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
