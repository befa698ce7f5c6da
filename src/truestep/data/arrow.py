"""Reads a Hugging Face data set through its Arrow table."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from truestep.data.collate import Collate, shape_error
from truestep.data.readers import Reader
from truestep.data.sampler import Indices
from truestep.data.tokens import TokenCollator
from truestep.errors import UsageError
from truestep.utils.transformers_compat import dataset_indices


class ArrowReader(Reader):
    """Reads a whole batch in one call, converting numeric columns directly to tensors."""

    def __init__(self, data: Any, mapping: Indices | None) -> None:
        super().__init__(data, mapping, batched=True)
        view = data.format
        self._names = data.column_names if view["output_all_columns"] else view["columns"]
        self._table = data.with_format("arrow", columns=self._names)
        # Switch formats such as pandas to plain Python values, since they return a row as a table.
        if view["type"] not in (None, "torch", "numpy"):
            self.data = data.with_format(None).select_columns(self._names)
        schema = data.features.arrow_schema
        self.collates = not view["format_kwargs"] and all(
            _is_plain(schema.field(name).type) for name in self._names
        )

    def batch(self, indices: Indices) -> Any:
        table = self._table[self.resolve(indices).tolist()]
        return {name: _convert(name, table[name].combine_chunks()) for name in self._names}

    def _own_lengths(self, collate: Collate | None) -> Indices | None:
        if getattr(type(collate), "length", None) is not TokenCollator.length:
            return super()._own_lengths(collate)
        schema = self.data.features.arrow_schema
        names = [name for name in ("input_ids", "labels") if name in self._names]
        names = [name for name in names if _is_list(schema.field(name).type)]
        if "input_ids" not in names:
            return None
        # Arrow stores each list's length, so no tokens are read.
        lengths = [pc.list_value_length(self.data.data.column(name)).to_numpy() for name in names]
        longest: Indices = np.maximum.reduce(lengths)
        rows = dataset_indices(self.data)
        return longest if rows is None else longest[rows]


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if _is_list(kind) else kind


def _is_plain(kind: pa.DataType) -> bool:
    """Whether a column holds numbers or text, possibly in lists, so that it needs no decoding."""
    return _is_number(_innermost(kind)) or _innermost(kind) in (pa.string(), pa.large_string())


def _convert(name: str, column: pa.Array) -> Any:
    """Convert a column to a tensor, or to a list if it is not numeric.

    Integers become int64 and floats float32, as in the torch format of `datasets`.
    """
    if not _is_number(_innermost(column.type)):
        return column.to_pylist()
    shape = [len(column)]
    while _is_list(column.type) and not column.null_count:
        widths = pc.list_value_length(column).to_numpy()
        if (widths != widths[:1]).any():
            raise shape_error(f"Column {name!r}")
        shape.append(int(widths[0]) if len(widths) else 0)
        column = column.flatten()
    if column.null_count:
        raise UsageError(f"Column {name!r} has missing values. Fill them in, or drop those rows.")
    values = column.to_numpy(zero_copy_only=False)
    dtype = {"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64)
    return torch.from_numpy(values.astype(dtype).reshape(shape))
