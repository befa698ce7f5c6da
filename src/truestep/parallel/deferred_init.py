"""Lets initialisation code write to whole tensors, while a rank keeps only its own shards.

Most weights get their final values from a fill of the whole tensor, such as `normal_` or `zero_`. A
fill is recorded and run later, in chunks of rows that each have their own seed, so a rank generates
only the chunks that overlap its shards. For any other operation, the whole tensor is allocated
temporarily.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from truestep.distributed.shards import LocalShards, region
from truestep.utils.torch_compat import TorchDispatchMode, op_schema, tree_leaves

_aten = torch.ops.aten
_RANDOM_FILLS = (_aten.normal_.default, _aten.uniform_.default)
_FILLS = (*_RANDOM_FILLS, _aten.fill_.Scalar, _aten.zero_.default)
# The approximate number of elements per chunk. Changing it changes the weights that a seed gives.
_CHUNK_ELEMENTS = 2**16


class DeferredTensor:
    """`tensor` looks like a whole CPU tensor, but has memory only between `load` and `unload`."""

    def __init__(self, shards: LocalShards, seed: int) -> None:
        self.tensor = torch.empty(shards.shape, dtype=shards.dtype, device="cpu")
        self.storage = self.tensor.untyped_storage()
        self.storage.resize_(0)
        self._shards, self._seed = shards, seed
        # Keep a separate alias of the storage, since an initialiser may reassign `tensor.data`.
        self._whole = self.tensor.detach()
        self._fill: tuple[Any, Any] | None = None
        """The recorded operation and its arguments, if nothing has written to the tensor since."""
        self._written = False

    def is_whole(self, view: Tensor) -> bool:
        return view.shape == self._whole.shape and view.is_contiguous()

    def record_fill(self, op: Any, args: Any) -> None:
        self._fill, self._written = (op, args), True
        self.storage.resize_(0)

    def load(self, for_writing: bool) -> None:
        """Allocate the whole tensor, and restore the values written so far.

        Elements in other ranks' shards become NaN, so `finish` detects values computed from them.
        """
        if not self.storage.nbytes():
            self.storage.resize_(self._whole.nbytes)
            if self._fill is not None:
                self._run_fill(LocalShards.of(self._whole))
            else:
                self._whole.fill_(math.nan if self._whole.is_floating_point() else 0)
                if self._written:
                    for offset, shard in self._shards.shards:
                        self._whole[region(offset, shard)] = shard
        if for_writing:
            self._fill, self._written = None, True

    def unload(self) -> None:
        """Copy this rank's shards out, and free the memory."""
        if self.storage.nbytes() and self._fill is None:
            self._shards.fill_from(self._whole)
        self.storage.resize_(0)

    def finish(self, final: Tensor) -> bool:
        """Fill the shards from `final`, the module's tensor. Return whether all got values."""
        self.unload()
        if final.is_meta:
            return False
        if final.untyped_storage() is not self.storage:  # an initialiser assigned a new tensor
            self._shards.fill_from(final)
        elif self._fill is not None:
            self._run_fill(self._shards)
        elif not self._written or any(shard.isnan().any() for shard in self._shards.tensors):
            return self._whole.numel() == 0
        return True

    def _run_fill(self, target: LocalShards) -> None:
        """Run the recorded fill on each chunk that overlaps a shard, and copy the overlap."""
        assert self._fill is not None
        op, args = self._fill
        total_rows, *row_shape = target.shape or (1,)
        chunk_rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(row_shape)))
        for offset, shard in target.shards:
            shard = torch.atleast_1d(shard)
            first_row, *row_offset = offset or (0,)
            end_row = first_row + len(shard)
            for index in range(first_row // chunk_rows, math.ceil(end_row / chunk_rows)):
                start = index * chunk_rows
                chunk = self._whole.new_empty((min(chunk_rows, total_rows - start), *row_shape))
                if op in _RANDOM_FILLS:
                    op(chunk, *args, generator=torch.Generator().manual_seed(self._seed + index))
                else:
                    op(chunk, *args)
                overlap = shard[max(0, start - first_row) : start + chunk_rows - first_row]
                offset_in_chunk = (max(0, first_row - start), *row_offset)
                overlap.copy_(chunk[region(offset_in_chunk, overlap)])


class DeferredInitMode(TorchDispatchMode):
    """Records fills, and keeps in memory only the deferred tensors of the latest operation."""

    def __init__(self, tensors: Iterable[DeferredTensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Look tensors up by their storage, which views and `.data` share with the original.
        self._by_storage = {id(tensor.storage): tensor for tensor in tensors}
        self._loaded: set[DeferredTensor] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = self._find((args, kwargs))
        if used and op in _FILLS and not kwargs.get("generator"):
            (tensor,) = used
            if tensor.is_whole(args[0]):
                tensor.record_fill(op, args[1:])
                return args[0]
        if used and op is not _aten.detach.default:
            for tensor in self._loaded - used:
                tensor.unload()
            self._loaded = used
            written = self._find(_written_arguments(op, args, kwargs))
            for tensor in used:
                tensor.load(for_writing=tensor in written)
        return op(*args, **kwargs)

    def _find(self, values: Any) -> set[DeferredTensor]:
        tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
        keys = (id(tensor.untyped_storage()) for tensor in tensors if not tensor.is_sparse)
        return {self._by_storage[key] for key in keys if key in self._by_storage}


def _written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    written = []
    for index, argument in enumerate(op_schema(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(args[index] if index < len(args) else kwargs.get(argument.name))
    return written
