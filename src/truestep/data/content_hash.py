"""Hashes the arrays, tables and lists that a data set holds, and the files that they name."""

import array
import functools
import itertools
import math
import re
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import TensorDataset

from truestep.data.attributes import find_data
from truestep.data.field_hash import BLOCK, FieldHash
from truestep.data.readers import is_hugging_face, unwrap_subsets
from truestep.data.sampler import Indices
from truestep.distributed.heartbeat import heartbeat

Hashes = dict[str, dict[str, dict[str, Any]]]
"""Maps attribute name, then field name (such as a column), to a `FieldHash.result()`."""

# A budget limits how many numbers are hashed per attribute. A larger attribute is sampled at even
# intervals. A list item counts as `_ITEM_COST` numbers, and a file as `_FILE_COST`.
_FULL_BUDGET = 2**32
_QUICK_BUDGET = 2**20
_ITEM_COST = 256
_FILE_COST = 2**16

_WAIT_SECONDS = 0.2
"""How long to wait for the hash at startup.

This is enough for most data sets, so changed data is usually refused before the first step.
"""
_MAX_FILE_BYTES = 2**26
_PATH = re.compile(r"(/|[A-Za-z]:[\\/])[^\n]*|\S*[\\/]\S*\.\w{1,5}")


class BackgroundHash:
    """Hashes a data set in a thread, so that a large one does not delay training."""

    def __init__(self, data: Any, collate: Any) -> None:
        self.quick_hash = functools.partial(_hash_contents, data, collate, _QUICK_BUDGET)
        """Call this to hash a small sample of each attribute's current contents."""
        self._first_quick_hash = self.quick_hash()
        # Keep `self` out of the thread's closure, so that `self` can be garbage-collected, which
        # cancels the thread.
        hashes: Hashes = {}
        cancel = threading.Event()
        self._hashes = hashes
        self._thread = threading.Thread(
            target=lambda: hashes.update(_hash_contents(data, collate, _FULL_BUDGET, cancel)),
            daemon=True,
        )
        self._thread.start()
        weakref.finalize(self, _cancel, self._thread, cancel)
        self._thread.join(_WAIT_SECONDS)

    def result(self, wait: bool) -> Hashes | None:
        """Return the hashes, or None if hashing is still running and `wait` is false."""
        if wait:
            self._thread.join()
        return None if self._thread.is_alive() else self._hashes

    def changed_attributes(self, quick_hash: Hashes) -> set[str]:
        """The attributes whose quick hash is not what it was at the start."""
        first = self._first_quick_hash
        return {name for name in first | quick_hash if first.get(name) != quick_hash.get(name)}


def _cancel(thread: threading.Thread, cancel: threading.Event) -> None:
    """Stop the hashing thread, which would abort the process if it were inside torch at exit."""
    cancel.set()
    if thread is not threading.current_thread():
        thread.join(1)


