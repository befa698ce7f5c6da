"""Dynamic loss scaling for fp16."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.config import LossScaleConfig
from truestep.errors import TrainingError

_MAX_SCALE = 2.0**64


class GradScaler:
    """Like torch's, but an overflow repeats the batch at a lower scale instead of dropping it."""

    def __init__(self, settings: LossScaleConfig, batch_size: int) -> None:
        self._settings = settings
        self.scale = settings.initial
        """What the mean loss is multiplied by."""
        self._steps_without_overflow = 0
        # A step's target count is known only after its forward passes, so use the last step's.
        self._count = float(batch_size)

    @property
    def scale_for_sum(self) -> float:
        """`scale / count`, with the count rounded to a power of two so that scaling is exact."""
        return math.ldexp(self.scale, -round(math.log2(self._count)))

    def on_overflow(self, step: int, count: float) -> None:
        if count > 2 * self._count:  # the estimate of the count was at fault, not the scale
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
