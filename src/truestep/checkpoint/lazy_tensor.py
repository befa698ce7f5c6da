"""Tensors in a checkpoint, read when asked for, into whatever layout asks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.checkpoint.manifest import Box, Layout
from truestep.checkpoint.storage import CHUNK, CorruptCheckpointError
from truestep.checkpoint.tensor_file import Slot, TensorFile, box_key
from truestep.distributed.shards import LocalShards, Offset, TensorOrShards
from truestep.errors import UsageError


class LazyTensor(ABC):
    """A saved tensor that has not been read yet."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.name, self.shape, self.dtype = name, torch.Size(shape), dtype

    @abstractmethod
    def read(self) -> Tensor:
        """The whole tensor, in new memory on the CPU."""

    def read_into(self, target: TensorOrShards) -> None:
        """Fill the parts that `target` holds, on its device and in its dtype."""
        if tuple(target.shape) != self.shape:
            raise UsageError(
                f"{self.name} has shape {list(self.shape)} in the checkpoint "
                f"and {list(target.shape)} here."
            )
        with torch.no_grad():
            for offset, box in LocalShards.of(target).shards:
                self._fill(offset, box)

    @abstractmethod
    def _fill(self, offset: Offset, target: Tensor) -> None: ...

    def __repr__(self) -> str:
        return f"Stored({self.name!r}, {list(self.shape)}, {self.dtype})"


class Overlap(NamedTuple):
    """The elements that a saved box and a wanted one share, as slices of each."""

    box: Box
    saved: tuple[slice, ...]
    wanted: tuple[slice, ...]


class Tiling:
    """A layout that remembers its searches, since a model repeats a few shapes many times."""

    def __init__(self, layout: Layout) -> None:
        self.shape, self._boxes = layout.shape, layout.boxes
        self._found: dict[tuple[Offset, Offset], list[Overlap]] = {}

    def overlaps(self, offset: Offset, size: Offset) -> list[Overlap]:
        if (offset, size) not in self._found:
            found = (_overlap(box, offset, size) for box in self._boxes)
            self._found[offset, size] = [overlap for overlap in found if overlap]
        return self._found[offset, size]


class Dense(LazyTensor):
    def __init__(
        self, name: str, dtype: torch.dtype, tiling: Tiling, open_file: Callable[[str], TensorFile]
    ) -> None:
        super().__init__(name, tiling.shape, dtype)
        self._tiling, self._open_file = tiling, open_file

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._fill((0,) * whole.dim(), whole)
        return whole

    def _fill(self, offset: Offset, target: Tensor) -> None:
        for box, saved, wanted in self._tiling.overlaps(offset, tuple(target.shape)):
            key = box_key(self.name, box.offset, box.size, self.shape)
            self._read_rows(box, Slot(key, self.dtype, box.size), saved, target[wanted])
        # Bytes read straight into its memory pass torch by.
        torch.autograd.graph.increment_version(target)

    def _read_rows(self, box: Box, slot: Slot, saved: tuple[slice, ...], part: Tensor) -> None:
        if not saved:
            saved, part = (slice(0, 1),), part.unsqueeze(0)
        file, row = self._open_file(box.file), box.size[1:]
        first, row_size = saved[0].start, math.prod(row)
        if part.shape[1:] == row and part.dtype == self.dtype and _is_plain_memory(part):
            file.read(slot, first * row_size, part)
            return
        # A few rows at a time, so that no rank needs room for more than it keeps.
        count = max(1, CHUNK // (row_size * self.dtype.itemsize))
        for start in range(0, len(part), count):
            target = part[start : start + count]
            rows = torch.empty((len(target), *row), dtype=self.dtype, device="cpu")
            file.read(slot, (first + start) * row_size, rows)
            target.copy_(rows[(slice(None), *saved[1:])])


class Sparse(LazyTensor):
    def __init__(
        self,
        indices: LazyTensor,
        values: LazyTensor,
        shape: tuple[int, ...],
        layout: torch.layout,
        coalesced: bool,
    ) -> None:
        super().__init__(values.name.removesuffix("/values"), shape, values.dtype)
        self._indices, self._values = indices, values
        self._layout, self._coalesced = layout, coalesced

    def read(self) -> Tensor:
        indices, values = self._indices.read(), self._values.read()
        try:
            tensor = torch.sparse_coo_tensor(
                indices,
                values,
                self.shape,
                device="cpu",
                check_invariants=True,
                is_coalesced=self._coalesced,
            )
        except (RuntimeError, TypeError) as error:
            raise CorruptCheckpointError(
                f"{self.name} is not a sound sparse tensor: {error}"
            ) from None
        return tensor if self._layout == tensor.layout else tensor.to_sparse(layout=self._layout)

    def _fill(self, offset: Offset, target: Tensor) -> None:
        if target.layout != torch.strided:
            target.copy_(self.read())
        else:
            spans = zip(offset, target.shape, strict=True)
            target.copy_(self.read().to_dense()[tuple(slice(at, at + n) for at, n in spans)])


def _overlap(box: Box, offset: Offset, size: Offset) -> Overlap | None:
    saved, wanted = [], []
    for box_start, box_size, start, length in zip(box.offset, box.size, offset, size, strict=True):
        low, high = max(box_start, start), min(box_start + box_size, start + length)
        if low >= high:
            return None
        saved.append(slice(low - box_start, high - box_start))
        wanted.append(slice(low - start, high - start))
    return Overlap(box, tuple(saved), tuple(wanted))


def _is_plain_memory(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and not tensor.is_conj() and not tensor.is_neg()
    return plain and tensor.is_cpu and tensor.is_contiguous()
