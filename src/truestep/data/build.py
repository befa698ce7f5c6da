"""Opening the right feed for whatever the user gave as data."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from truestep.config import Config
from truestep.data.assembly import length_function
from truestep.data.cursor import IndexedStream
from truestep.data.from_dataloader import Collate, Source, unwrap
from truestep.data.iterable import IterableLoader, Sharded
from truestep.data.loader import StepLoader
from truestep.data.map_style import MapStyleLoader
from truestep.data.mixture import Chained, MixedOrder, MixedStream, Mixture
from truestep.data.sampler import Order, Shuffled
from truestep.data.seeding import derive
from truestep.data.tokens import TokenCollator
from truestep.distributed.group import Group
from truestep.errors import UsageError

__all__ = ["StepLoader", "build_loader"]


def build_loader(
    data: Any,
    collate: Collate | None,
    config: Config,
    ranks: Group,
    device: torch.device,
    *,
    training: bool,
    name: str,
    min_micro_batches: int = 1,
    may_pack: bool = True,
) -> StepLoader:
    """The feed of `data` over the data-parallel ranks. Collective; bad data is refused here."""
    source = unwrap(data, collate, config.seed, name)
    if not may_pack and isinstance(source.collate, TokenCollator):
        source.collate = source.collate.unpacked()
    if not training:
        config = _for_evaluation(config, source, data, ranks)
    arguments = (config, ranks, device, training, name, min_micro_batches)
    sharded = isinstance(source.data, Sharded)
    if sharded:
        source.data = source.data.stream
    data = source.data
    ranks.run_on_all(lambda: _check(data, name, may_be_empty=sharded))
    mixture = data if isinstance(data, Mixture) else None
    if not sharded and all(map(_is_indexed, mixture.parts if mixture else [data])):
        if mixture:
            source.data = ConcatDataset(mixture.parts)
            source.order = MixedOrder(mixture, config.seed, config.shuffle) if training else None
        return MapStyleLoader(source, *arguments)
    shard = ranks.rank if sharded else 0
    if mixture is None:
        source.data = _as_stream(data, config, shard)
    else:
        if training and mixture.size is None and config.max_epochs and not config.max_steps:
            raise UsageError(
                f"{name} mixes streams, so its epoch has no end and max_epochs is never reached. "
                "Give the Mixture a size, or set max_steps."
            )
        streams = [_as_stream(part, config, shard, n) for n, part in enumerate(mixture.parts)]
        mixed = MixedStream(mixture, streams, name, config.seed, shard)
        source.data = mixed if training else Chained(streams)
    return IterableLoader(
        source, sharded, mixture.describe() if mixture else "one stream", *arguments
    )


def _is_indexed(data: Any) -> bool:
    sized = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return sized and not isinstance(data, IterableDataset)


def _as_stream(data: Any, config: Config, *keys: int) -> Any:
    if not _is_indexed(data):
        return data
    order = (Shuffled if config.shuffle else Order)(len(data), derive(config.seed, *keys))
    return IndexedStream(data, order)


def _check(data: Any, name: str, may_be_empty: bool = False) -> None:
    """Refuse what is often passed by mistake, and would fail later in some obscure way."""
    kind = type(data).__name__
    if isinstance(data, Mixture):
        for number, part in enumerate(data.parts):
            if isinstance(part, Mixture | Sharded | DataLoader):
                raise UsageError(
                    f"Part {number} of {name} is a {type(part).__name__}. Mix plain data sets or "
                    "streams; ts.Sharded goes around the whole Mixture."
                )
            _check(part, f"Part {number} of {name}")
    elif isinstance(data, str | bytes | os.PathLike):
        raise UsageError(f"{name} should be a data set, not the path or text {data!r:.60}.")
    elif isinstance(data, Mapping) and data and 0 not in data:
        raise UsageError(
            f"{name} is a {kind} with the keys {list(data)[:5]}. Pass one data set of samples: "
            "one split, or torch's StackDataset(**columns)."
        )
    elif hasattr(data, "iloc"):
        raise UsageError(f"{name} is a {kind}. Convert it: datasets.Dataset.from_pandas({name}).")
    elif isinstance(data, tuple) and _are_columns(data):
        raise UsageError(
            f"{name} is a tuple of {len(data)} tensors, which would be {len(data)} samples. If "
            "they are inputs and targets, write TensorDataset(inputs, targets); if not, a list."
        )
    elif _is_indexed(data):
        if len(data) == 0 and not may_be_empty:
            raise UsageError(f"{name} is empty.")
    elif not isinstance(data, Iterable):
        raise UsageError(
            f"{name} is a {kind}. A data set has `__len__` and `__getitem__`; a stream has "
            "`__iter__`."
        )


def _are_columns(items: tuple[Any, ...]) -> bool:
    tensors = all(isinstance(item, torch.Tensor) and item.ndim > 0 for item in items)
    return len(items) in (2, 3) and tensors and len({len(item) for item in items}) == 1


def _for_evaluation(config: Config, source: Source, data: Any, ranks: Group) -> Config:
    changes: dict[str, Any] = {"shuffle": False, "drop_last": False}
    if source.settings:
        size = data.batch_sampler.batch_size
        changes |= {"micro_batch_size": size, "batch_size": size * ranks.size, "batch_tokens": None}
        changes["num_workers"] = source.settings.get("num_workers", config.num_workers)
    if length_function(source.collate) is None:
        changes["batch_tokens"] = None
    return config.model_copy(update=changes)
