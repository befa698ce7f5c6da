"""Splits a step's samples into this rank's micro-batches, and collates them."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from truestep.data.collate import Collate, collate_samples
from truestep.data.sampler import Indices
from truestep.data.seeding import BATCH, CPU, seed_generators
from truestep.data.splitting import Split, split_by_length, split_evenly
from truestep.data.tokens import TokenCollator
from truestep.distributed.group import Group

# The overhead of one extra micro-batch, measured in tokens. The overhead comes from rereading all
# weights and gradients on a CPU, and from waiting for kernel launches on a GPU.
_CPU_PASS_COST = 64
_GPU_PASS_COST = 8192


class MicroBatcher:
    """Splits and collates steps for one rank. The training process and each worker have a copy."""

    def __init__(
        self,
        collate: Collate | None,
        seed: int,
        ranks: Group,
        device: torch.device,
        min_micro_batches: int,
    ) -> None:
        self.collate_fn = collate
        self.length = length_function(collate)
        self.seed = seed
        self.rank = ranks.rank
        self.num_ranks = ranks.size
        self.min_micro_batches = min_micro_batches
        self._device = device
        self._training_pid = os.getpid()
        self._pass_cost: float | None = getattr(collate, "pass_cost", None)
        if getattr(collate, "pack", False):
            self._pass_cost = None
        elif self._pass_cost is None:
            self._pass_cost = _CPU_PASS_COST if device.type == "cpu" else _GPU_PASS_COST

    @property
    def device(self) -> torch.device:
        """The device whose RNG to seed: always the CPU in a worker, which never uses the GPU."""
        return self._device if os.getpid() == self._training_pid else CPU

    def keep_whole(self) -> None:
        """Stop packing, and stop adding micro-batches to save padding."""
        self._pass_cost = math.inf
        if isinstance(self.collate_fn, TokenCollator) and self.collate_fn.pack:
            self.collate_fn = self.collate_fn.unpacked()

    def lengths_of(self, samples: Sequence[Any]) -> Indices | None:
        if self.length is None:
            return None
        return np.array([self.length(sample) for sample in samples], dtype=np.int64)

    def split(self, size: int, lengths: Indices | None, limit: int, sharded: bool = False) -> Split:
        """Split `size` samples, and return this rank's micro-batches of at most `limit` samples.

        With `sharded`, all the samples belong to this rank.
        """
        rank, ranks = (0, 1) if sharded else (self.rank, self.num_ranks)
        if lengths is None:
            return split_evenly(size, rank, ranks, limit, self.min_micro_batches)
        cost = self._pass_cost
        if sharded and cost is not None:
            # Add no micro-batches to save padding, since every other rank would then have to run a
            # dummy micro-batch.
            cost = math.inf
        return split_by_length(lengths, rank, ranks, limit, self.min_micro_batches, cost)

    def seed_step(self, step: int) -> None:
        """Seed the generators for code that handles a whole micro-batch, such as a collate."""
        seed_generators(self.device, BATCH, self.seed, step, self.rank)

    def collate(self, samples: Any) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        # `__getitems__` may return a batch that is already collated.
        return collate_samples(samples) if isinstance(samples, list) else samples


def length_function(collate: Collate | None) -> Callable[[Any], int] | None:
    """The collate's `length(sample)` method. If it has one, steps are split by length."""
    length = getattr(collate, "length", None)
    return length if callable(length) else None
