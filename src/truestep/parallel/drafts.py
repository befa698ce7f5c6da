"""Lets initialisation code write to whole tensors while a rank keeps only its own parts.

A draft looks like an ordinary CPU tensor, but has memory only while an operation uses it. The
usual last word on a weight, such as `normal_`, is only noted. It is drawn later in runs of rows
that each have their own seed, so a rank draws little more than it keeps.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truestep.distributed.shards import LocalShards

_aten = torch.ops.aten
_RANDOM_FILLS = (_aten.normal_.default, _aten.uniform_.default)
_FILLS = (*_RANDOM_FILLS, _aten.fill_.Scalar, _aten.zero_.default)
_ELEMENTS_A_SEED = 2**16


class Draft:
    def __init__(self, kept: LocalShards, seed: int) -> None:
        self.tensor = torch.empty(kept.shape, dtype=kept.dtype, device="cpu")
        self.storage = self.tensor.untyped_storage()
        self.storage.resize_(0)
        self.kept, self._seed = kept, seed
        self._whole = self.tensor.detach()  # `tensor` may be given other data
        self._fill: Callable[[Tensor, int], Any] | None = None
        self._written = False

    def is_all_of(self, tensor: Tensor) -> bool:
        return tensor.shape == self._whole.shape and tensor.is_contiguous()

    def note_fill(self, operation: Any, args: Iterable[Any]) -> None:
        def fill(rows: Tensor, seed: int) -> None:
            random = operation in _RANDOM_FILLS
            options = {"generator": torch.Generator().manual_seed(seed)} if random else {}
            operation(rows, *args, **options)

        self._fill, self._written = fill, True
        self.storage.resize_(0)

    def load(self, writing: bool) -> None:
        """Give it memory. What this rank has not kept is NaN, so that no use of it goes unseen."""
        if not self.storage.nbytes():
            self.storage.resize_(self._whole.nbytes)
            if self._fill is not None:
                self._draw(LocalShards.of(self._whole))
            else:
                self._whole.fill_(math.nan if self._whole.is_floating_point() else 0)
                for offset, box in self.kept.shards if self._written else ():
                    self._whole[_slices(offset, box.shape)] = box
        if writing:
            self._fill, self._written = None, True

    def unload(self) -> None:
        if self.storage.nbytes() and self._fill is None:
            self.kept.fill_from(self._whole)
        self.storage.resize_(0)

    def finish(self, final: Tensor) -> bool:
        """Fill the kept parts, given what the module now holds. Returns whether all have values."""
        self.unload()
        if final.is_meta:
            return False
        if final.untyped_storage() is not self.storage:
            self.kept.fill_from(final)
        elif self._fill is not None:
            self._draw(self.kept)
        elif not self._written or any(box.isnan().any() for box in self.kept.tensors):
            return not self._whole.numel()
        return True

    def _draw(self, target: LocalShards) -> None:
        assert self._fill is not None
        length, *row = target.shape or (1,)
        count = max(1, _ELEMENTS_A_SEED // max(1, math.prod(row)))
        for offset, box in target.shards:
            (first, *within), box = offset or (0,), torch.atleast_1d(box)
            for index in range(first // count, math.ceil((first + len(box)) / count)):
                start = index * count
                rows = self._whole.new_empty((min(count, length - start), *row))
                self._fill(rows, self._seed + index)
                part = box[max(0, start - first) : start + count - first]
                part.copy_(rows[_slices((max(0, first - start), *within), part.shape)])


class Drafting(TorchDispatchMode):
    """While this is entered, only the drafts that the latest operation used have memory."""

    def __init__(self, drafts: Iterable[Draft]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage = {id(draft.storage): draft for draft in drafts}
        self._loaded: set[Draft] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = self._drafts_in((args, kwargs))
        if used and func in _FILLS and not kwargs.get("generator"):
            (draft,) = used
            if draft.is_all_of(args[0]):
                draft.note_fill(func, args[1:])
                return args[0]
        if used and func is not _aten.detach.default:
            for draft in self._loaded - used:
                draft.unload()
            self._loaded = used
            written = self._drafts_in(_written_by(func, args, kwargs))
            for draft in used:
                draft.load(writing=draft in written)
        return func(*args, **kwargs)

    def _drafts_in(self, values: Any) -> set[Draft]:
        tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
        keys = (id(tensor.untyped_storage()) for tensor in tensors if not tensor.is_sparse)
        return {self._by_storage[key] for key in keys if key in self._by_storage}


def _written_by(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operation._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def _slices(offset: Iterable[int], size: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))
