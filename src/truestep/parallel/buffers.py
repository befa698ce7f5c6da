"""Buffers, such as BatchNorm's statistics: clean after a skipped step, and equal on replicas."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from truestep.distributed.group import Group
from truestep.distributed.shards import local


class Buffers:
    """A model's persistent buffers, handled as one flat tensor for each dtype."""

    def __init__(self, model: nn.Module, replicas: Group) -> None:
        self._replicas = replicas
        # A module may replace a buffer instead of changing it, so each is looked up anew.
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self._before: dict[torch.dtype, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def remember(self) -> None:
        """Note their values before a step."""
        self._before = {dtype: _copy(buffers) for dtype, buffers in self._by_dtype().items()}

    def revert(self) -> None:
        """Undo a pass that will be repeated."""
        for dtype, buffers in self._by_dtype().items():
            before = self._before.get(dtype)
            if before is not None and len(before) == sum(map(Tensor.numel, buffers)):
                _fill(buffers, before)

    def settle(self, skipped: Tensor) -> None:
        """End a step: undo it if it was skipped, and give every replica the first one's values.

        Sharing them each step, and not only before a save, keeps saves from changing the run.
        """
        for dtype, buffers in self._by_dtype().items():
            values, before = _copy(buffers), self._before.get(dtype)
            if before is not None and before.shape == values.shape:
                values = torch.where(skipped.bool(), before, values)
            if self._replicas.size > 1:
                dist.broadcast(
                    values.view(torch.uint8), group=self._replicas.process_group, group_src=0
                )
            _fill(buffers, values)

    def _by_dtype(self) -> dict[torch.dtype, list[Tensor]]:
        groups = defaultdict(list)
        for buffers, name in self._places:
            buffer = buffers[name]
            if buffer is None or buffer.is_meta:  # another pipeline stage's is on the meta device
                continue
            if buffer.layout == torch.strided and buffer.numel():
                groups[buffer.dtype].append(local(buffer).detach())
        return groups


def _copy(buffers: list[Tensor]) -> Tensor:
    flat: Tensor = _flatten_dense_tensors(buffers)
    return flat.clone() if len(buffers) == 1 else flat  # one alone is flattened to a view


def _fill(buffers: list[Tensor], values: Tensor) -> None:
    torch._foreach_copy_(buffers, _unflatten_dense_tensors(values, buffers))
