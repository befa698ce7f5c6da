"""Hashes the arrays, tables and lists that a data set holds, and the files that they name."""

import itertools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Subset, TensorDataset

from truestep.data.attributes import find_data
from truestep.data.readers import is_hugging_face, unwrap_subsets
from truestep.data.sampler import Indices, uniform
from truestep.distributed.heartbeat import heartbeat

Hashes = dict[str, dict[str, dict[str, Any]]]
"""For each attribute of the data set, and each field inside it, the result of a `_FieldHash`."""

# A budget is the most numbers to hash of one attribute. A larger attribute is sampled at even
# intervals. A list item uses up 256 of the budget, and a file 65,536.
FULL_BUDGET = 2**32
QUICK_BUDGET = 2**20

_BLOCK = 2**16
_NUM_SUMS = 64
_MAX_SUMMED_FLOATS = 2**28
_PATH = re.compile(r"(/|[A-Za-z]:[\\/])[^\n]*|\S*[\\/]\S*\.\w{1,5}")


def _random_weights(key: int, count: int) -> Any:
    """Numbers between 1 and 2, with random signs."""
    draws = 2 * uniform(key, np.arange(count)) - 1
    return (draws + np.sign(draws)).astype(np.float32)


_WEIGHTS = _random_weights(0, _BLOCK)


class _FieldHash:
    """The exact hash of one field, and sums that tell rounded floats from edited ones.

    Floats that were computed, such as normalized features, can round differently on another
    machine. That moves a randomly weighted sum of them far less than an edit does.
    """

    def __init__(self) -> None:
        self.exact = xxhash.xxh3_64()
        self._floats = xxhash.xxh3_64()
        self._pending: list[Any] = []
        self._count = self._num_summed = 0
        self._sums = np.zeros(_NUM_SUMS)
        self._variance = 0.0

    def add_floats(self, values: Any) -> None:
        self._floats.update(values)
        self._count += len(values)
        if self._count <= _MAX_SUMMED_FLOATS:
            self._pending.append(values)
            if self._count - self._num_summed >= _BLOCK:
                self._sum_pending()

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"hash": self.exact.hexdigest()}
        if self._count:
            result["floats"] = self._floats.hexdigest()
        if 0 < self._count <= _MAX_SUMMED_FLOATS:
            self._sum_pending()
            result["sums"] = self._sums.tolist()
            result["tolerance"] = 64 * math.sqrt(self._variance)
        return result

    def _sum_pending(self) -> None:
        if not self._pending:
            return
        values, self._pending = np.concatenate(self._pending), []
        if not (finite := np.isfinite(values)).all():
            self.exact.update(np.where(finite, 0, np.nan_to_num(values, nan=1)).tobytes())
            values = np.where(finite, values, 0)
        # The logarithm keeps large values from hiding an edit of a small one.
        scale = min(1.0, float(np.abs(values).max())) or 1.0
        logs = np.copysign(np.log(np.abs(values) / scale + 1), values)
        logs = np.pad(logs, (0, -len(logs) % _NUM_SUMS))
        weighted = (logs * np.resize(_WEIGHTS, len(logs))).reshape(-1, _NUM_SUMS)
        sums = weighted.sum(0, dtype=np.float64) + math.log(scale)
        self._sums += sums * _random_weights(self._num_summed + 1, _NUM_SUMS)
        self._variance += len(weighted) * float(np.finfo(values.dtype).eps) ** 2
        self._num_summed = self._count


