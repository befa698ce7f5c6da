"""Checks that FSDP's ranks run the same blocks in the same order."""

import functools
from typing import Any

import torch
from torch import nn

from truestep.distributed.collectives import require_backward
from truestep.distributed.group import Group
from truestep.distributed.order_check import FINISHED, check_order
from truestep.utils.torch_compat import tree_leaves

_ADVICE = (
    "sharded ranks must run the same blocks in the same order. Set parallel.wrap to blocks that "
    "every batch runs, or to [] for none. A loop that generates text must go on until all ranks "
    "are done."
)


class BlockOrderCheck:
    def __init__(self, blocks: dict[str, nn.Module], group: Group) -> None:
        self.enabled = False
        """Off during the backward pass, in which activation checkpointing may run blocks again."""
        self._has_blocks, self._group = bool(blocks), group
        for name, block in blocks.items():
            check = functools.partial(self._check, f"runs {name}")
            block.register_forward_pre_hook(check, prepend=True)
            block.register_forward_hook(self._require_backward)

    def check_end(self) -> None:
        if self._has_blocks:
            self._check(FINISHED)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _require_backward(self, block: nn.Module, inputs: Any, output: Any) -> None:
        """Force a backward pass through the block, so every rank joins its reduce-scatter."""
        if self.enabled:
            require_backward(tree_leaves(output))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check(self, action: str, *_: object) -> None:
        if self.enabled:
            check_order(self._group, action, _ADVICE)
