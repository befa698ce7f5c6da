"""Runs the model over a data set without training it. Every sample counts once, on any layout."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from truestep.config import Config
from truestep.data.batches import Batch, MicroBatch, Position
from truestep.data.loader import StepLoader
from truestep.data.seeding import fork_rng, seed_generators
from truestep.diagnostics.split_check import SplitCheck
from truestep.distributed.heartbeat import heartbeat
from truestep.evaluation.prediction import default_predict, gather_outputs
from truestep.evaluation.stateful_metrics import StatefulMetrics
from truestep.evaluation.validation import Validation, named_sets
from truestep.losses.contract import Loss, LossFunction, as_loss
from truestep.metrics.sums import Sums, add, means, read_sums
from truestep.parallel.engine import Engine
from truestep.parallel.loaders import LoaderFactory
from truestep.utils.modules import eval_mode
from truestep.utils.onednn import onednn_matmul

Predictor = Callable[[Any, Any], Any]

# An extra seed component, so that evaluation draws different random numbers from training.
_EVALUATION_SEED = 2**31
_MAX_UNREAD_LOSSES = 256


@dataclass(eq=False)
class EvalLoop:
    engine: Engine
    config: Config
    loss: LossFunction
    """The training loss, which is used for a set that has none of its own."""
    loaders: LoaderFactory
    split_check: SplitCheck

    def check(self, validation: Validation, loader: StepLoader) -> None:
        """Raise if this set's score would depend on how its batches are split."""
        self.loaders.limit_micro_batches(loader)
        self.split_check.check_evaluation(validation.loss, loader)

    def evaluate(
        self, validation: Validation, loader: StepLoader, after_batch: Callable[[], None]
    ) -> dict[str, float]:
        """The mean loss and the metrics, the same on every rank."""
        loss_fn, dims = validation.loss or self.loss, self.engine.dims
        stateful = None
        if validation.metrics:
            stateful = StatefulMetrics(validation.metrics, dims.world, dims.device)
        self.check(validation, loader)

        sums: Sums = {}
        unread: list[Loss] = []
        with self._eval_mode():
            batches = itertools.islice(loader.steps(Position(), 0), validation.max_batches)
            for index, batch in enumerate(batches):
                results = self._forward(loss_fn, batch, self.config.seed, index)
                losses = [as_loss(result, micro.size) for micro, result in results]
                if stateful:
                    stateful.update(losses)
                unread += map(Loss.detached, losses)
                del results, losses  # the outputs may be large
                if len(unread) >= _MAX_UNREAD_LOSSES:
                    add(sums, *read_sums([unread]))
                    unread = []
                after_batch()
        add(sums, *read_sums([unread]))

        totals: Sums = {}
        for theirs in dims.world.all_gather_object(sums):
            add(totals, theirs)
        metrics = {"loss": math.nan} | means(totals)
        if getattr(loss_fn, "perplexity", False):
            metrics.setdefault("perplexity", math.exp(min(metrics["loss"], 700)))
        return metrics | (stateful.compute() if stateful else {})

    def draw_seed(self) -> int:
        """Draw a seed from rank 0's global RNG, so that each `predict` call samples differently."""
        own = int(torch.randint(2**62, (), device="cpu"))
        return self.engine.dims.world.broadcast(own)

    def predict(
        self, data: Any, fn: Predictor | None, collate: Any, seed: int
    ) -> Generator[Any, None, None]:
        """Each batch's outputs, on the CPU, on every rank."""
        with closing(self.loaders.for_prediction(data, collate, seed)) as loader:
            batches = loader.steps(Position(), 0)
            for index in itertools.count():
                # Enter eval mode for each batch, since the caller's code runs between batches.
                with self._eval_mode():
                    if (batch := next(batches, None)) is None:
                        return
                    results = self._forward(fn or default_predict, batch, seed, index)
                yield gather_outputs(results, self.engine.dims.world)

    def _forward(
        self, fn: Predictor, batch: Batch, seed: int, index: int
    ) -> list[tuple[MicroBatch, Any]]:
        """Run `fn` on this rank's micro-batches, and return (micro-batch, output) pairs.

        Padding is dropped. A rank that does not contribute to the loss returns no pairs.
        """
        dims = self.engine.dims
        seed_generators(dims.device, seed, index, dims.batch.rank, _EVALUATION_SEED)
        results = self.engine.forward(fn, batch.micro_batches)
        heartbeat()
        pairs = zip(batch.micro_batches, results, strict=True)
        return [pair for pair in pairs if dims.contributes_loss and not pair[0].is_padding]

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        model, device = self.engine.model, self.engine.dims.device
        with fork_rng(device), eval_mode(model), onednn_matmul(model, device):
            yield


class EvalSets:
    """Named data sets, each with a loader whose workers persist between evaluations."""

    def __init__(self, sets: Mapping[str, Validation], loop: EvalLoop) -> None:
        self.sets, self._loop = dict(sets), loop
        self.loaders = {
            name: loop.loaders.for_evaluation(each, f"The {name} set")
            for name, each in sets.items()
        }

    def check(self) -> None:
        for name, validation in self.sets.items():
            self._loop.check(validation, self.loaders[name])

    def evaluate(
        self, names: list[str] | None = None, after_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """The metrics of the named sets, or of all, as `set/metric`."""
        metrics: dict[str, float] = {}
        for name in self.sets if names is None else names:
            own = self._loop.evaluate(self.sets[name], self.loaders[name], after_batch)
            metrics |= {f"{name}/{metric}": value for metric, value in own.items()}
        return metrics

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()


def evaluate_once(data: Any, loop: EvalLoop) -> dict[str, float]:
    """Evaluate a data set, a `Validation`, or a dict of them. A dict gives `set/metric` keys."""
    with closing(EvalSets(named_sets(data, "evaluated"), loop)) as sets:
        metrics = sets.evaluate()
    if isinstance(data, dict):
        return metrics
    return {name.removeprefix("evaluated/"): value for name, value in metrics.items()}
