"""Dynamic loss scaling for fp16."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.config import LossScaleConfig
from truestep.errors import TrainingError

_MAX_SCALE = 2.0**64


class GradScaler:
    """Like torch's `GradScaler`, but an overflow retries the batch instead of dropping it."""

    def __init__(self, settings: LossScaleConfig, batch_size: int) -> None:
        self._settings = settings
        self.scale = settings.initial
        """The factor by which the mean loss is multiplied. An overflow halves it."""
        self._steps_without_overflow = 0
        # Estimate the number of targets (such as tokens) in a step from the previous step, since
        # the true count is known only after the forward passes. Start with the batch size.
        self._count = float(batch_size)

    @property
    def scale_for_sum(self) -> float:
        """The factor for a summed loss: `scale` divided by the estimated number of targets.

        The estimate is rounded to a power of two, so that scaling adds no rounding error.
        """
        return math.ldexp(self.scale, -round(math.log2(self._count)))

    def on_overflow(self, step: int, count: float) -> None:
        # If the target count was far above its estimate, correct the estimate and keep the scale.
        if count > 2 * self._count:
            self._count = count
            return
        if self.scale <= self._settings.floor:
            raise TrainingError(
                f"The gradient of step {step} overflows fp16 even at the lowest loss scale, "
                f"{self.scale:g}. Use precision='bf16' or a lower learning rate, or else lower "
                "loss_scale.floor."
            )
        self.scale = max(self.scale / 2, self._settings.floor)
        self._steps_without_overflow = 0

    def on_success(self, count: float) -> None:
        if count > 0:
            self._count = count
        self._steps_without_overflow += 1
        if self._steps_without_overflow >= self._settings.growth_window:
            self.scale = min(self.scale * 2, _MAX_SCALE)
            self._steps_without_overflow = 0

    def state_dict(self) -> dict[str, float]:
        return {
            "value": self.scale,
            "clean_steps": self._steps_without_overflow,
            "count": self._count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scale, self._count = state["value"], state["count"]
        self._steps_without_overflow = state["clean_steps"]
