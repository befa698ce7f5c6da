"""The runner for a pipeline on DeepSpeed's `PipelineModule`, with ZeRO stage 0 or 1."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from truestep.data.batches import MicroBatch, map_tensors
from truestep.deepspeed import compat
from truestep.losses.contract import Loss, LossFunction
from truestep.parallel.pipeline.stage import Stage
from truestep.parallel.runner import Function, ModelCaller, Scale


class DeepSpeedPipelineRunner:
    def __init__(self, deepspeed: Any, stage: Stage, caller: ModelCaller) -> None:
        self._deepspeed, self._stage, self._caller = deepspeed, stage, caller

    def forward(self, fn: Function, micro_batches: list[MicroBatch]) -> list[Any]:
        return self._stage.forward(self._caller, fn, micro_batches)

    def forward_backward(
        self, loss_fn: LossFunction, micro_batches: list[MicroBatch], scale: Scale
    ) -> list[Loss]:
        stage, caller = self._stage, self._caller
        losses: list[Loss] = []
        scopes = [caller.scope(each) for each in micro_batches]
        upcoming = zip(micro_batches, scopes, strict=True)

        def forward(layers: Callable[[Any], Any], received: Any) -> Any:
            micro_batch, scope = next(upcoming)
            fn = stage.as_loss_function(
                loss_fn, lambda x: layers(x if stage.is_first else received)
            )
            with scope:
                if stage.is_last:
                    total, weight = caller.loss(fn, micro_batch, scale, losses)
                    outputs = scope.attach(total * weight)
                else:
                    outputs = caller.call(fn, micro_batch)
            return map_tensors(_sendable, outputs)

        compat.run_pipeline(self._deepspeed, forward, scopes)
        stage.sum_tied_gradients()
        return losses


def _sendable(tensor: Tensor) -> Tensor:
    """Make an output contiguous and, if it is floating-point, make it require grad.

    DeepSpeed calls backward on every floating-point output, even those of a frozen stage.
    """
    tensor = tensor.contiguous()
    is_frozen = tensor.is_floating_point() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if is_frozen else tensor
