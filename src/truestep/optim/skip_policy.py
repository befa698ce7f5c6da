"""Detects spikes in the gradient norm, and rolls back or fails after too many skipped updates."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.config import GuardConfig
from truestep.errors import TrainingError

_SPIKE_WARMUP_STEPS = 10
_SPIKE_AVERAGE_STEPS = 50


class DivergenceError(TrainingError):
    """Too many updates in a row were skipped."""


class SkipPolicy:
    def __init__(self, settings: GuardConfig) -> None:
        self._settings = settings
        self._skipped_in_a_row = 0
        self._rollbacks = 0
        self._average_norm = 0.0
        self._norms_seen = 0

    def is_spike(self, norm: float) -> bool:
        if self._settings.spike is None or not math.isfinite(norm):
            return False
        limit = self._settings.spike * self._average_norm
        spike = self._norms_seen >= _SPIKE_WARMUP_STEPS and norm > limit > 0
        # Add a spike to the average too, capped at the limit, so that a lasting rise in the norm
        # soon stops counting as a spike.
        self._norms_seen += 1
        change = (limit if spike else norm) - self._average_norm
        self._average_norm += change / min(self._norms_seen, _SPIKE_AVERAGE_STEPS)
        return spike

    def update(self, step: int, skip_reason: str | None) -> None:
        """Record a step. Raises if too many in a row were skipped and no rollback is left."""
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skip_reason else 0
        if self.should_roll_back and not self.may_roll_back:
            raise DivergenceError(
                f"{self._skipped_in_a_row} updates in a row were skipped, up to step {step}, where "
                f"{skip_reason}. Check the data and lower the learning rate. The run resumes from "
                "its last checkpoint; guard.max_skipped and guard.rollbacks let it go on by itself."
            )

    @property
    def should_roll_back(self) -> bool:
        return self._skipped_in_a_row > self._settings.max_skipped

    @property
    def may_roll_back(self) -> bool:
        """Whether the last update was skipped and a rollback is still allowed.

        Do not save while this is true: a save could replace the checkpoint that the rollback needs.
        """
        return self._skipped_in_a_row > 0 and self._rollbacks < self._settings.rollbacks

    def on_rollback(self) -> None:
        self._rollbacks += 1
        self._skipped_in_a_row = 0

    def state_dict(self) -> dict[str, float]:
        return {
            "in_a_row": self._skipped_in_a_row,
            "rollbacks": self._rollbacks,
            "usual_norm": self._average_norm,
            "norms_seen": self._norms_seen,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skipped_in_a_row, self._rollbacks = state["in_a_row"], state["rollbacks"]
        self._average_norm, self._norms_seen = state["usual_norm"], state["norms_seen"]
