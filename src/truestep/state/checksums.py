"""Checksums of tensors, and the check that replicas of a weight have not drifted apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from truestep.checkpoint.staging import device_checksum
from truestep.checkpoint.tensor_file import as_bytes
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.errors import TrainingError
from truestep.metrics.sums import to_python


def checksum(array: Tensor | np.ndarray) -> Any:
    """A hash of the elements. For a GPU tensor it stays on the GPU, to avoid a host sync."""
    if isinstance(array, np.ndarray):
        return xxhash.xxh3_64_intdigest(array.tobytes())
    if array.layout != torch.strided or array.is_meta or not array.numel():
        return 0
    if array.is_cpu:
        # Use DLPack, since `.numpy()` makes the storage non-resizable and FSDP must resize it.
        return xxhash.xxh3_64_intdigest(np.from_dlpack(as_bytes(array.detach())).data)
    return device_checksum(array.detach()).sum()


def find_drift(weights: Mapping[str, Any], world: Group) -> tuple[str, int, int] | None:
    """The name of a weight whose replicas differ, and two ranks that disagree on it."""
    shards = {
        (name, offset): shard
        for name, value in weights.items()
        if isinstance(value, TensorOrShards)
        for offset, shard in LocalShards.of(value).shards
    }
    own = dict(zip(shards, to_python([checksum(x) for x in shards.values()]), strict=True))
    first_seen: dict[Any, tuple[int, int]] = {}
    for rank, theirs in enumerate(world.all_gather_object(own)):
        for key, found in theirs.items():
            first_rank, expected = first_seen.setdefault(key, (rank, found))
            if found != expected:
                return key[0], first_rank, rank
    return None


class DriftError(TrainingError):
    """Replicas of a weight differ between ranks."""


def check_replicas(weights: Mapping[str, Any], world: Group, step: int) -> None:
    if drift := find_drift(weights, world):
        name, one, other = drift
        raise DriftError(
            f"Ranks {one} and {other} hold different values of {name} at step {step}. "
            "Code that changes weights, gradients or the learning rate must do the same "
            "on every rank; otherwise suspect the hardware."
        )
