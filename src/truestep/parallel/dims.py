"""How the ranks are arranged, and what this rank's place among them means."""

from dataclasses import dataclass

import torch

from truestep.distributed.group import Group


@dataclass(frozen=True)
class ParallelDims:
    world: Group
    device: torch.device
    batch: Group
    """The data-parallel ranks, between which a step's samples are divided."""
    contributes_loss: bool
    """Whether this rank's losses count. Of ranks that see the same samples, only one's do."""
    seed_rank: int
    """Ranks that must draw the same dropout masks in training share this number."""
    min_micro_batches: int
    """A pipeline needs a micro-batch for each stage."""
    shards_model: bool
    """Whether ranks communicate inside the model's forward and backward passes.

    If they do, no rank can abandon a micro-batch without leaving the others waiting.
    """
    description: str
    """The layout in a few words, for the summary at the start of a run."""
