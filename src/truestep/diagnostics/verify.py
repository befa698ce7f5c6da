"""Checks, on the user's own model and data, that the split does not change the gradient."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.batches import MicroBatch, Position
from truestep.data.build import build_loader
from truestep.data.from_dataloader import Collate
from truestep.data.seeding import seed_generators
from truestep.data.tokens import TokenCollator
from truestep.distributed.group import Group
from truestep.evaluation.loop import undisturbed
from truestep.metrics import sums as metric_sums
from truestep.parallel.base import Engine

_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2}


@dataclass(frozen=True)
class Verdict:
    """How far the split's gradient is from the whole batch's, relative to the latter's size."""

    ok: bool
    error: float
    cause: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"The split gives the whole batch's gradient, to {self.error:.1e}."
        return f"The split's gradient is {self.error:.1%} off the whole batch's. {self.cause}"


@dataclass
class _Trial:
    gradients: list[Tensor]
    count: float


def verify(engine: Engine, data: Any, collate: Collate | None, may_pack: bool) -> Verdict:
    """Run the first step's passes as configured, and in one padded piece, with dropout off."""
    config, tolerance = engine.config, _TOLERANCE[engine.config.precision]
    padding = collate.unpacked() if isinstance(collate, TokenCollator) else collate
    collate = collate if may_pack else padding
    split = _first_step(engine, data, collate, engine.data, config.micro_batch_size)
    if engine.data.size == 1 and len(split) == 1:  # nothing is split, so try what others would
        split = _first_step(engine, data, collate, engine.data, math.ceil(split[0].size / 2))
    (whole,) = _first_step(engine, data, padding, Group(), None, whole=True)
    is_padding = dataclasses.replace(whole, is_padding=True)
    alone = [is_padding if engine.data.rank else whole]
    alone += [dataclasses.replace(is_padding) for _ in range(engine.min_micro_batches - 1)]

    reference, parts = _trial(engine, alone), _trial(engine, split)
    error = _distance(engine, parts, reference)
    if error <= tolerance:
        return Verdict(True, error)
    if math.isnan(error):
        cause = "A gradient is not finite: a mean over a micro-batch with no targets is NaN."
    elif not math.isclose(parts.count, reference.count, rel_tol=tolerance):
        cause = (
            f"The micro-batches' counts add up to {parts.count:g}, but the whole batch counts "
            f"{reference.count:g}. Count the targets themselves, without padding."
        )
    elif _distance(engine, _trial(engine, alone, seed=1), reference) > tolerance:
        cause = "The model or the loss draws random numbers, and each micro-batch draws its own."
    elif (
        _distance(engine, *(_trial(engine, x, batch_norm=False) for x in (split, alone)))
        <= tolerance
    ):
        cause = (
            "BatchNorm takes its statistics from each micro-batch. Set parallel.sync_batch_norm "
            "and leave micro_batch_size unset, or use GroupNorm or LayerNorm."
        )
    elif getattr(collate, "pack", False):
        cause = (
            "Packed samples may see each other. The model must keep them apart where position_ids "
            "restart. If it cannot, use pack=False."
        )
    else:
        cause = (
            "The loss is not a sum over samples. If it is a mean over tokens or weights, return "
            "ts.Loss(total, count) with the sum. If it compares samples, use ts.all_gather and "
            "leave micro_batch_size unset. Otherwise look for a penalty that each micro-batch adds "
            "again, padding that reaches the loss, or randomness in collate."
        )
    return Verdict(False, error, cause)


def _first_step(
    engine: Engine, data: Any, collate: Any, ranks: Group, size: Any, whole: bool = False
) -> list[MicroBatch]:
    config = engine.config.model_copy(update={"micro_batch_size": size, "num_workers": 0})
    feed = build_loader(
        data,
        _Unsplit(collate) if whole and hasattr(collate, "length") else collate,
        config,
        ranks,
        engine.device,
        training=True,
        name="train_data",
        min_micro_batches=1 if whole else engine.min_micro_batches,
    )
    with closing(feed):
        return next(feed.steps(Position(), 0)).micro_batches


class _Unsplit:
    """A collate that knows lengths, for which no further pass is ever worth its cost."""

    pass_cost = math.inf

    def __init__(self, collate: Any) -> None:
        self._collate, self.length = collate, collate.length

    def __call__(self, samples: Any) -> Any:
        return self._collate(samples)


def _trial(
    engine: Engine, micro_batches: list[MicroBatch], seed: int = 0, batch_norm: bool = True
) -> _Trial:
    engine.buffers.remember()
    try:
        with _without_dropout(engine, batch_norm):
            seed_generators(engine.device, seed, engine.seed_rank)
            (sums,) = metric_sums.read_sums([engine.backward(micro_batches, 1.0)])
        totals = torch.tensor(sums.get("loss", [0.0, 0.0]), device=engine.device)
        count = float((engine.synchronise(totals) if engine.world.size > 1 else totals)[1])
        return _Trial([each / (count or 1) for each in engine.dense_gradients()], count)
    finally:
        engine.discard()
        engine.buffers.revert()


@contextmanager
def _without_dropout(engine: Engine, batch_norm: bool) -> Iterator[None]:
    modules = list(engine.model.modules())
    # cuDNN differentiates a recurrent layer only in training mode.
    recurrent = {module: module.dropout for module in modules if isinstance(module, nn.RNNBase)}
    norms = [m for m in modules if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
    with undisturbed(engine), torch.enable_grad():
        for module in [*recurrent, *(norms if batch_norm else ())]:
            module.training = True
        try:
            for module in recurrent:
                module.dropout = 0.0
            yield
        finally:
            for module, dropout in recurrent.items():
                module.dropout = dropout


def _distance(engine: Engine, trial: _Trial, reference: _Trial) -> float:
    pairs = list(zip(trial.gradients, reference.gradients, strict=True))
    apart = sum(float((ours - theirs).double().square().sum()) for ours, theirs in pairs)
    size = sum(float(theirs.double().square().sum()) for _, theirs in pairs)
    apart, size = map(sum, zip(*engine.world.all_gather_object((apart, size)), strict=True))
    return math.sqrt(apart / (size or 1))
