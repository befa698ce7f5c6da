"""Curves and timelines, as inline SVG. A run's colour comes from its class, `run<index>`."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from html import escape

import numpy as np

from truestep.metrics.formatting import amount, duration
from truestep.metrics.report.history import Array, History, Series

COLOURS = 8
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 14, 10, 24
_MOST_DOTS = 40


@dataclass(frozen=True)
class Curve:
    label: str
    run: int
    series: Series
    faint: bool = False


@dataclass(frozen=True)
class Bins:
    """A series at the chart's resolution. A spike survives as its bin's lowest or highest value."""

    steps: Array
    means: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, series: Series, most: int) -> "Bins":
        finite = np.isfinite(series.values)
        steps, values = series.steps[finite], series.values[finite]
        if len(values) <= most:
            return cls(steps, values, values, values)
        edges = np.linspace(0, len(values), most + 1).astype(int)
        starts, sizes = edges[:-1], np.diff(edges)
        return cls(
            steps[starts + sizes // 2],
            np.add.reduceat(values / np.repeat(sizes, sizes), starts),
            np.minimum.reduceat(values, starts),
            np.maximum.reduceat(values, starts),
        )


class _Axis:
    """Maps values to pixels, and chooses round ones to mark."""

    def __init__(
        self, low: float, high: float, start: float, end: float, log: bool = False
    ) -> None:
        self._scale: Callable[[Array], Array] = np.log10 if log else np.asarray
        if high - low <= 1e-9 * abs(high):
            low, high = (low - abs(low) / 2, high + abs(high) / 2) if high else (0, 1)
        self._from, self._to = self._scale(np.array([low, high]))
        self._start, self._end = start, end
        count = min(7, abs(end - start) / (60 if end > start else 36))
        self.ticks = _log_ticks(low, high, count) if log else _ticks(low, high, count)

    def __call__(self, values: Array) -> Array:
        place: Array = (self._scale(values) / 2 - self._from / 2) / (self._to / 2 - self._from / 2)
        return np.round(self._start + place * (self._end - self._start), 1)

    def marks(self) -> list[tuple[float, float]]:
        return list(zip(self.ticks, self(np.array(self.ticks)), strict=True))


def chart(curves: list[Curve], last_step: int, width: int, height: int, may_log: bool) -> str:
    binned = [Bins.of(curve.series, width // 2) for curve in curves]
    extremes = np.concatenate([part for bins in binned for part in (bins.lows, bins.highs)])
    low, high = (float(extremes.min()), float(extremes.max())) if len(extremes) else (0, 1)
    log = may_log and low > 0 and high > 20 * low
    x = _Axis(0, last_step, _LEFT, width - _RIGHT)
    y = _Axis(low, high, height - _BOTTOM - 6, _TOP + 4, log)
    parts = [_step_marks(x, height - 6)]
    for value, at in y.marks():
        parts.append(f'<path class="grid" d="M{_LEFT} {at}H{width - _RIGHT}"/>')
        label = _tick_label(value, y.ticks)
        parts.append(f'<text x="{_LEFT - 8}" y="{at + 3.5}" text-anchor="end">{label}</text>')
    if log:
        parts.append(f'<text x="{width - _RIGHT}" y="{_TOP}" text-anchor="end">log scale</text>')
    parts += [_curve(curve, bins, x, y) for curve, bins in zip(curves, binned, strict=True)]
    return (
        f'<svg class="chart" viewBox="0 0 {width} {height}" role="img" data-left="{_LEFT}" '
        f'data-right="{width - _RIGHT}" data-steps="{last_step}">{"".join(parts)}'
        f'<line class="cursor" y1="{_TOP}" y2="{height - _BOTTOM}"/></svg>'
    )


def timeline(history: History, run: int, last_step: int, width: int) -> str:
    """Checkpoints above the run's steps; restarts, and other things that befell it, below."""
    x = _Axis(0, last_step, _LEFT, width - _RIGHT)

    def at(step: int) -> float:
        return float(x(np.array(min(step, last_step))))

    shapes = {"done": f'<path class="done" d="M{at(0)} 26H{at(history.step)}"/>'}
    saves = [event["step"] for event in history.events if event.get("kind") == "save"]
    for step in [*saves, *sorted(history.checkpoints)]:
        kept = step in history.checkpoints
        shapes[f"save {at(step):.0f}"] = (
            f'<circle class="{"kept" if kept else "removed"}" cx="{at(step)}" cy="11" r="4">'
            f"<title>Checkpoint at step {step:,}</title></circle>"
        )
    for event in history.events:
        kind, start = event.get("kind"), at(event["step"])
        if kind == "rewind":
            style, path = "redone", f"M{start} 26H{max(start + 2, at(event['reached']))}"
        elif kind == "resume":
            style, path = "restart", f"M{start} 34l5 9h-10z"
        elif kind in ("skip", "rollback", "change"):
            style, path = "other", f"M{start} 34v9"
        else:
            continue
        title = f"<title>Step {event['step']:,}: {escape(describe(event))}</title>"
        shapes[f"{style} {start:.0f}"] = f'<path class="{style}" d="{path}">{title}</path>'
    return (
        f'<svg class="timeline run{run % COLOURS}" viewBox="0 0 {width} 64" role="img">'
        f"{''.join(shapes.values())}{_step_marks(x, 60)}</svg>"
    )


