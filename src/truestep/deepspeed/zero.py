"""The runner for data parallelism with ZeRO stages 0 to 3."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from truestep.data.batches import MicroBatch
from truestep.deepspeed import compat
from truestep.errors import UsageError
from truestep.losses.contract import Loss, LossFunction, Number
from truestep.parallel.runner import Function, ModelCaller, Scale, SequentialRunner
from truestep.utils.torch_compat import tree_leaves


class ZeroRunner:
    """From stage 2 on, DeepSpeed reduces each gradient as soon as a backward pass produces it."""

    def __init__(self, deepspeed: Any, caller: ModelCaller, zero: dict[str, Any]) -> None:
        self.gradient_order: list[Tensor] = []
        """From stage 2 on: the step's parameters, in the order that they got gradients."""
        self.used: set[Tensor] = set()
        """From stage 2 on: the parameters that the loss really depends on."""
        self._deepspeed, self._caller, self._stage = deepspeed, caller, zero["stage"]
        self._patches_linear = self._stage == 3 and zero.get("memory_efficient_linear", True)
        self._loss_is_constant = False
        compat.reduce_in_backward(deepspeed, self._stage > 1)

    def forward(self, fn: Function, micro_batches: list[MicroBatch]) -> list[Any]:
        return SequentialRunner(self._caller, self._deepspeed).forward(fn, micro_batches)

    def forward_backward(
        self, loss_fn: LossFunction, micro_batches: list[MicroBatch], scale: Scale
    ) -> list[Loss]:
        def root(work: Callable[[], Tensor]) -> Any:
            return self._deepspeed(lambda: self._differentiable(work))

        def backward(total: Tensor, weight: Number) -> None:
            self._deepspeed.backward(total * weight, scale_wrt_gas=False)

        def prepare(is_last: bool) -> None:
            self._deepspeed.set_gradient_accumulation_boundary(is_last and self._stage > 1)

        self.gradient_order, self.used = [], set()
        if self._stage > 1:
            self._caller.hooks.listener = self._on_gradient
        with compat.memory_efficient_linear() if self._patches_linear else nullcontext():
            runner = SequentialRunner(self._caller, root, backward)
            return runner.forward_backward(loss_fn, micro_batches, scale, prepare)

    def _on_gradient(self, param: Tensor) -> None:
        self.gradient_order.append(param)
        if not self._loss_is_constant:
            self.used.add(param)

    def _differentiable(self, work: Callable[[], Tensor]) -> Tensor:
        """Return the loss. Replace a constant loss with a zero that depends on the model's outputs.

        From stage 2 on, every rank must produce every gradient in every backward pass.
        """
        outputs: list[Any] = []
        with self._caller.model.register_forward_hook(lambda _, __, out: outputs.append(out)):
            total = work()
        self._loss_is_constant = not total.requires_grad
        if total.requires_grad:
            return total
        zero = torch.zeros((), device=self._caller.dims.device, requires_grad=True).clone()
        if self._stage < 2:
            return zero
        if not outputs and self._caller.dims.batch.size > 1:
            raise UsageError(
                f"The loss returned a constant without calling the model, but under ZeRO stage "
                f"{self._stage} all ranks must run it. Call it for every batch, or use stage 1."
            )
        tensors = (x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad)
        return sum((tensor.sum() * 0 for tensor in tensors), zero)
