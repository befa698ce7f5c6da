"""Checks that FSDP's ranks run the same blocks in the same order.

FSDP matches collectives by their order alone. If one rank skipped a block, the ranks would hang,
or would silently join the shards of two different blocks.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from truestep.distributed.collectives import require_backward
from truestep.distributed.group import Group
from truestep.errors import UsageError
from truestep.utils.torch_compat import tree_leaves

_END = -1


class BlockOrderCheck:
    def __init__(self, blocks: dict[str, nn.Module], group: Group) -> None:
        self.enabled = False
        """Off during the backward pass, in which activation checkpointing may run blocks again."""
        self._names, self._group = list(blocks), group
        for index, block in enumerate(blocks.values()):
            block.register_forward_pre_hook(functools.partial(self._check, index), prepend=True)
            block.register_forward_hook(self._require_backward)

    def check_end(self) -> None:
        if self._names:
            self._check(_END)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _require_backward(self, block: nn.Module, inputs: Any, output: Any) -> None:
        """A rank whose loss ignores this output must still join the block's reduce-scatter."""
        if self.enabled:
            require_backward(tree_leaves(output))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check(self, index: int, *_: object) -> None:
        """Compare with one neighbour, on the host, so that the cost does not grow with the job."""
        rank, size, group = self._group.rank, self._group.size, self._group.cpu_group
        if not self.enabled or size == 1:
            return
        own, theirs = torch.tensor(index, device="cpu"), torch.tensor(index, device="cpu")
        sending: Any = dist.isend(own, group=group, group_dst=(rank + 1) % size)
        dist.recv(theirs, group=group, group_src=(rank - 1) % size)
        sending.wait()
        if int(theirs) != index:
            raise UsageError(
                f"This rank {self._describe(index)} while another {self._describe(int(theirs))}, "
                "but sharded ranks must run the same blocks in the same order. Set parallel.wrap "
                "to blocks that every batch runs, or to [] for none. A loop that generates text "
                "must go on until all ranks are done."
            )

    def _describe(self, index: int) -> str:
        return "has finished" if index == _END else f"runs {self._names[index]}"
