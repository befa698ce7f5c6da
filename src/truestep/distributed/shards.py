"""The representation of a sharded tensor that all engines and checkpoints use."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.utils.torch_compat import local_offset, local_tensor

Offset = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LocalShards:
    """The shards that this rank holds of a tensor, each with its offset in the whole tensor.

    A shard is a view, so writing to it changes the tensor.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: list[tuple[Offset, Tensor]]

    @classmethod
    def of(cls, value: "TensorOrShards") -> "LocalShards":
        """The shards of a `DTensor`. A plain tensor is one shard at offset zero."""
        if isinstance(value, LocalShards):
            return value
        shape, value = tuple(value.shape), value.detach()
        if not is_dtensor(value):
            return cls(shape, value.dtype, [((0,) * len(shape), value)])
        return cls(shape, value.dtype, list(_dtensor_shards(value)))

    @classmethod
    def of_flat(cls, flat: Tensor, start: int, shape: tuple[int, ...]) -> "LocalShards":
        """The shards of a ZeRO partition. `flat` is the flattened tensor's slice from `start`."""
        return cls(shape, flat.dtype, list(_flat_shards(flat.detach(), start, shape)))

    def map(self, change: Callable[[Tensor], Tensor]) -> "LocalShards":
        """Apply a function, such as `torch.clone`, to each shard, and keep the offsets."""
        shards = [(offset, change(shard)) for offset, shard in self.shards]
        return LocalShards(self.shape, shards[0][1].dtype if shards else self.dtype, shards)

    def fill_from(self, source: "TensorOrShards") -> None:
        """Copy into the shards from a whole tensor, or from one that is sharded the same way."""
        if isinstance(source, Tensor) and not is_dtensor(source):
            whole = source.detach()
            for offset, shard in self.shards:
                # Copy a whole tensor without slicing, since sparse tensors cannot be sliced.
                shard.copy_(whole if shard.shape == whole.shape else whole[region(offset, shard)])
        else:
            for shard, theirs in zip(self.tensors, LocalShards.of(source).tensors, strict=True):
                shard.copy_(theirs)

    @property
    def tensors(self) -> list[Tensor]:
        return [shard for _, shard in self.shards]


TensorOrShards = Tensor | LocalShards


def region(offset: Offset, shard: Tensor) -> tuple[slice, ...]:
    """The index that selects a shard's elements from the whole tensor."""
    bounds = zip(offset, shard.shape, strict=True)
    return tuple(slice(start, start + size) for start, size in bounds)


def is_dtensor(value: object) -> bool:
    # Avoid importing DTensor, which takes half a second. If it is not imported, no DTensor exists.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, as a plain tensor."""
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def _dtensor_shards(value: Any) -> Iterator[tuple[Offset, Tensor]]:
    shard = local(value)
    if shard.numel():
        yield local_offset(value), shard


def _flat_shards(
    flat: Tensor, start: int, shape: tuple[int, ...]
) -> Iterator[tuple[Offset, Tensor]]:
    """Split a flat range into rectangles: the end of a row, whole rows, and the start of a row."""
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
