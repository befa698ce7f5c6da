"""A model's outputs for a data set: once for each sample, in the data's order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.batches import is_record, map_tensors, record_fields
from truestep.data.build import StepLoader
from truestep.errors import UsageError
from truestep.evaluation.loop import on_host, run_over, undisturbed
from truestep.parallel.base import Engine

_RULE = (
    "predict needs a tensor, an array or a list with an entry for each sample, "
    "or a tuple, a dict or a dataclass of those"
)


def forward(model: Any, batch: Any) -> Any:
    """The default for `predict`: the model on a batch's inputs."""
    if isinstance(batch, Mapping):
        output = model(**{key: batch[key] for key in batch if key not in ("label", "labels")})
        return output["logits"] if isinstance(output, Mapping) and "logits" in output else output
    return model(batch[0] if isinstance(batch, tuple | list) else batch)


def predict_steps(
    engine: Engine, feed: StepLoader, function: Callable[[Any, Any], Any]
) -> Iterator[Any]:
    """Each step's outputs, on the host, on every rank."""
    steps = run_over(engine, feed, function)
    while True:
        # The caller's own code runs between steps, and must not find gradients turned off.
        with undisturbed(engine):
            results = next(steps, None)
        if results is None:
            return
        own = [(np.asarray(each.rows), map_tensors(on_host, output)) for each, output in results]
        rows, outputs = zip(
            *(x for theirs in engine.world.all_gather_object(own) for x in theirs), strict=True
        )
        yield join(outputs, [len(each) for each in rows], np.argsort(np.concatenate(rows)))


def join(parts: Any, sizes: list[int] | None = None, order: Any = None) -> Any:
    """Put outputs end to end. Tensors that differ in shape become a list, a sample each."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: join([part[key] for part in parts], sizes, order) for key in first}
    if is_record(first):
        return dataclasses.replace(first, **join(list(map(record_fields, parts)), sizes, order))
    if isinstance(first, tuple):
        joined = [join(each, sizes, order) for each in zip(*parts, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else tuple(joined)
    for part, size in zip(parts, sizes or (), strict=False):
        if not isinstance(part, Tensor | np.ndarray | list) or not getattr(part, "ndim", 1):
            raise UsageError(f"{_RULE}, but got one {type(part).__name__} for a whole batch.")
        if len(part) != size:
            raise UsageError(f"{_RULE}, but got {len(part)} entries for {size} samples.")
    if all(not isinstance(part, list) and part.shape[1:] == first.shape[1:] for part in parts):
        whole = torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
        return whole if order is None else whole[order]
    samples = [sample for part in parts for sample in part]
    return samples if order is None else [samples[index] for index in order]
