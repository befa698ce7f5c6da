"""The default collate. It extends torch's to dataclasses, plain objects and lists of numbers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from truestep.data.batches import is_record, record_fields
from truestep.errors import UsageError

Collate = Callable[[Any], Any]


def collate_samples(samples: Sequence[Any], path: str = "sample") -> Any:
    """Stack samples, however nested, into one batch. Non-numeric values are returned as lists."""
    first = samples[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
            return list(samples)
        if any(np.shape(sample) != first.shape for sample in samples):
            raise shape_error(path)
        return default_collate(list(samples))
    if isinstance(first, int | float | np.number | np.bool_):
        if any(sample is None for sample in samples):
            raise UsageError(f"{path} is None in some samples. Fill it in, or pass a `collate`.")
        return default_collate(list(samples))
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            odd = next(sample for sample in samples if sample.keys() != first.keys())
            raise UsageError(
                f"One {path} has the keys {list(first)} and another {list(odd)}. "
                "Give all the same keys, or pass a `collate`."
            )
        return {
            key: collate_samples([sample[key] for sample in samples], f"{path}[{key!r}]")
            for key in first
        }
    if is_record(first):
        batch = copy.copy(first)
        for name in record_fields(first):
            column = [getattr(sample, name) for sample in samples]
            object.__setattr__(batch, name, collate_samples(column, f"{path}.{name}"))
        return batch
    if isinstance(first, list | tuple):
        return _collate_sequences(samples, path)
    return list(samples)


def _collate_sequences(samples: Sequence[Any], path: str) -> Any:
    """Collate samples, or fields of samples, that are lists or tuples.

    Lists of numbers become one tensor, and fields that list strings or dicts are left as they are.
    Anything else is collated position by position.
    """
    first = samples[0]
    leaf = next((sample for sample in samples if sample), None)
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    is_field = path != "sample"
    if is_field and isinstance(leaf, str | Mapping):
        return list(samples)
    if any(len(sample) != len(first) for sample in samples):
        raise shape_error(path)
    if isinstance(leaf, int | float) and all(isinstance(x, int | float | list) for x in first):
        try:
            return torch.tensor(samples, device="cpu")
        except ValueError:
            raise shape_error(path) from None
    columns = enumerate(zip(*samples, strict=True))
    fields = [collate_samples(column, f"{path}[{place}]") for place, column in columns]
    return type(first)(*fields) if hasattr(first, "_fields") else fields


def shape_error(path: str) -> UsageError:
    return UsageError(
        f"{path} differs in shape between the samples of a batch. Pass a `collate` that pads, "
        "such as ts.TokenCollator for lists of tokens."
    )