def describe(event: dict[str, object]) -> str:
    if event.get("kind") == "rewind":
        lost = duration(float(str(event["seconds"])))
        return f"went back from step {event['reached']:,}, losing {lost}"
    details = [
        f"{key}: {value!s:.200}"
        for key, value in event.items()
        if key not in ("step", "time") and value is not None
    ]
    return ", ".join(details).removeprefix("kind: ")


def _curve(curve: Curve, bins: Bins, x: _Axis, y: _Axis) -> str:
    xs, parts = x(bins.steps), []
    if (bins.lows != bins.highs).any():
        outline = f"{_points(xs, y(bins.highs))} {_points(xs[::-1], y(bins.lows)[::-1])}"
        parts.append(f'<polygon class="band" points="{outline}"/>')
    parts.append(f'<polyline points="{_points(xs, y(bins.means))}"/>')
    if len(xs) == 1 or (len(xs) <= _MOST_DOTS and not curve.faint):
        dots = zip(xs, y(bins.means), strict=True)
        parts += [f'<circle cx="{left}" cy="{top}" r="2.2"/>' for left, top in dots]
    broken = curve.series.steps[~np.isfinite(curve.series.values)]
    if len(broken):
        marks = "".join(f"M{left} {_TOP - 6}v9" for left in np.unique(x(broken).round()))
        title = f"{len(broken):,} not finite, from step {broken[0]:,.0f}"
        parts.append(f'<path class="broken" d="{marks}"><title>{title}</title></path>')
    readings = [bins.steps.astype(int).tolist(), [float(f"{mean:.5g}") for mean in bins.means]]
    return (
        f'<g class="curve run{curve.run % COLOURS}{" faint" * curve.faint}" data-run="{curve.run}" '
        f'data-label="{escape(curve.label)}" data-points="{json.dumps(readings)}">'
        f"{''.join(parts)}</g>"
    )


def _points(xs: Array, ys: Array) -> str:
    return " ".join(f"{left:g},{top:g}" for left, top in zip(xs, ys, strict=True))


def _step_marks(x: _Axis, baseline: int) -> str:
    return "".join(
        f'<text x="{at}" y="{baseline}" text-anchor="middle">{_tick_label(step, x.ticks)}</text>'
        for step, at in x.marks()
        if float(step).is_integer()
    )


def _ticks(low: float, high: float, count: float) -> list[float]:
    rough = high / count - low / count
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = min((unit * k for k in (1, 2, 5, 10)), key=lambda gap: abs(math.log(gap / rough)))
    return [k * gap for k in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _log_ticks(low: float, high: float, count: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    multiples = (1, 3) if len(decades) <= count else (1,)
    ticks = [k * 10.0**d for d in decades for k in multiples if low <= k * 10.0**d <= high]
    return ticks[:: math.ceil(len(ticks) / (count + 2))]


def _tick_label(value: float, ticks: list[float]) -> str:
    """As short as still tells it from the other ticks."""
    if 1000 <= abs(value) < 1e15 and len(set(map(amount, ticks))) == len(ticks):
        return amount(value)
    if 0 < abs(value) < 1e-3:
        return np.format_float_scientific(value, precision=3, trim="-", exp_digits=1)
    return f"{value:.6g}"
