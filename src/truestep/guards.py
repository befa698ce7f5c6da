"""What stands between a bad step and the weights."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from truestep.config import GuardConfig, LossScaleConfig
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.errors import TrainingError
from truestep.metrics.accumulator import Reading

_SPIKE_WARM_UP = 10
_SPIKE_MEMORY = 50
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class LossScale:
    """fp16's dynamic loss scale. Like torch's, it is a multiple of the mean loss."""

    def __init__(self, settings: LossScaleConfig, batch_size: int) -> None:
        self._settings = settings
        self.value = settings.initial
        self._clean_steps = 0
        # The count is known only after the passes, so the last step's stands in for it.
        self._count = float(batch_size)

    @property
    def factor(self) -> float:
        """What to multiply a summed loss by. Rounding to a power of two keeps that exact."""
        return math.ldexp(self.value, -round(math.log2(self._count)))

    def overflowed(self, step: int, count: float) -> None:
        if count > 2 * self._count:
            self._count = count
            return
        if self.value <= self._settings.floor:
            raise TrainingError(
                f"The gradient of step {step} overflows fp16 even at the lowest loss scale, "
                f"{self.value:g}. Use precision='bf16' or a lower learning rate, or else lower "
                "loss_scale.floor."
            )
        self.value = max(self.value / 2, self._settings.floor)
        self._clean_steps = 0

    def succeeded(self, count: float) -> None:
        self._count = count if count > 0 else self._count
        self._clean_steps += 1
        if self._clean_steps >= self._settings.growth_window:
            self.value, self._clean_steps = min(self.value * 2, 2.0**64), 0

    def state(self) -> dict[str, float]:
        return {"value": self.value, "clean_steps": self._clean_steps, "count": self._count}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.value, self._count = state["value"], state["count"]
        self._clean_steps = state["clean_steps"]


class Skips:
    """Decides which gradients are spikes, and when skipped updates have become too many."""

    def __init__(self, settings: GuardConfig) -> None:
        self._settings = settings
        self.in_a_row = 0
        self.rollbacks = 0
        self._usual_norm = 0.0
        self._norms_seen = 0

    def is_spike(self, norm: float) -> bool:
        if self._settings.spike is None or not math.isfinite(norm):
            return False
        limit = self._settings.spike * self._usual_norm
        spike = self._norms_seen >= _SPIKE_WARM_UP and norm > limit > 0
        # A spike counts as the limit, so that a lasting rise soon becomes the usual.
        self._norms_seen += 1
        change = (limit if spike else norm) - self._usual_norm
        self._usual_norm += change / min(self._norms_seen, _SPIKE_MEMORY)
        return spike

    def note(self, reading: Reading) -> str | None:
        """Count a step. If it was skipped, say why."""
        self.in_a_row = self.in_a_row + 1 if reading.skipped else 0
        if not reading.skipped:
            return None
        if not math.isfinite(reading.loss):
            return f"the loss is {reading.loss}"
        if not math.isfinite(reading.norm):
            return "the gradient is not finite"
        return f"the gradient's norm spiked to {reading.norm:.3g}"

    @property
    def too_many(self) -> bool:
        return self.in_a_row > self._settings.max_skipped

    @property
    def may_roll_back(self) -> bool:
        """While it may, a save could take the place of the checkpoint that it needs."""
        return self.in_a_row > 0 and self.rollbacks < self._settings.rollbacks

    def spend_rollback(self, step: int, reason: str) -> None:
        if self.rollbacks >= self._settings.rollbacks:
            raise TrainingError(
                f"{self.in_a_row} updates in a row were skipped, up to step {step}, where "
                f"{reason}. Check the data and lower the learning rate. The run resumes from its "
                "last checkpoint; guard.max_skipped and guard.rollbacks let it go on by itself."
            )
        self.rollbacks += 1
        self.in_a_row = 0

    def state(self) -> dict[str, float]:
        return {
            "in_a_row": self.in_a_row,
            "rollbacks": self.rollbacks,
            "usual_norm": self._usual_norm,
            "norms_seen": self._norms_seen,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.in_a_row, self.rollbacks = state["in_a_row"], state["rollbacks"]
        self._usual_norm, self._norms_seen = state["usual_norm"], state["norms_seen"]


def check_replicas(weights: Mapping[str, Any], world: Group, step: int) -> None:
    """Ranks that hold the same part of a weight must hold the same bits."""
    boxes = {
        (name, offset): box
        for name, value in weights.items()
        if isinstance(value, TensorOrShards)
        for offset, box in LocalShards.of(value).shards
        if box.layout == torch.strided and box.element_size() in _INTEGERS
    }
    sums = [box.view(_INTEGERS[box.element_size()]).sum() for box in boxes.values()]
    own = dict(zip(boxes, map(int, sums), strict=True))
    first: dict[Any, tuple[int, int]] = {}
    for rank, theirs in enumerate(world.all_gather_object(own)):
        for key, checksum in theirs.items():
            holder, expected = first.setdefault(key, (rank, checksum))
            if checksum != expected:
                raise TrainingError(
                    f"Ranks {holder} and {rank} hold different values of {key[0]} at step {step}. "
                    "Code that changes weights, gradients or the learning rate must do the same "
                    "on every rank; otherwise suspect the hardware."
                )
