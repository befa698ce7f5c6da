"""Runs a step's passes in the order of torch's GPipe and 1F1B schedules.

torch's own `PipelineStage` fixes every shape at its first step, and finds them with a trial pass
that BatchNorm would count. The schedules drive this stage in its place.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from truestep.distributed.group import Group
from truestep.parallel.pipeline.link import Link, Parcel


class _GPipe(ScheduleGPipe):
    def _initialize_stage(self, *args: Any, **kwargs: Any) -> None:
        """There are no shapes to settle."""


class _1F1B(Schedule1F1B):
    _initialize_stage = _GPipe._initialize_stage


class Passes:
    """One step on one stage. The methods after `run` are those that the schedules call.

    `forward(index, carried)` returns the values for the next stage, or on the last the loss.
    """

    def __init__(
        self,
        stages: Group,
        link: Link,
        forward: Callable[[int, Any], Any],
        before_backward: Callable[[bool], None],
    ) -> None:
        self.stage_index, self.num_stages = stages.rank, stages.size
        self.is_first, self.is_last = stages.rank == 0, stages.rank == stages.size - 1
        self._link, self._forward, self._before_backward = link, forward, before_backward
        self._inputs: dict[int, Parcel] = {}
        self._outputs: dict[int, Parcel] = {}
        self._learning: dict[int, list[Tensor]] = {}
        self._gradients: list[Tensor] = []

    def run(self, order: str, count: int) -> None:
        kind: Any = _GPipe if order == "gpipe" else _1F1B
        # Left to itself, a schedule divides the gradients by the number of micro-batches.
        schedule = kind(self, count, loss_fn=lambda loss, _: loss, scale_grads=False)
        schedule.step(target=torch.empty(count, device="cpu"), return_outputs=False)
        self._link.finish([])

    def get_fwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        self._inputs[index] = self._link.expect()
        return self._inputs[index].operations

    def forward_one_chunk(self, index: int, *args: Any, **kwargs: Any) -> Any:
        carried = None if self.is_first else self._link.unpack(self._inputs[index])
        outputs = self._forward(index, carried)
        if self.is_last:
            return outputs
        self._outputs[index] = parcel = self._link.send(outputs)
        self._learning[index] = [tensor for tensor in parcel.tensors if tensor.requires_grad]
        return None

    def get_fwd_send_ops(self, index: int) -> list[dist.P2POp]:
        return [] if self.is_last else self._outputs.pop(index).operations

    def get_bwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        self._gradients, operations, _ = self._link.expect_gradients(self._learning[index])
        return operations

    def backward_one_chunk(self, index: int, loss: Any, last_backward: bool) -> None:
        self._before_backward(last_backward)
        if self.is_last:
            if loss.requires_grad:
                loss.backward()
        elif outputs := self._learning.pop(index):
            pairs = zip(self._gradients, outputs, strict=True)
            torch.autograd.backward(outputs, [gradient.to(x.device) for gradient, x in pairs])

    def get_bwd_send_ops(self, index: int) -> list[dist.P2POp]:
        return [] if self.is_first else self._link.send_gradients(self._inputs.pop(index))

    def release_fwd_send_outputs(self, index: int) -> None:
        """Only what the backward pass needs is kept. Called by torch after 2.13."""

    def clear_runtime_states(self) -> None:
        """Each step has a new one of these."""

    def perform_reduce_grad(self, divisor: int) -> None:
        """The engine sums the gradients over the replicas."""
