"""Cheap evidence that two data sets are the same, on any machine and in any process."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from truestep.data.batches import is_record, record_fields
from truestep.data.sampler import Indices
from truestep.errors import UsageError

_TOLERANCE = 1e-3
"""Floats and pixels may round differently on another machine."""

Sketch = dict[str, Any]


def sketch(sample: Any) -> Sketch:
    """A hash of what is exact in a sample, and a few sums of what may be rounded."""
    digest = xxhash.xxh3_64()
    sums = [0.0, 0.0]

    def visit(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
            if plain:
                value = value.detach().cpu()
                visit((value.double() if value.is_floating_point() else value).numpy(force=True))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            digest.update(repr(value.shape).encode())
            is_image = value.dtype == np.uint8 and value.ndim > 1
            if value.dtype.kind in "fc" or is_image:
                numbers = np.nan_to_num(value.real.astype(np.float64).ravel(), posinf=0, neginf=0)
                # Weighted by place, so that two one-hot vectors differ.
                sums[0] += float((numbers * np.linspace(1, 2, numbers.size)).sum())
                sums[1] += float(np.abs(numbers).sum())
            else:
                digest.update(value.astype("<i8").tobytes())
        elif isinstance(value, float | np.floating) or hasattr(value, "__array_interface__"):
            array = np.asarray(value)
            visit(array.tolist() if array.dtype.kind not in "biufc" else array)
        elif isinstance(value, int | bytes | None):
            digest.update(repr(value).encode())
        elif isinstance(value, str | PurePath):
            # The same files may be mounted elsewhere.
            is_path = isinstance(value, PurePath) or (os.path.isabs(value) and "\n" not in value)  # noqa: PTH117
            digest.update(ascii(PurePath(value).name if is_path else value).encode())
        elif isinstance(value, Mapping):
            for key in sorted(value, key=str):
                visit((key, value[key]))
        elif is_record(value):
            visit(record_fields(value))
        elif isinstance(value, list) and set(map(type, value)) == {int}:
            digest.update(repr(value).encode())
        elif isinstance(value, list | tuple):
            for item in value:
                visit(item)
        digest.update(b";")

    visit(sample)
    return {"hash": digest.hexdigest(), "sums": sums}


def alike(one: Sketch | None, other: Sketch | None) -> bool:
    """Whether two sketches could be of one sample. A missing sketch is like any."""
    if one is None or other is None:
        return True
    slack = _TOLERANCE * max(one["sums"][1], other["sums"][1])
    return one["hash"] == other["hash"] and all(
        math.isclose(a, b, abs_tol=slack) for a, b in zip(one["sums"], other["sums"], strict=True)
    )


def fingerprint(read: Callable[[Indices], Any], size: int, probes: int) -> dict[str, Any]:
    """A data set's size and sketches of a few samples. `read` reads under fixed seeds."""
    indices = sorted({(size - 1) * probe // (probes - 1) for probe in range(probes)})

    def look(index: int) -> Sketch | None:
        try:
            return sketch(read(np.array([index])))
        except Exception:
            return None  # The step that needs this sample reports the fault.

    sketches = [look(index) for index in indices]
    repeatable = all(map(alike, sketches, map(look, indices)))
    samples = dict(zip(map(str, indices), sketches, strict=True)) if repeatable else {}
    return {"size": size, "samples": samples, "repeatable": repeatable}


def difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """How two fingerprints differ, in words."""
    if old["size"] != new["size"]:
        return f"{old['size']} samples against {new['size']}"
    for index, known in old["samples"].items():
        if not alike(known, new["samples"].get(index)):
            return f"sample {index} is different"
    return None


def changed(name: str, difference: str) -> UsageError:
    return UsageError(
        f"{name} is not the data that this run was saved with: {difference}. Go back to that "
        "data, or start a new run_dir with init_from set to this run."
    )
