"""Tensors of which a rank holds only a part: how engines and checkpoints speak of state."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Offset = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LocalShards:
    """This rank's shards of a tensor. Each is a live view: writing to it changes the state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: list[tuple[Offset, Tensor]]

    @classmethod
    def of(cls, value: "TensorOrShards") -> "LocalShards":
        """Describe a plain tensor, a `DTensor` or `LocalShards` in the one way."""
        if isinstance(value, LocalShards):
            return value
        shape, value = tuple(value.shape), value.detach()
        if not is_dtensor(value):
            return cls(shape, value.dtype, [((0,) * len(shape), value)])
        return cls(shape, value.dtype, list(_dtensor_shards(value)))

    @classmethod
    def of_flat(cls, flat: Tensor, start: int, shape: tuple[int, ...]) -> "LocalShards":
        """Describe elements `start:start + len(flat)` of a flattened tensor, as ZeRO holds them."""
        return cls(shape, flat.dtype, list(_flat_shards(flat.detach(), start, shape)))

    def map(self, change: Callable[[Tensor], Tensor]) -> "LocalShards":
        """The same layout with other contents, such as a clone's."""
        shards = [(offset, change(shard)) for offset, shard in self.shards]
        return LocalShards(self.shape, shards[0][1].dtype if shards else self.dtype, shards)

    def fill_from(self, source: "TensorOrShards") -> None:
        """Copy in a whole tensor's matching parts, or the shards of one with the same layout."""
        if isinstance(source, Tensor) and not is_dtensor(source):
            whole = source.detach()
            for offset, shard in self.shards:
                shard.copy_(
                    whole[tuple(map(slice, offset, map(operator.add, offset, shard.shape)))]
                )
        else:
            for shard, theirs in zip(self.tensors, LocalShards.of(source).tensors, strict=True):
                shard.copy_(theirs)

    @property
    def tensors(self) -> list[Tensor]:
        return [shard for _, shard in self.shards]


TensorOrShards = Tensor | LocalShards


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes half a second, and none can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, as a plain tensor."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def _dtensor_shards(value: Any) -> Iterator[tuple[Offset, Tensor]]:
    shard = local(value)
    if shard.numel():
        (chunk,) = value.__create_chunk_list__()
        yield tuple(chunk.offsets), shard


def _flat_shards(
    flat: Tensor, start: int, shape: tuple[int, ...]
) -> Iterator[tuple[Offset, Tensor]]:
    """A flat range is a partial row, whole rows, and a partial row."""
    if not shape and len(flat):
        yield (), flat.view(())
        return
    row = math.prod(shape[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within == 0 and len(flat) >= row:
            taken = len(flat) // row * row
            yield (index, *[0] * len(shape[1:])), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), row - within)
            for offset, shard in _flat_shards(flat[:taken], within, shape[1:]):
                yield (index, *offset), shard.unsqueeze(0)
        flat, start = flat[taken:], start + taken
