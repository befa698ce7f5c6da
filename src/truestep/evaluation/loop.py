"""A pass over a data set without learning, in which every sample counts once, on any layout."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.batches import MicroBatch, Position, map_tensors
from truestep.data.build import StepLoader
from truestep.data.seeding import fork_rng, seed_generators
from truestep.errors import UsageError
from truestep.losses.contract import Loss, LossFunction, as_loss
from truestep.metrics import sums as metric_sums
from truestep.parallel.base import Engine
from truestep.utils.modules import eval_mode
from truestep.utils.onednn import onednn_matmul

_EVALUATION_KEY = 2**31  # keeps these draws apart from a training step's
_MOST_UNREAD = 256


def run_over(
    engine: Engine, feed: StepLoader, function: Callable[[Any, Any], Any]
) -> Iterator[list[tuple[MicroBatch, Any]]]:
    """For each step of the feed, what `function` gave on this rank's real micro-batches."""
    for index, data in enumerate(feed.steps(Position(), 0)):
        seed_generators(engine.device, engine.config.seed, index, engine.seed_rank, _EVALUATION_KEY)
        results = [(each, engine.apply(function, each)) for each in data.micro_batches]
        yield [(each, result) for each, result in results if engine.reports and not each.is_padding]


@contextmanager
def undisturbed(engine: Engine) -> Iterator[None]:
    """Evaluation mode, after which training finds its modes and its generators as they were."""
    try:
        with (
            fork_rng(engine.device),
            eval_mode(engine.model),
            onednn_matmul(engine.model, engine.device),
        ):
            yield
    finally:
        engine.rest()


def evaluate(
    engine: Engine,
    feed: StepLoader,
    loss: LossFunction,
    *,
    metrics: Mapping[str, Any] | None = None,
    max_batches: int | None = None,
    between_steps: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """The mean loss and the metrics, the same on every rank."""
    sums: metric_sums.Sums = {}
    unread: list[Loss] = []
    scorers = _Scorers(metrics, engine) if metrics else None
    with undisturbed(engine):
        for results in itertools.islice(run_over(engine, feed, loss), max_batches):
            losses = [as_loss(result, micro_batch.size) for micro_batch, result in results]
            if scorers:
                scorers.update(losses)
            unread += map(Loss.detached, losses)
            del results, losses  # the outputs may be large
            if len(unread) >= _MOST_UNREAD:
                metric_sums.add(sums, *metric_sums.read_sums([unread]))
                unread = []
            between_steps()
    metric_sums.add(sums, *metric_sums.read_sums([unread]))
    everyone: metric_sums.Sums = {}
    for theirs in engine.world.all_gather_object(sums):
        metric_sums.add(everyone, theirs)
    means = {"loss": math.nan} | metric_sums.means(everyone)
    if getattr(loss, "perplexity", False):
        means.setdefault("perplexity", math.exp(min(means["loss"], 700)))
    return means | (scorers.compute() if scorers else {})


class _Scorers:
    """Metrics that are not sums, such as AUROC. Rank 0 sees all outputs, so any metric is exact."""

    def __init__(self, metrics: Mapping[str, Any], engine: Engine) -> None:
        self._world, self._device = engine.world, engine.device
        self._metrics = {name: copy.deepcopy(metric) for name, metric in metrics.items()}
        for metric in self._metrics.values():
            metric.reset()
            for part in metric.to(self._device).modules() if isinstance(metric, nn.Module) else ():
                part.distributed_available_fn = lambda: False  # type: ignore[assignment]

    def update(self, losses: list[Loss]) -> None:
        outputs = [loss.outputs for loss in losses]
        if None in outputs:
            raise UsageError(
                f"The metrics {list(self._metrics)} need the loss function to return "
                "ts.Loss(total, count, outputs=(predictions, targets))."
            )
        if self._world.size > 1:
            ranks = self._world.all_gather_object(map_tensors(on_host, outputs))
            outputs = list(itertools.chain(*ranks)) if self._world.rank == 0 else []
        for arguments in map_tensors(self._for_scoring, outputs):
            for metric in self._metrics.values():
                metric.update(*arguments)

    def compute(self) -> dict[str, float]:
        return self._world.run_on_rank0(
            lambda: dict(_numbers("", {name: m.compute() for name, m in self._metrics.items()}))
        )

    def _for_scoring(self, tensor: Tensor) -> Tensor:
        half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(self._device, torch.float32 if half else None)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)  # a view would take its whole storage along


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A metric may give a dict, or a number for each class."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.squeeze().tolist()
    if not isinstance(value, Mapping | list | tuple):
        yield name, float(value)
        return
    for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _numbers(f"{name}_{key}" if name else str(key), each)
