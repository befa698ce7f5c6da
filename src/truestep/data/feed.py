"""Opening the right feed for whatever the user gave as data."""

from typing import Any

import torch

from truestep.cluster.ranks import Ranks
from truestep.config import Config
from truestep.data.assembly import length_function
from truestep.data.base import Feed
from truestep.data.indexed import IndexedFeed
from truestep.data.loaders import Collate, Source, unwrap
from truestep.errors import UsageError

__all__ = ["Feed", "open_feed"]


def open_feed(
    data: Any,
    collate: Collate | None,
    config: Config,
    ranks: Ranks,
    device: torch.device,
    *,
    training: bool,
    name: str,
    min_micro_batches: int = 1,
) -> Feed:
    """The feed of `data` over the data-parallel ranks. Collective; bad data is refused here."""
    source = unwrap(data, collate, config.seed, name)
    if not training:
        config = _for_evaluation(config, source, data, ranks)
    if len(source.data) == 0:
        raise UsageError(f"{name} is empty.")
    return IndexedFeed(source, config, ranks, device, training, name, min_micro_batches)


def _for_evaluation(config: Config, source: Source, data: Any, ranks: Ranks) -> Config:
    changes: dict[str, Any] = {"shuffle": False, "drop_last": False}
    if source.settings:
        size = data.batch_sampler.batch_size
        changes |= {"micro_batch_size": size, "batch_size": size * ranks.size, "batch_tokens": None}
        changes["num_workers"] = source.settings.get("num_workers", config.num_workers)
    if length_function(source.collate) is None:
        changes["batch_tokens"] = None
    return config.model_copy(update=changes)