def _hash_contents(
    data: Any, collate: Any, budget: int, cancel: threading.Event | None = None
) -> Hashes:
    """Hash all that `find_data` finds. An attribute that cannot be read is left out."""
    # For a Subset, hash only the selected rows, provided that sample i is known to be row i of the
    # underlying data. Otherwise hash everything.
    base, rows = unwrap_subsets(data)
    if not (type(base) in (TensorDataset, torch.Tensor, np.ndarray, list) or is_hugging_face(base)):
        base, rows = data, None
    attributes = defaultdict(list)
    for name, value in find_data(base):
        attributes[f"data{name}"].append((value, rows))
    # Hash the collate's arrays too, since it may look up labels in them. Skip its lists and dicts,
    # which are often caches.
    for name, value in find_data(collate):
        if isinstance(value, torch.Tensor | np.ndarray):
            attributes[f"collate{name}"].append((value, None))
    hashes = {}
    for name, parts in attributes.items():
        hasher = _Hasher(max(budget // len(parts), BLOCK), cancel)
        # Skip what cannot be hashed, such as a sparse tensor or a dict that is being resized.
        with suppress(Exception):
            for value, rows in parts:
                hasher.add_rows(value, rows)
            hashes[name] = hasher.result()
    return hashes


class _Hasher:
    """Hashes one attribute. Each column, dict key and tuple position in it is a field."""

    def __init__(self, budget: int, cancel: threading.Event | None) -> None:
        self._budget = budget
        self._cancel = cancel
        self._fields: dict[str, FieldHash] = defaultdict(FieldHash)
        self._files: dict[str, list[str]] = defaultdict(list)

    def add_rows(self, value: Any, rows: Indices | None) -> None:
        """Hash the given rows of `value`, or all of them, a block at a time."""
        row_cost = _ITEM_COST
        if is_hugging_face(value):
            row_cost = max(row_cost, value.data.nbytes // value.data.num_rows // 4)
            value = value.with_format("arrow", columns=value.format["columns"])
        elif isinstance(value, torch.Tensor | np.ndarray):
            value = value if value.ndim else value[None]
            row_cost = max(1, math.prod(value.shape[1:]))
        elif isinstance(value, dict):
            value = sorted(value.items(), key=lambda item: _without_folder(str(item[0])))
        elif isinstance(value, set | frozenset):
            value = sorted(value)
        elif isinstance(value, bytearray | array.array):
            value = np.array(value)
        elif isinstance(value, list | tuple | deque):
            # Copy to a plain list, since a subclass's `__getitem__` may do more than index.
            value = list(value)
        elif isinstance(value, str | bytes):
            value = [value]
        elif hasattr(value, "iloc"):  # pandas
            for column, series in value.items() if value.ndim == 2 else [(0, value)]:
                self._add(f"[{column!r}]", series.to_numpy(), self._budget)
            return
        size = len(value if rows is None else rows)
        self._fields[""].exact.update(b"%d rows" % size)
        blocks = _blocks(size, max(1, BLOCK // row_cost), max(self._budget // row_cost, 2))
        for block in blocks:
            if rows is None:
                items = value[block]
            elif isinstance(value, list):
                items = [value[row] for row in rows[block].tolist()]
            else:
                items = value[rows[block].tolist()]
            self._add("", items, max(self._budget // len(blocks), BLOCK))

    def result(self) -> dict[str, dict[str, Any]]:
        for name, paths in self._files.items():
            was_read = False
            # Ignore errors, since strings that look like paths may not be paths.
            with suppress(OSError, ValueError):
                was_read = self._add_files(f"{name} (the files)", paths)
            # Hash the file names only if some files were not read, since the files may be temporary
            # copies whose names differ between runs.
            if not was_read:
                _hash_texts(self._fields[f"{name} (the names)"].exact, map(_without_folder, paths))
        return {name: field.result() for name, field in self._fields.items()}

    def _add(self, name: str, items: Any, budget: int) -> None:
        if isinstance(items, list):
            self._add_list(name, items, budget)
        elif isinstance(items, torch.Tensor | np.ndarray):
            self._add_array(name, items, budget)
        elif hasattr(items, "column_names"):  # an Arrow table
            for column in items.column_names:
                self._add(f"[{column!r}]", items[column], budget)
        elif hasattr(items, "combine_chunks"):  # an Arrow column
            self._add(name, items.combine_chunks(), budget)
        elif hasattr(items, "storage"):  # an Arrow extension type, such as Array2D
            self._add(name, items.storage, budget)
        elif hasattr(items, "value_lengths"):  # Arrow lists
            self._add(name, items.value_lengths().to_pylist(), budget)
            self._add(name, items.flatten(), budget)
        else:
            self._add(name, items.to_numpy(zero_copy_only=False), budget)

    def _add_array(self, name: str, numbers: Any, budget: int) -> None:
        field, flat = self._fields[name], numbers.reshape(-1)
        field.exact.update(repr(tuple(numbers.shape)).encode())
        for block in _blocks(len(flat), max(1, min(BLOCK, budget // 64)), budget):
            self._report_progress()
            values = flat[block]
            if isinstance(values, torch.Tensor):
                values = values.float() if values.dtype == torch.bfloat16 else values
                values = values.numpy(force=True)
            if values.dtype.kind in "OUT":  # Python objects or text
                self._add_list(name, values.tolist(), budget)
            elif values.dtype in (np.float32, np.float64):
                field.add_floats(np.ascontiguousarray(values))
            else:
                field.exact.update(values.tobytes())

    def _add_list(self, name: str, items: list[Any], budget: int, in_object: bool = False) -> None:
        """Hash Python values a column at a time, which is far quicker than one by one."""
        self._report_progress()
        digest, kinds = self._fields[name].exact, set(map(type, items))
        first = items[0] if items else None
        if len(kinds) > 1:
            digest.update(repr([type(item).__name__ for item in items]).encode())
            for kind in sorted(kinds, key=str):
                of_kind = [item for item in items if type(item) is kind]
                self._add_list(name, of_kind, budget, in_object)
        elif isinstance(first, float | np.number | np.bool_):
            self._add_array(name, np.array(items), budget)
        elif isinstance(first, int | None):
            digest.update(repr(items).encode())
        elif isinstance(first, bytes | bytearray):
            digest.update(repr(list(map(xxhash.xxh3_64_intdigest, items))).encode())
        elif isinstance(first, str | PurePath):
            texts = list(map(str, items))
            self._files[name] += filter(_PATH.fullmatch, texts)
            _hash_texts(digest, ("" if _PATH.fullmatch(text) else text for text in texts))
        elif isinstance(first, torch.Tensor | np.ndarray):
            for item in items:
                self._add_array(name, item, max(budget // len(items), 64))
        elif isinstance(first, Mapping):
            columns = defaultdict(list)
            for key, value in itertools.chain.from_iterable(item.items() for item in items):
                columns[key].append(value)
            for key in sorted(columns, key=str):
                field = f"{name}[{key!r}]" if len(columns) <= 64 else name
                self._add_list(field, columns[key], budget, in_object)
        elif isinstance(first, list | tuple):
            lengths = list(map(len, items))
            digest.update(repr(lengths).encode())
            if isinstance(first, tuple) and min(lengths) == max(lengths) <= 16:
                for position, column in enumerate(zip(*items, strict=True)):
                    self._add_list(f"{name}[{position}]", list(column), budget, in_object)
            else:
                self._add_list(name, list(itertools.chain.from_iterable(items)), budget, in_object)
        elif hasattr(first, "__dict__") and not callable(first) and not in_object:
            # Hash the objects' attributes, but skip nested objects, which may refer back to the
            # data set.
            self._add_list(name, list(map(vars, items)), budget, in_object=True)

    def _add_files(self, name: str, paths: list[str]) -> bool:
        """Hash the files' contents, within the budget. Returns whether no file was left out."""
        blocks = _blocks(len(paths), 1, self._budget // _FILE_COST)
        chosen, field = [Path(paths[block.start]) for block in blocks], FieldHash()
        if not chosen or not all(path.is_file() for path in chosen):
            return False
        for path in chosen:
            self._report_progress()
            field.exact.update(b"%d bytes" % path.stat().st_size)
            with path.open("rb") as file:
                field.exact.update(file.read(min(self._budget // len(chosen), _MAX_FILE_BYTES)))
        self._fields[name] = field
        return len(chosen) == len(paths)

    def _report_progress(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise CancelledError
        heartbeat()


def _blocks(size: int, block: int, limit: int) -> list[slice]:
    """Cut `range(size)` into slices of `block` items.

    If `size` exceeds `limit`, return only evenly spaced slices, of about `limit` items in total.
    """
    if size <= max(limit, block):
        return [slice(start, start + block) for start in range(0, size, block)]
    count = max(limit // block, 2)
    starts = [(size - block) * number // (count - 1) for number in range(count)]
    return [slice(start, start + block) for start in starts]


def _hash_texts(digest: Any, texts: Iterable[str]) -> None:
    digest.update("\0".join(texts).encode(errors="surrogatepass"))


def _without_folder(text: str) -> str:
    """Reduce a path to its file name, since mount points vary. Other text is returned as is."""
    return text.replace("\\", "/").rpartition("/")[2] if _PATH.fullmatch(text) else text
