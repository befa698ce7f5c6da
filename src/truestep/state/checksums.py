"""Checksums of tensors, and the check that replicas of a weight have not drifted apart."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.errors import TrainingError
from truestep.metrics.sums import to_python

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(arrays: Iterable[Tensor | np.ndarray]) -> list[Any]:
    """For each tensor, the sum of its elements' bits, as a scalar on the tensor's own device."""
    sums: list[Any] = []
    for array in arrays:
        if isinstance(array, np.ndarray):
            sums.append(xxhash.xxh3_64_intdigest(array.tobytes()))
        elif array.layout == torch.strided and array.element_size() in _INTEGERS:
            integer = _INTEGERS[array.element_size()]
            sums.append(array.detach().view(integer).sum(dtype=integer))
        else:
            sums.append(0)
    return sums


def find_drift(weights: Mapping[str, Any], world: Group) -> tuple[str, int, int] | None:
    """The name of a weight whose replicas differ, and two ranks that disagree on it."""
    shards = {
        (name, offset): shard
        for name, value in weights.items()
        if isinstance(value, TensorOrShards)
        for offset, shard in LocalShards.of(value).shards
    }
    own = dict(zip(shards, to_python(checksums(shards.values())), strict=True))
    first_seen: dict[Any, tuple[int, int]] = {}
    for rank, theirs in enumerate(world.all_gather_object(own)):
        for key, checksum in theirs.items():
            first_rank, expected = first_seen.setdefault(key, (rank, checksum))
            if checksum != expected:
                return key[0], first_rank, rank
    return None


class DriftError(TrainingError):
    """Ranks that must hold the same weights do not."""


def check_replicas(weights: Mapping[str, Any], world: Group, step: int) -> None:
    if drift := find_drift(weights, world):
        name, one, other = drift
        raise DriftError(
            f"Ranks {one} and {other} hold different values of {name} at step {step}. "
            "Code that changes weights, gradients or the learning rate must do the same "
            "on every rank; otherwise suspect the hardware."
        )
