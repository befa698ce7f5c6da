"""A DataLoader taken apart into its data set and its settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from truestep.config import Config
from truestep.data.sampler import Drawn, Order
from truestep.errors import UsageError

Collate = Callable[[Any], Any]


@dataclass
class Source:
    """A data set, with whatever its DataLoader said about reading it."""

    data: Any
    collate: Collate | None = None
    order: Order | None = None
    """A sampler's order, where that is more than shuffling."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Values for the Config."""
    worker_options: dict[str, Any] = field(default_factory=dict)
    """Arguments for the DataLoader that runs the workers."""


def adopt_settings(data: Any, config: Config) -> Config:
    """The config with a training DataLoader's settings in it. A contradiction is refused."""
    settings = unwrap(data, None, config.seed, "train_data").settings
    both = {"batch_size", "micro_batch_size"} <= config.model_fields_set
    if settings and both and config.micro_batch_size == data.batch_sampler.batch_size:
        del settings["batch_size"]  # the loader of a script that accumulates
    for key, value in settings.items():
        if key in config.model_fields_set and getattr(config, key) != value:
            per_rank = key == "batch_size" and value != data.batch_sampler.batch_size
            note = " over the ranks of its DistributedSampler" if per_rank else ""
            raise UsageError(
                f"The config has {key}={getattr(config, key)}, but the DataLoader has "
                f"{key}={value}{note}. Set it in one place, or pass the loader's `.dataset`."
                + " To accumulate, set micro_batch_size to the loader's."
                * (key == "batch_size")
            )
    return config.model_copy(update=settings) if settings else config


def unwrap(data: Any, collate: Collate | None, seed: int, name: str) -> Source:
    """Take a DataLoader apart, refusing what cannot be honoured. Other data passes through."""
    if not isinstance(data, DataLoader):
        return Source(data, collate)
    if not _is_torchs(type(data).__iter__):
        raise UsageError(
            f"{name} is a {type(data).__name__} with an `__iter__` of its own, which would not "
            "run. Pass its `.dataset`, and do that work in `collate`."
        )
    batches: Any = data.batch_sampler
    if batches is None:
        raise UsageError(
            f"{name} is a DataLoader with batch_size=None, but truestep makes the batches. If each "
            "item is a batch, pass its `.dataset` with `collate=lambda items: items[0]`, and set "
            "micro_batch_size=1."
        )
    if _torch_name(batches) != "BatchSampler":
        raise UsageError(
            f"{name} has a batch_sampler ({type(batches).__name__}), whose batches could not be "
            "resumed or shared between ranks. Pass its `.dataset`; to batch by length, use "
            "ts.TokenCollator and batch_tokens."
        )
    if data.collate_fn is not default_collate:
        if collate is not None and collate != data.collate_fn:
            raise UsageError(f"{name} has a collate_fn, and `collate` is given too. Keep one.")
        collate = data.collate_fn
    source = Source(data.dataset, collate)
    source.settings = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    source.worker_options = {"worker_init_fn": data.worker_init_fn}
    if data.num_workers:
        source.settings["num_workers"] = data.num_workers
        for option in ("prefetch_factor", "multiprocessing_context", "timeout"):
            source.worker_options[option] = getattr(data, option)
    if not isinstance(data.dataset, IterableDataset):
        _adopt_sampler(source, batches.sampler, seed, name)
    return source


def _adopt_sampler(source: Source, sampler: Any, seed: int, name: str) -> None:
    kind = _torch_name(sampler)
    shuffle = True
    if kind == "SequentialSampler":
        shuffle = False
    elif kind == "RandomSampler":
        population = len(sampler.data_source)
        if sampler.replacement or sampler.num_samples != population:
            source.order = Drawn(sampler.num_samples, seed, population, sampler.replacement)
    elif kind == "WeightedRandomSampler":
        weights = sampler.weights.cpu().numpy()
        _check_weights(weights, sampler, len(source.data), name)
        source.order = Drawn(sampler.num_samples, seed, len(weights), sampler.replacement, weights)
    elif kind == "SubsetRandomSampler":
        source.data = Subset(source.data, sampler.indices)
    elif kind in ("DistributedSampler", "StatefulDistributedSampler"):
        # Its loader counts one rank's samples. Its padding with repeated samples is left out.
        shuffle = sampler.shuffle
        source.settings["batch_size"] *= sampler.num_replicas
    elif isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
        shuffle = False
        source.data = Subset(source.data, sampler)  # type: ignore[arg-type]
    else:
        raise UsageError(
            f"{name} has a sampler ({type(sampler).__name__}) whose order could not be resumed or "
            "shared between ranks. Pass its `.dataset`, or use a Subset, a WeightedRandomSampler, "
            "ts.Mixture, or a stream that yields the samples in that order."
        )
    source.settings["shuffle"] = shuffle


def _check_weights(weights: Any, sampler: Any, samples: int, name: str) -> None:
    needed = 1 if sampler.replacement else sampler.num_samples
    if len(weights) != samples:
        fault = f"has {len(weights)} weights for {samples} samples. Give one for each sample"
    elif not np.isfinite(weights).all() or (weights < 0).any():
        fault = "has a weight that is negative or not finite"
    elif np.count_nonzero(weights) < needed:
        fault = f"has {np.count_nonzero(weights)} weights above zero, and needs {needed}"
    else:
        return
    raise UsageError(f"The WeightedRandomSampler of {name} {fault}.")


def _is_torchs(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] in ("torch", "torchdata")


def _torch_name(sampler: Any) -> str | None:
    """The name of the torch class whose iteration this sampler uses, if it uses one."""
    owner = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), None)
    return owner.__name__ if owner is not None and _is_torchs(owner) else None