def hash_contents(
    data: Any, collate: Any, budget: int, cancel: threading.Event | None = None
) -> Hashes:
    """Hash all that `find_data` finds. An attribute that cannot be read is left out."""
    attributes = defaultdict(list)
    for name, value, rows in _find_rows(data):
        attributes[f"data{name}"].append((value, rows))
    # A collate may look up labels in arrays of its own. Its lists and dicts are often caches.
    for name, value in find_data(collate):
        if isinstance(value, torch.Tensor | np.ndarray):
            attributes[f"collate{name}"].append((value, None))
    hashes = {}
    for name, parts in attributes.items():
        hasher = _Hasher(max(budget // len(parts), _BLOCK), cancel)
        with suppress(Exception):  # Such as a sparse tensor, or a dict that changes size meanwhile.
            for value, rows in parts:
                hasher.add(value, rows)
            hashes[name] = hasher.result()
    return hashes


def _find_rows(data: Any) -> Iterator[tuple[str, Any, Indices | None]]:
    """Of a Subset of plain data only the selected rows count, so they are yielded too."""
    base, rows = unwrap_subsets(data) if isinstance(data, Subset) else (data, None)
    if type(base) in (TensorDataset, torch.Tensor, np.ndarray, list) or is_hugging_face(base):
        return ((name, value, rows) for name, value in find_data(base))
    return ((name, value, None) for name, value in find_data(data))


class _Hasher:
    """Hashes one attribute. Each column, dict key and tuple position in it is a field."""

    def __init__(self, budget: int, cancel: threading.Event | None) -> None:
        self._budget = budget
        self._cancel = cancel
        self._fields: dict[str, _FieldHash] = defaultdict(_FieldHash)
        self._files: dict[str, list[str]] = defaultdict(list)

    def add(self, value: Any, rows: Indices | None) -> None:
        if hasattr(value, "iloc"):  # pandas
            for column, series in value.items() if value.ndim == 2 else [(0, value)]:
                self._add_array(f"[{column!r}]", series.to_numpy(), self._budget)
        elif isinstance(value, str | bytes):
            self._add_items("", [value], self._budget)
        elif isinstance(value, torch.Tensor | np.ndarray) and rows is None:
            self._add_array("", value, self._budget)
        else:
            self._add_rows(value, rows)

    def result(self) -> dict[str, dict[str, Any]]:
        for name, paths in self._files.items():
            with suppress(OSError, ValueError):  # The text may only look like paths.
                self._fields[f"{name} (the files)"] = self._hash_files(paths)
        return {name: field.result() for name, field in self._fields.items()}

    def _add_rows(self, value: Any, rows: Indices | None) -> None:
        row_cost = 256
        if is_hugging_face(value):
            row_cost = max(row_cost, value.data.nbytes // value.data.num_rows // 4)
            value = value.with_format("arrow", columns=value.format["columns"])
        elif isinstance(value, torch.Tensor | np.ndarray):
            row_cost = max(1, math.prod(value.shape[1:]))
        elif isinstance(value, dict):
            value = sorted(value.items(), key=lambda item: _without_folder(str(item[0])))
        elif isinstance(value, list | tuple):
            value = list(value)  # A subclass's `__getitem__` may do more than index.
        size = len(value if rows is None else rows)
        self._fields[""].exact.update(b"%d rows" % size)
        max_rows = max(self._budget // row_cost, 2)
        blocks = _blocks(size, max(1, _BLOCK // row_cost), max_rows)
        for block in blocks:
            if rows is None:
                items = value[block]
            elif isinstance(value, list):
                items = [value[row] for row in rows[block].tolist()]
            else:
                items = value[rows[block].tolist()]
            self._add_block("", items, self._budget // len(blocks))

    def _add_block(self, name: str, items: Any, budget: int) -> None:
        if isinstance(items, list):
            self._add_items(name, items, budget)
        elif isinstance(items, torch.Tensor | np.ndarray):
            self._add_array(name, items, budget)
        elif hasattr(items, "column_names"):  # an Arrow table
            for column in items.column_names:
                self._add_block(f"[{column!r}]", items[column], budget)
        elif hasattr(items, "combine_chunks"):  # an Arrow column
            self._add_block(name, items.combine_chunks(), budget)
        elif hasattr(items, "storage"):  # an Arrow extension type, such as Array2D
            self._add_block(name, items.storage, budget)
        elif hasattr(items, "value_lengths"):  # Arrow lists
            self._fields[name].exact.update(repr(items.value_lengths().to_pylist()).encode())
            self._add_block(name, items.flatten(), budget)
        else:
            self._add_array(name, items.to_numpy(zero_copy_only=False), budget)

    def _add_array(self, name: str, array: Any, budget: int) -> None:
        field = self._fields[name]
        field.exact.update(repr(tuple(array.shape)).encode())
        if isinstance(array, torch.Tensor):
            flat = array.detach().numpy().flat if _is_strided_on_cpu(array) else array.reshape(-1)
        else:
            flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for block in _blocks(len(flat), max(1, min(_BLOCK, budget // 64)), budget):
            self._report_progress()
            values = flat[block]
            if isinstance(values, torch.Tensor):
                values = values.float() if values.dtype == torch.bfloat16 else values
                values = values.numpy(force=True)
            if values.dtype.kind in "OUT":  # Python objects or text
                self._add_items(name, values.tolist(), budget)
            elif values.dtype in (np.float32, np.float64):
                field.add_floats(np.ascontiguousarray(values))
            else:
                field.exact.update(values.tobytes())

    def _add_items(self, name: str, items: list[Any], budget: int, nested: bool = False) -> None:
        """Hash Python values a column at a time, which is far quicker than one by one."""
        self._report_progress()
        digest, kinds = self._fields[name].exact, set(map(type, items))
        first = items[0] if items else None
        if len(kinds) > 1:
            digest.update(repr([type(item).__name__ for item in items]).encode())
            for kind in sorted(kinds, key=str):
                self._add_items(
                    name, [item for item in items if type(item) is kind], budget, nested
                )
        elif isinstance(first, float | np.number | np.bool_):
            self._add_array(name, np.array(items), budget)
        elif isinstance(first, int | None):
            digest.update(repr(items).encode())
        elif isinstance(first, bytes | bytearray):
            digest.update(repr(list(map(xxhash.xxh3_64_intdigest, items))).encode())
        elif isinstance(first, str | PurePath):
            texts = list(map(str, items))
            self._files[name] += filter(_PATH.fullmatch, texts)
            digest.update("\0".join(map(_without_folder, texts)).encode(errors="surrogatepass"))
        elif isinstance(first, torch.Tensor | np.ndarray):
            for item in items:
                self._add_array(name, item, max(budget // len(items), 64))
        elif isinstance(first, Mapping):
            columns = defaultdict(list)
            for key, value in itertools.chain.from_iterable(item.items() for item in items):
                columns[key].append(value)
            for key in sorted(columns, key=str):
                field = f"{name}[{key!r}]" if len(columns) <= 64 else name
                self._add_items(field, columns[key], budget, nested)
        elif isinstance(first, list | tuple):
            lengths = list(map(len, items))
            digest.update(repr(lengths).encode())
            if isinstance(first, tuple) and min(lengths) == max(lengths) <= 16:
                for position, column in enumerate(zip(*items, strict=True)):
                    self._add_items(f"{name}[{position}]", list(column), budget, nested)
            else:
                self._add_items(name, list(itertools.chain.from_iterable(items)), budget, nested)
        elif hasattr(first, "__dict__") and not callable(first) and not nested:
            # Objects inside these objects are skipped: they may lead back to the data set.
            self._add_items(name, list(map(vars, items)), budget, nested=True)

    def _hash_files(self, paths: list[str]) -> _FieldHash:
        field, max_files = _FieldHash(), self._budget // _BLOCK
        chosen = [Path(paths[block.start]) for block in _blocks(len(paths), 1, max_files)]
        if not chosen or not all(path.is_file() for path in chosen):
            raise FileNotFoundError
        for path in chosen:
            self._report_progress()
            field.exact.update(b"%d bytes" % path.stat().st_size)
            with path.open("rb") as file:
                field.exact.update(file.read(min(self._budget // len(chosen), 2**26)))
        return field

    def _report_progress(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise CancelledError
        heartbeat()


def _blocks(size: int, block: int, limit: int) -> list[slice]:
    """Slices that cover `range(size)`, or if that is over `limit`, evenly spaced parts of it."""
    if size <= max(limit, block):
        return [slice(start, start + block) for start in range(0, size, block)]
    count = max(limit // block, 2)
    starts = [(size - block) * number // (count - 1) for number in range(count)]
    return [slice(start, start + block) for start in starts]


def _is_strided_on_cpu(tensor: torch.Tensor) -> bool:
    """Whether `reshape(-1)` would copy the tensor, and NumPy can walk it in place instead."""
    return tensor.is_cpu and not tensor.is_contiguous() and tensor.dtype != torch.bfloat16


def _without_folder(text: str) -> str:
    """A path's file name, since the same files may be mounted elsewhere. Other text stays."""
    return text.replace("\\", "/").rpartition("/")[2] if _PATH.fullmatch(text) else text
