"""From a step's samples to this rank's micro-batches, in the training process or in a worker."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from truestep.data.batches import MicroBatch, map_tensors
from truestep.data.collating import collate_samples
from truestep.data.from_dataloader import Collate
from truestep.data.sampler import Indices
from truestep.data.seeding import BATCH, CPU, seed_generators
from truestep.data.splitting import Split, split_by_length, split_evenly
from truestep.data.transfer import pin

# What one more forward and backward pass costs, in tokens. A CPU pays for another sweep over the
# weights and their gradients; a GPU sits idle while the host launches the kernels.
_CPU_PASS_COST = 64
_GPU_PASS_COST = 8192


@dataclass(slots=True)
class Share:
    """This rank's micro-batches on the host, before filler is added up to `passes`."""

    micro_batches: list[MicroBatch]
    passes: int

    def pin_memory(self) -> "Share":
        """Called by the DataLoader's pinning thread."""
        for micro in self.micro_batches:
            micro.batch = map_tensors(pin, micro.batch)
        return self


class Assembler:
    """Splits steps and collates their pieces."""

    def __init__(
        self,
        collate: Collate | None,
        seed: int,
        rank: int,
        ranks: int,
        min_passes: int,
        device: torch.device,
    ) -> None:
        self.collate = collate
        self.length: Callable[[Any], int] | None = length_function(collate)
        self.seed = seed
        self.rank = rank
        self.ranks = ranks
        self.min_passes = min_passes
        self._device = device
        self._pass_cost: float | None = None
        if not getattr(collate, "pack", False):
            self._pass_cost = getattr(collate, "pass_cost", None)
            if self._pass_cost is None:
                self._pass_cost = _CPU_PASS_COST if device.type == "cpu" else _GPU_PASS_COST

    @property
    def device(self) -> torch.device:
        """The device whose generator the user's data code may draw from."""
        return self._device if get_worker_info() is None else CPU

    def measure(self, samples: Sequence[Any]) -> Indices | None:
        if self.length is None:
            return None
        return np.array([self.length(sample) for sample in samples], dtype=np.int64)

    def split(self, samples: int, lengths: Indices | None, limit: int, own: bool = False) -> Split:
        """This rank's pieces of a step, or with `own` of samples that are all this rank's."""
        rank, ranks = (0, 1) if own else (self.rank, self.ranks)
        if lengths is None:
            return split_evenly(samples, rank, ranks, limit, self.min_passes)
        cost = self._pass_cost
        if own and self.ranks > 1 and cost is not None:
            cost = math.inf  # A further pass on this rank would be filler on the others.
        return split_by_length(lengths, rank, ranks, limit, self.min_passes, cost)

    def seed_batches(self, step: int) -> None:
        seed_generators(self.device, BATCH, self.seed, step, self.rank)

    def assemble(self, split: Split, groups: Sequence[Any], step: int) -> Share:
        """Collate the samples of each piece."""
        if self.collate is not None:
            self.seed_batches(step)
        return share_of(split, [self.collate_group(group) for group in groups])

    def collate_group(self, samples: Any) -> Any:
        if self.collate is not None:
            return self.collate(samples)
        # `__getitems__` may hand back a finished batch.
        return collate_samples(samples) if isinstance(samples, list) else samples


def share_of(split: Split, batches: list[Any]) -> Share:
    is_padding = split.real == 0
    pairs = zip(batches, split.pieces, strict=True)
    return Share(
        [MicroBatch(batch, len(rows), is_padding, rows) for batch, rows in pairs], split.passes
    )


def length_function(collate: Collate | None) -> Callable[[Any], int] | None:
    """A collate's `length` method, by which it asks for steps to be split by length."""
    length = getattr(collate, "length", None)
    return length if callable(length) else None
