"""Tells whether two data sets are the same, across processes and machines.

A fingerprint is a dict of plain values: the data set's `size`, hashes of a few `samples`, and
hashes of all `contents` that it holds in memory or maps from disk.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from truestep.data.batches import is_record, record_fields
from truestep.data.field_hash import differs_by_rounding
from truestep.errors import UsageError

_TOLERANCE = 1e-3
"""Relative tolerance for a sample's sums, since floats and images may vary between machines."""
_MAX_FIELDS = 128

SampleHash = dict[str, Any]
Fingerprint = dict[str, Any]


def sample_hash(sample: Any) -> SampleHash:
    """A hash of a sample's integers and text, and sums of its floats and pixels.

    `fields` holds a position-weighted sum and an absolute sum for each array, or for each element
    of a small array. `sums` holds their totals. A saved hash may have `sums` but no `fields`.
    """
    digest = xxhash.xxh3_64()
    sums = np.zeros(2)
    fields: list[list[float]] = []

    def visit(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not value.is_nested and not value.is_meta:
                value = value.detach().cpu()
                visit((value.double() if value.is_floating_point() else value).numpy(force=True))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            digest.update(repr(value.shape).encode())
            is_image = value.dtype == np.uint8 and value.ndim > 1
            if value.dtype.kind in "fc" or is_image:
                numbers = np.nan_to_num(value.real.astype(np.float64).ravel(), posinf=0, neginf=0)
                # Weight each number by its position, so that different one-hot vectors get
                # different sums.
                terms = np.stack([numbers * np.linspace(1, 2, numbers.size), np.abs(numbers)], 1)
                sums[:] += terms.sum(0)
                fields.extend(terms.tolist() if numbers.size <= 32 else [terms.sum(0).tolist()])
            else:
                digest.update(value.astype("<i8").tobytes())
        elif isinstance(value, float | np.floating) or hasattr(value, "__array_interface__"):
            array = np.asarray(value)
            visit(array.tolist() if array.dtype.kind not in "biufc" else array)
        elif isinstance(value, int | bytes | None):
            digest.update(repr(value).encode())
        elif isinstance(value, str | PurePath):
            # Only a path's file name counts, since the same files may be mounted elsewhere.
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
    # Cap the number of fields by dropping the middle ones: labels are usually first or last.
    del fields[_MAX_FIELDS // 2 : -_MAX_FIELDS // 2]
    return {"hash": digest.hexdigest(), "sums": sums.tolist(), "fields": fields}


def same_sample(one: SampleHash | None, other: SampleHash | None) -> bool:
    """Whether two hashes could be of the same sample. A missing hash matches any."""
    if one is None or other is None:
        return True
    fields = zip(one.get("fields", []), other.get("fields", []), strict=False)
    for sums, other_sums in [(one["sums"], other["sums"]), *fields]:
        tolerance = _TOLERANCE * max(sums[1], other_sums[1], 0.01)
        if math.dist(sums, other_sums) > tolerance:
            return False
    return bool(one["hash"] == other["hash"])


def hash_samples(
    read: Callable[[int], Any], quick_hash: Callable[[], Any] | None, indices: list[int]
) -> Fingerprint:
    """Hash the samples at `indices`, reading each twice to check that reads are repeatable.

    `quick_hash` is called afterwards, in the same process, to find the caches that reading fills.
    """

    def hash_one(index: int) -> SampleHash | None:
        try:
            return sample_hash(read(index))
        except Exception:
            return None  # The step that needs this sample will report the error.

    samples = {str(index): hash_one(index) for index in indices}
    repeatable = all(same_sample(samples[str(index)], hash_one(index)) for index in indices)
    result = {"samples": samples if repeatable else {}, "repeatable": repeatable}
    return result if quick_hash is None else {**result, "quick_hash": quick_hash()}


def difference(old: Fingerprint | None, new: Fingerprint | None) -> str | None:
    """How two fingerprints differ, in words. Only what both of them hold is compared."""
    if old is None or new is None:
        return None
    if old["size"] != new["size"] and None not in (old["size"], new["size"]):
        return f"{old['size']} samples against {new['size']}"
    index = changed_sample(old["samples"], new["samples"])
    # If a hook edited the data set, accept either its original samples or its edited ones.
    edited_samples = old.get("edited_samples") or old["samples"]
    if index and changed_sample(edited_samples, new["samples"]):
        return f"sample {index} is different"
    for name, is_rounding in changed_fields(old, new):
        if not is_rounding:
            return f"the values in {name} are different"
    return None


def changed_fields(old: Fingerprint, new: Fingerprint) -> Iterator[tuple[str, bool]]:
    """Each field whose hash differs, and whether float rounding alone explains that."""
    new_contents = new.get("contents") or {}
    for attribute, fields in (old.get("contents") or {}).items():
        for name, was in fields.items():
            now = new_contents.get(attribute, {}).get(name, was)
            if (was["hash"], was.get("floats")) != (now["hash"], now.get("floats")):
                yield attribute + name, differs_by_rounding(was, now)


def changed_sample(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    return next((index for index in old if not same_sample(old[index], new.get(index))), None)


def data_changed(name: str, how: str) -> UsageError:
    return UsageError(
        f"{name} is not the data that this run was saved with: {how}. Go back to that "
        "data, or start a new run_dir with init_from set to this run."
    )
