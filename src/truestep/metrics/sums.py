"""Sums and counts of metrics. Values stay on the device and are copied to the CPU in batches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

Sums = dict[str, list[float]]
"""Maps a metric's name to `[sum, count]`."""


def to_python(numbers: list[Any]) -> list[Any]:
    """Convert the scalar tensors in a list to Python numbers, with one device sync per dtype."""
    numbers = list(numbers)
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor):
            if number.is_cpu:
                numbers[place] = number.item()
            else:
                places[number.dtype].append(place)
    for same_dtype in places.values():
        values = torch.stack([numbers[place] for place in same_dtype]).tolist()
        for place, value in zip(same_dtype, values, strict=True):
            numbers[place] = value
    return numbers


def read_sums(groups: list[list[Any]]) -> list[Sums]:
    """The sums of the loss and the metrics, for each group of `Loss` objects."""
    sums: list[Sums] = [{} for _ in groups]
    places: list[list[float]] = []
    numbers: list[Any] = []
    for each, losses in zip(sums, groups, strict=True):
        for name, total, count in _terms(losses):
            places.append(each.setdefault(name, [0.0, 0.0]))
            numbers += (total, count)
    values = iter(to_python(numbers))
    for place in places:
        place[0] += next(values)
        place[1] += next(values)
    return sums


def add(sums: Sums, more: Sums) -> None:
    for name, (total, count) in more.items():
        pair = sums.setdefault(name, [0.0, 0.0])
        pair[0] += total
        pair[1] += count


def means(sums: Sums) -> dict[str, float]:
    """Divide each sum by its count. Leave out a metric whose sum and count are both zero.

    A loss that is defined as a plain sum has a count of zero, and is reported as that sum.
    """
    return {name: total / (count or 1) for name, (total, count) in sums.items() if count or total}


def _terms(losses: Iterable[Any]) -> Iterator[tuple[str, Any, Any]]:
    for loss in losses:
        yield "loss", loss.total, loss.count
        if loss.metrics:
            for name, value in loss.metrics.items():
                yield (name, *value) if isinstance(value, tuple) else (name, value, loss.count)
