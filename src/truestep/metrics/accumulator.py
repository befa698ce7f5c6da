"""The steps since the last look at the device, and the log lines that come of them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from truestep.distributed.group import Group
from truestep.metrics import sums as metric_sums

# However seldom a run logs, it looks this often: a run of NaNs must not go unseen.
_MOST_UNREAD = 200


@dataclass(slots=True)
class Outcome:
    """What one step did. Its tensors are read later, with those of other steps."""

    step: int
    losses: list[Any]
    """Of this rank's micro-batches."""
    norm: Tensor
    """Of the gradient, before clipping."""
    skipped: Tensor
    samples: int
    indices: Sequence[int]
    ends_epoch: bool
    values: dict[str, Any] = field(default_factory=dict)
    """To log at this step."""
    closes_line: bool = False


@dataclass(slots=True)
class Reading:
    """An outcome in Python numbers, over all ranks."""

    outcome: Outcome
    loss: float
    targets: float
    norm: float
    skipped: bool
    line: dict[str, Any]


class Window:
    """Averages steps into log lines.

    Steps are added one at a time, in order, so a line does not depend on when they were read.
    """

    def __init__(self, world: Group, clip_norm: float | None) -> None:
        self._world = world
        self._clip_norm = clip_norm
        self._unread: list[Outcome] = []
        self._line: metric_sums.Sums = {}
        self._epoch: metric_sums.Sums = {}
        self._skipped = 0

    def add(self, outcome: Outcome) -> bool:
        """Returns whether it is time to `read`."""
        self._unread.append(outcome)
        return outcome.closes_line or len(self._unread) >= _MOST_UNREAD

    def read(self) -> Iterator[Reading]:
        """Wait for the device and the other ranks."""
        outcomes, self._unread = self._unread, []
        if not outcomes:
            return
        ranks = self._world.all_gather_object(
            metric_sums.read_sums([outcome.losses for outcome in outcomes])
        )
        asked = [x for each in outcomes for x in (each.norm, each.skipped, *each.values.values())]
        numbers = iter(metric_sums.read(asked))
        for outcome, sums, *others in zip(outcomes, *ranks, strict=True):
            for more in others:
                metric_sums.add(sums, more)
            norm, skipped = next(numbers), bool(next(numbers))
            values = {name: next(numbers) for name in outcome.values}
            total, targets = sums.get("loss", (0.0, 0.0))
            line = self._count(outcome, sums, norm, skipped) | values
            yield Reading(outcome, total / (targets or 1), targets, norm, skipped, line)

    def _count(
        self, outcome: Outcome, sums: metric_sums.Sums, norm: float, skipped: bool
    ) -> dict[str, Any]:
        if skipped:
            self._skipped += 1
        else:
            if "loss" in sums:
                metric_sums.add(self._epoch, {"epoch_loss": sums["loss"]})
            sums["grad_norm"] = [norm, 1]
            sums["grad_norm_clipped"] = [min(norm, self._clip_norm or norm), 1]
            metric_sums.add(self._line, sums)
        line: dict[str, float] = {}
        if outcome.closes_line:
            line = {**metric_sums.means(self._line), "skipped_steps": self._skipped}
            self._line = {}
        if outcome.ends_epoch:
            line |= metric_sums.means(self._epoch)
            self._epoch = {}
        return {f"train/{name}": value for name, value in line.items()}

    def state(self) -> dict[str, Any]:
        return copy.deepcopy({"line": self._line, "epoch": self._epoch, "skipped": self._skipped})

    def restore(self, state: dict[str, Any]) -> None:
        self._unread = []
        self._line, self._epoch, self._skipped = state["line"], state["epoch"], state["skipped"]
