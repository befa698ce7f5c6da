"""Reads and writes safetensors files: the header's length, a JSON header, then the tensor bytes.

The `safetensors` package is not used, because it needs a local file and returns no hash of what it
writes. This module writes from one buffer and reads by byte range, so it works in object stores.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.checkpoint.manifest import gc_paused
from truestep.checkpoint.storage import CorruptCheckpointError, Storage

_CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
    "complex64": "C64",
}
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in [*_CODES, "complex32", "complex128"]
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_DTYPE_OF_CODE = {code: DTYPES[name] for name, code in _CODES.items()}
MAX_HEADER = 100_000_000  # In bytes. The `safetensors` package has the same limit.


class Entry(NamedTuple):
    """A tensor as a file's header describes it."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def as_stored(self) -> "Entry":
        if self.dtype in (torch.complex32, torch.complex128):  # safetensors lacks these two.
            return Entry(self.key, self.dtype.to_real(), (*self.shape, 2))
        if self.dtype == torch.float4_e2m1fn_x2 and not self.shape:
            return Entry(self.key, self.dtype, (1,))
        return self


def shard_key(name: str, offset: Sequence[int], size: Sequence[int], shape: Sequence[int]) -> str:
    return name if size == shape else f"{name}@{','.join(map(str, offset))}"


@gc_paused()
def make_header(entries: Sequence[Entry]) -> tuple[bytes, dict[str, int]]:
    """Return a file's header, and each tensor's byte offset from the header's end, in order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # The format allows no padding, so wide dtypes go first to keep every tensor aligned.
    for entry in sorted(entries, key=lambda entry: -entry.dtype.itemsize):
        key, dtype, shape = entry.as_stored()
        starts[key], end = end, end + entry.nbytes
        code = _CODES[DTYPE_NAMES[dtype]]
        if code == "F4":  # safetensors counts 4-bit values, and torch counts pairs of them.
            shape = (*shape[:-1], shape[-1] * 2)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": (starts[key], end)}
    data = json.dumps(header, separators=(",", ":")).encode()
    data += b" " * (-len(data) % 8)
    return len(data).to_bytes(8, "little") + data, starts


def as_bytes(tensor: Tensor) -> Tensor:
    """A tensor's elements as flat `uint8`. It is a view if the tensor is contiguous."""
    packed = tensor.resolve_conj().resolve_neg().contiguous()
    # Force a stride of 1, which `view` needs. A contiguous one-element tensor may have any stride.
    return packed.as_strided((packed.numel(),), (1,)).view(torch.uint8)


def bytes_of(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


class TensorFile:
    """A file to read tensors from. Its header is read and checked once."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._path = storage, path
        self.entries: dict[str, Entry] = {}
        self._starts: dict[str, int] = {}
        try:
            self._read_header(storage.size(path))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise CorruptCheckpointError(
                f"{storage.url_of(path)} is not valid safetensors: {error!a:.80}"
            ) from None

    def read(self, entry: Entry, skip: int, target: Tensor) -> None:
        """Read an entry into the contiguous CPU tensor `target`, starting at element `skip`."""
        if self.entries.get(entry.key) != entry.as_stored():
            where = self._storage.url_of(self._path)
            raise CorruptCheckpointError(f"{where} does not hold {entry.key!a:.80}")
        start = self._starts[entry.key] + skip * entry.dtype.itemsize
        self._storage.read_into(self._path, start, bytes_of(target))

    @gc_paused()
    def _read_header(self, size: int) -> None:
        length = int.from_bytes(self._read_bytes(0, min(size, 8)), "little")
        if length > min(size - 8, MAX_HEADER):
            raise ValueError("its header is too long")
        header = json.loads(self._read_bytes(8, length))
        header.pop("__metadata__", None)
        for key, fields in header.items():
            shape, (start, end) = fields["shape"], fields["data_offsets"]
            if any(type(n) is not int or not 0 <= n < 2**62 for n in (start, end, *shape)):
                raise ValueError(f"{key} has a bad shape or offset")
            if fields["dtype"] == "F4":
                shape[-1] //= 2
            entry = Entry(key, _DTYPE_OF_CODE[fields["dtype"]], tuple(shape))
            if end - start != entry.nbytes or 8 + length + end > size:
                raise ValueError(f"{key} is cut short")
            self.entries[key], self._starts[key] = entry, 8 + length + start

    def _read_bytes(self, start: int, count: int) -> bytearray:
        data = bytearray(count)
        self._storage.read_into(self._path, start, memoryview(data))
        return data
