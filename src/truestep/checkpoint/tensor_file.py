"""safetensors files, written straight from one buffer and read by byte range.

The library's writer wants a local path and gives no hash, and its reader wants a local file.
The format is a length, a JSON header and the tensors' bytes, so both ends are short.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    "complex64": "C64",
}
_DTYPE_OF_CODE = {code: getattr(torch, name) for name, code in _CODES.items()}
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in [*_CODES, "complex32", "complex128"]
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
MAX_HEADER = 100_000_000  # The library's own limit.


class Slot(NamedTuple):
    """A tensor's place in a file."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def as_stored(self) -> "Slot":
        """A complex type that safetensors lacks is stored as pairs of reals."""
        if DTYPE_NAMES[self.dtype] in _CODES:
            return self
        return Slot(self.key, self.dtype.to_real(), (*self.shape, 2))


def box_key(name: str, offset: tuple[int, ...], size: tuple[int, ...], shape: Sequence[int]) -> str:
    return name if size == shape else f"{name}@{','.join(map(str, offset))}"


def lay_out(slots: Sequence[Slot]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where each tensor starts after it, in the file's order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # No gaps are allowed, so wide types go first to keep every tensor aligned.
    for slot in sorted(slots, key=lambda slot: -slot.dtype.itemsize):
        key, dtype, shape = slot.as_stored()
        starts[key], end = end, end + slot.nbytes
        code = _CODES[DTYPE_NAMES[dtype]]
        entries[key] = {"dtype": code, "shape": shape, "data_offsets": (starts[key], end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, starts


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


class TensorFile:
    """A file's header, read once."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._path = storage, path
        self.slots: dict[str, Slot] = {}
        self._starts: dict[str, int] = {}
        try:
            self._read_header(storage.size(path))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CorruptCheckpointError(
                f"{storage.show(path)} is not sound safetensors: {error!a:.80}"
            ) from None

    def read(self, slot: Slot, skip: int, target: Tensor) -> None:
        """Fill a contiguous tensor on the CPU with a slot's elements, after the first `skip`."""
        if self.slots.get(slot.key) != slot.as_stored():
            raise CorruptCheckpointError(
                f"{self._storage.show(self._path)} does not hold {slot.key!a:.80}"
            )
        start = self._starts[slot.key] + skip * slot.dtype.itemsize
        self._storage.read_into(self._path, start, bytes_of(target))

    def _read_header(self, size: int) -> None:
        length = int.from_bytes(self._read_bytes(0, min(size, 8)), "little")
        if length > min(size - 8, MAX_HEADER):
            raise ValueError("its header is too long")
        entries = json.loads(self._read_bytes(8, length))
        entries.pop("__metadata__", None)
        for key, entry in entries.items():
            slot = Slot(key, _DTYPE_OF_CODE[entry["dtype"]], tuple(entry["shape"]))
            start, end = entry["data_offsets"]
            if any(type(n) is not int or not 0 <= n < 2**62 for n in (start, end, *slot.shape)):
                raise ValueError(f"{key} has a bad shape or place")
            if end - start != slot.nbytes or 8 + length + end > size:
                raise ValueError(f"{key} is cut short")
            self.slots[key], self._starts[key] = slot, 8 + length + start

    def _read_bytes(self, start: int, count: int) -> bytearray:
        data = bytearray(count)
        self._storage.read_into(self._path, start, memoryview(data))
        return data
