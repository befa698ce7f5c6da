"""Keeps FSDP's ranks on the same blocks, in the forward pass and in the backward pass.

FSDP matches collectives by their order alone. Were one rank to leave out a block, the ranks would
hang, or join the shards of two different blocks without a word.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from truestep.distributed.group import Group
from truestep.errors import UsageError

_END = -1


class Lockstep:
    def __init__(self, blocks: dict[str, nn.Module], ranks: Group, device: torch.device) -> None:
        self._names, self._ranks = list(blocks), ranks
        self._start = torch.zeros((), device=device, requires_grad=True)
        self._thread: Tensor | None = None
        for index, block in enumerate(blocks.values()):
            block.register_forward_pre_hook(functools.partial(self._entered, index), prepend=True)
            block.register_forward_hook(self._left)

    def begin(self) -> None:
        self._thread = self._start

    def end(self, result: Any) -> Tensor:
        """A zero that depends on `result` and on every block's output since `begin`.

        Added to the loss, it takes the backward pass through all of them, even on a rank whose
        loss is a constant, and changes no gradient.
        """
        if self._names:
            self._compare(_END)
        thread, self._thread = self._thread, None
        return _threaded(thread, tree_leaves(result))

    @_disable_dynamo
    def _entered(self, index: int, *_: object) -> None:
        if self._thread is not None:
            self._compare(index)

    @_disable_dynamo
    def _left(self, block: nn.Module, inputs: Any, output: Any) -> None:
        if self._thread is not None and torch.is_grad_enabled():
            self._thread = _threaded(self._thread, tree_leaves(output))

    def _compare(self, index: int) -> None:
        """With the neighbour alone, on the host, so that the cost does not grow with the job."""
        rank, size, group = self._ranks.rank, self._ranks.size, self._ranks.cpu_group
        if size == 1:
            return
        own, theirs = (torch.tensor(index, device="cpu") for _ in range(2))
        sending: Any = dist.isend(own, group=group, group_dst=(rank + 1) % size)
        dist.recv(theirs, group=group, group_src=(rank - 1) % size)
        sending.wait()
        if int(theirs) != index:
            here, there = (
                "has finished" if each == _END else f"runs {self._names[each]}"
                for each in (index, int(theirs))
            )
            raise UsageError(
                f"This rank {here} while another {there}, but sharded ranks must run the same "
                "blocks in the same order. Set parallel.wrap to blocks that every batch runs, or "
                "to [] for none. A loop that generates text must go on until all ranks are done."
            )


def _threaded(thread: Tensor | None, values: Iterable[Any]) -> Tensor:
    tensors = [value for value in values if isinstance(value, Tensor) and value.requires_grad]
    joined: Tensor = _Thread.apply(thread, *tensors)  # type: ignore[no-untyped-call]
    return joined


class _Thread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, thread: Tensor, *outputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return thread.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
