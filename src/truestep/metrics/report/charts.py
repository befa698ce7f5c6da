"""The geometry of the charts that `charts.html` draws."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.metrics.formatting import amount
from truestep.metrics.records import Record
from truestep.metrics.report.history import Array, History, Series


@dataclass(frozen=True)
class Bins:
    """A series downsampled into bins. Each bin keeps its min and max, so spikes stay visible."""

    steps: Array
    means: Array
    lows: Array
    highs: Array
    not_finite: Array
    """The steps whose value is NaN or infinite."""

    @classmethod
    def of(cls, series: Series, max_bins: int) -> "Bins":
        finite = np.isfinite(series.values)
        steps, values = series.steps[finite], series.values[finite]
        edges = np.linspace(0, len(values), min(len(values), max_bins) + 1).round().astype(int)
        starts, sizes = edges[:-1], np.diff(edges)
        return cls(
            steps[starts + sizes // 2],
            np.add.reduceat(values / np.repeat(sizes, sizes), starts),
            np.minimum.reduceat(values, starts),
            np.maximum.reduceat(values, starts),
            series.steps[~finite],
        )

    def to_json(self) -> str:
        means = [float(f"{mean:.5g}") for mean in self.means]
        return json.dumps([self.steps.astype(int).tolist(), means])


class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    def __init__(self, low: float, high: float, start: int, end: int, log: bool = False) -> None:
        if high - low <= 1e-9 * abs(high):  # Widen the range to center a constant curve.
            low, high = (low - abs(low) / 2, high + abs(high) / 2) if high else (0, 1)
        self.low, self.high, self.log = low, high, log
        self._start, self._end = start, end
        pixels_per_tick = 60 if end > start else 36  # x axis, or y axis
        count = min(7, abs(end - start) / pixels_per_tick)
        self.ticks = _log_ticks(low, high, count) if log else _ticks(low, high, count)

    def __call__(self, values: Any) -> Any:
        # On a linear axis, halve the values so that `high - low` cannot overflow.
        at, low, high = (np.log10(x) if self.log else x / 2 for x in (values, self.low, self.high))
        return np.round(self._start + (at - low) / (high - low) * (self._end - self._start), 1)

    def label(self, tick: float) -> str:
        """Format a tick. Use a short form such as 12k if all ticks still get distinct labels."""
        if 1000 <= abs(tick) < 1e15 and len(set(map(amount, self.ticks))) == len(self.ticks):
            return amount(tick)
        if 0 < abs(tick) < 1e-3:
            return np.format_float_scientific(tick, precision=3, trim="-", exp_digits=1)
        return f"{tick:.6g}"


def curves(runs: list[History], names: list[str], max_bins: int) -> list[tuple[int, str, Bins]]:
    """Return (run index, metric name, bins) for each of `names` in each run that logged it."""
    return [
        (index, name, Bins.of(run.series[name], max_bins))
        for name in names
        for index, run in enumerate(runs)
        if name in run.series
    ]


def value_axis(curves: list[tuple[int, str, Bins]], start: int, end: int) -> Axis:
    extremes = np.concatenate([part for *_, bins in curves for part in (bins.lows, bins.highs)])
    low, high = (float(extremes.min()), float(extremes.max())) if len(extremes) else (0, 1)
    suits_log = any(word in curves[0][1] for word in ("loss", "norm", "perplexity"))
    return Axis(low, high, start, end, log=suits_log and low > 0 and high > 20 * low)


def markers(run: History, x: Axis) -> list[tuple[float, Record]]:
    """Return (x position, event) pairs, keeping at most one event of each kind per pixel."""
    kept: list[Record] = [{"kind": "save", "step": step} for step in sorted(run.checkpoints)]
    by_pixel = {}
    for event in [*run.events, *kept]:
        left = x(min(event["step"], x.high))
        by_pixel[str(event.get("kind")), round(left)] = (left, event)
    return list(by_pixel.values())


def points(xs: Array, ys: Array) -> str:
    return " ".join(f"{left:g},{top:g}" for left, top in zip(xs, ys, strict=True))


def _ticks(low: float, high: float, count: float) -> list[float]:
    """About `count` round values, spaced by 1, 2 or 5 times a power of ten."""
    rough = high / count - low / count
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = min((unit * k for k in (1, 2, 5, 10)), key=lambda gap: abs(math.log(gap / rough)))
    return [k * gap for k in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _log_ticks(low: float, high: float, count: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    multiples = (1, 3) if len(decades) <= count else (1,)
    ticks = [k * 10.0**d for d in decades for k in multiples if low <= k * 10.0**d <= high]
    return ticks[:: math.ceil(len(ticks) / (count + 2))]
