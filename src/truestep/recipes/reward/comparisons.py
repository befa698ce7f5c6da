"""Reads pairwise preferences, and computes the loss and accuracy of a model's scores on them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import truestep as ts
from truestep.recipes.files import Table, read_table
from truestep.recipes.images import pictures_in
from truestep.recipes.reward.settings import DataSettings

_ROUNDING = 1e-5
"""Scores this close count as equal, since rounding depends on an answer's row in the batch."""


class Comparison(NamedTuple):
    prompt: str
    chosen: Any
    rejected: Any
    tie: bool = False
    weight: float = 1.0


def read_comparisons(files: list[str], data: DataSettings, *, images: bool) -> list[Comparison]:
    tie, weight = data.tie or "tie", data.weight or "weight"
    table = read_table(files, [data.prompt, data.chosen, data.rejected], [tie, weight])
    for column in filter(None, (data.tie, data.weight)):
        if column not in table and files == data.train:
            raise ts.UsageError(f"data.train has no values in the column {column!r}.")
    weights = table.numbers(weight, default=1.0)
    for row, value in enumerate(weights):
        if value < 0:
            hint = "To reverse a preference, swap the answers."
            raise table.fault(row, f"{weight} is negative. {hint}")
    if weight in table and (missing := table[weight].count(None)):
        first = table.place(table[weight].index(None))
        ts.warn(f"{first}: {weight} has no value. {missing:,} such row(s) weigh 1.")
    answers = [answers_in(table, column, images=images) for column in (data.chosen, data.rejected)]
    return list(map(Comparison, table.text(data.prompt), *answers, table.flags(tie), weights))


def answers_in(table: Table, column: str, *, images: bool) -> list[Any]:
    return pictures_in(table, column) if images else table.text(column)


def preferences(comparisons: list[Comparison]) -> dict[str, Tensor]:
    """The part of a batch that `preference_loss` reads."""
    return {
        "ties": torch.tensor([comparison.tie for comparison in comparisons]),
        "weights": torch.tensor([comparison.weight for comparison in comparisons]),
    }


def preference_loss(scores: Tensor, batch: dict[str, Any]) -> ts.Loss:
    """Cross-entropy loss. Each row of `scores` is (chosen, rejected, any in-batch negatives).

    With two columns this is the Bradley-Terry loss. For a tie, both answers have a target of 0.5.
    Accuracy ignores ties and weights, and counts a pair with equal scores as half correct.
    """
    ties, weights = batch["ties"], batch["weights"]
    chosen, rejected = F.log_softmax(scores.float(), dim=1)[:, :2].unbind(1)
    losses = -torch.where(ties, (chosen + rejected) / 2, chosen)
    margins = scores[:, 0] - scores[:, 1]
    wins = torch.where(margins.abs() < _ROUNDING, 0.5, (margins > 0).float())
    accuracy = ((wins * ~ties).sum(), (~ties).sum())
    return ts.Loss((losses * weights).sum(), count=weights.sum(), metrics={"accuracy": accuracy})
