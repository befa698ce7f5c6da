"""Averages the steps' losses and metrics into log lines."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from truestep.distributed.group import Group
from truestep.metrics.sums import Sums, add, means, read_sums, to_python


class StepResult(NamedTuple):
    """A training step's results, as tensors that are still on the device."""

    losses: list[Any]
    """A `Loss` for each of this rank's micro-batches."""
    grad_norm: Tensor
    """The gradient norm before clipping."""
    skipped: Tensor


@dataclass(slots=True)
class QueuedStep:
    """A step whose results have not been read from the device yet."""

    step: int
    result: StepResult
    indices: Sequence[int]
    """The data set indices of the step's samples, over all ranks."""
    ends_epoch: bool
    ends_line: bool
    """Whether this step writes a log line, with the means since the previous line."""
    values: dict[str, Any]
    """Anything else to log at this step."""


@dataclass(slots=True)
class StepMetrics:
    """A step's results as Python numbers, summed over all ranks."""

    queued: QueuedStep
    targets: float
    skip_reason: str | None
    line: dict[str, Any]
    """The values to log at this step. Empty if there are none."""


class MetricAccumulator:
    """Averages metrics over steps. Adds them one by one, so batching reads changes no result."""

    def __init__(self, world: Group, clip_norm: float | None) -> None:
        self._world = world
        self._clip_norm = clip_norm
        self.queue: list[QueuedStep] = []
        self._line: Sums = {}
        self._epoch: Sums = {}
        self._skipped = 0

    def reduce(self) -> Iterator[StepMetrics]:
        """Read the queued steps from the device, and sum them over the ranks."""
        queue, self.queue = self.queue, []
        if not queue:
            return
        ranks = self._world.all_gather_object(read_sums([each.result.losses for each in queue]))
        tensors = []
        for each in queue:
            tensors += [each.result.grad_norm, each.result.skipped, *each.values.values()]
        numbers = iter(to_python(tensors))

        for queued, sums, *other_ranks in zip(queue, *ranks, strict=True):
            for more in other_ranks:
                add(sums, more)
            norm, skipped = next(numbers), bool(next(numbers))
            values = {name: next(numbers) for name in queued.values}
            total, targets = sums.get("loss", (0.0, 0.0))
            if skipped:
                self._skipped += 1
            else:
                self._add(sums, norm)
            reason = _skip_reason(total, norm) if skipped else None
            yield StepMetrics(queued, targets, reason, self._pop_line(queued) | values)

    def _add(self, sums: Sums, norm: float) -> None:
        if "loss" in sums:
            total, count = sums["loss"]
            # A loss that is defined as a plain sum has no count, so average it per step.
            if total and not count:
                sums["loss"] = [total, 1]
            add(self._epoch, {"epoch_loss": sums["loss"]})
        sums["grad_norm"] = [norm, 1]
        sums["grad_norm_clipped"] = [min(norm, self._clip_norm or norm), 1]
        add(self._line, sums)

    def _pop_line(self, queued: QueuedStep) -> dict[str, float]:
        line: dict[str, float] = {}
        if queued.ends_line:
            line = {**means(self._line), "skipped_steps": self._skipped}
            self._line = {}
        if queued.ends_epoch:
            line |= means(self._epoch)
            self._epoch = {}
        return {f"train/{name}": value for name, value in line.items()}

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({"line": self._line, "epoch": self._epoch, "skipped": self._skipped})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.queue = []
        self._line, self._epoch, self._skipped = state["line"], state["epoch"], state["skipped"]


def _skip_reason(loss: float, norm: float) -> str:
    if not math.isfinite(loss):
        return f"the loss is {loss}"
    if not math.isfinite(norm):
        return "the gradient is not finite"
    return f"the gradient's norm spiked to {norm:.3g}"
