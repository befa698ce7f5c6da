"""Learning-rate schedules with warm-up: `Trainer(scheduler=ts.schedules.cosine(warmup=100))`.

`warmup` and `decay` are steps, or below 1 a fraction of the run. `floor` is a fraction of each
parameter group's own rate. Each schedule is torch's `LambdaLR`: the rate is a function of the step
alone, so it resumes exactly, and follows a step limit that has been raised.
"""

import math
from collections.abc import Callable
from fractions import Fraction

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from truestep.errors import UsageError

__all__ = ["constant", "cosine", "inverse_sqrt", "linear", "warmup_stable_decay"]

Schedule = Callable[[Optimizer, int | None], LambdaLR]
_Curve = Callable[[int], float]


def constant(warmup: float = 0) -> Schedule:
    """Warm up, then hold the rate."""
    return _schedule(warmup, 0.0, lambda warm, total: lambda step: 1.0)


def linear(warmup: float = 0, floor: float = 0.0) -> Schedule:
    """Warm up, then fall in a straight line to the floor at the last step."""
    return _schedule(warmup, floor, lambda warm, total: _fall(warm, _known(total, "linear")))


def cosine(warmup: float = 0, floor: float = 0.0) -> Schedule:
    """Warm up, then fall along half a cosine to the floor at the last step."""

    def curve(warm: int, total: int | None) -> _Curve:
        left = _fall(warm, _known(total, "cosine"))
        return lambda step: (1 - math.cos(math.pi * left(step))) / 2

    return _schedule(warmup, floor, curve)


def inverse_sqrt(warmup: float = 4000, floor: float = 0.0) -> Schedule:
    """Warm up, then fall as `sqrt(warmup / step)`. The run's length need not be known."""
    if warmup == 0:
        raise UsageError("inverse_sqrt needs a warmup above 0, which also sets how fast it falls.")
    return _schedule(warmup, floor, lambda warm, total: lambda step: math.sqrt(warm / step))


def warmup_stable_decay(warmup: float = 0, decay: float = 0.2, floor: float = 0.0) -> Schedule:
    """Warm up, hold the rate, and fall in a straight line to the floor over the last `decay`."""
    _check_span("decay", decay)

    def curve(warm: int, total: int | None) -> _Curve:
        end = _known(total, "warmup_stable_decay")
        return _fall(max(warm, end - _steps("decay", decay, end)), end)

    return _schedule(warmup, floor, curve)


def _schedule(warmup: float, floor: float, curve: Callable[[int, int | None], _Curve]) -> Schedule:
    """`curve` makes the part after the warm-up, which runs from 1 at the peak to 0 at the floor."""
    _check_span("warmup", warmup)
    if not isinstance(floor, int | float) or not 0 <= floor <= 1:
        raise UsageError(f"floor is a fraction of the learning rate, from 0 to 1, not {floor!r}.")

    def make(optimizer: Optimizer, total_steps: int | None) -> LambdaLR:
        warm = _steps("warmup", warmup, total_steps)
        height = curve(warm, total_steps)
        return LambdaLR(optimizer, _Factor(warm, floor, height, total_steps))

    return make


class _Factor:
    """torch saves a callable object's attributes, so a resume notices another schedule."""

    __slots__ = ("__dict__", "height")  # a function is not for saving

    def __init__(self, warm: int, floor: float, height: _Curve, total: int | None) -> None:
        self.warm, self.floor, self.height = warm, floor, height
        self.outline = [round(self((total or 10**6) * part // 37), 9) for part in range(37)]

    def __call__(self, step: int) -> float:
        if step < self.warm:
            return step / self.warm
        return self.floor + (1 - self.floor) * self.height(step)


def _fall(start: int, end: int) -> _Curve:
    return lambda step: min(1.0, max(0.0, (end - step) / max(1, end - start)))


def _check_span(name: str, span: float) -> None:
    is_number = isinstance(span, int | float) and not isinstance(span, bool)
    if not is_number or not (0 <= span < 1 or (span >= 1 and float(span).is_integer())):
        raise UsageError(
            f"{name} is a whole number of steps, or a fraction of the run below 1, not {span!r}."
        )


def _steps(name: str, span: float, total: int | None) -> int:
    if span == 0 or span >= 1:
        return int(span)
    # As floats, 0.07 of 100 steps would round up to 8.
    return math.ceil(Fraction(str(span)) * _known(total, f"{name}={span}"))


def _known(total: int | None, needed_by: str) -> int:
    if total is None:
        raise UsageError(
            f"The schedule ({needed_by}) depends on the number of steps, which this run's data "
            "does not tell. Set max_steps."
        )
    return total
