"""Lays the page out. Whatever comes from a run passes through `escape`, so it stays text."""

import base64
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from truestep.errors import UsageError
from truestep.metrics import records
from truestep.metrics.formatting import amount, duration
from truestep.metrics.media import Image, Table, Text
from truestep.metrics.report.charts import COLOURS, Curve, chart, describe, timeline
from truestep.metrics.report.history import History
from truestep.utils.credentials import scrub
from truestep.utils.filesystems import locate

Location = str | os.PathLike[str]

_MOST_MEDIA, _MOST_ROWS, _MOST_CHARACTERS = 6, 200, 20_000
_HEADINGS = {"train": "Training", "valid": "Validation", "test": "Test", "perf": "Speed and memory"}
_UNITS = {"perf/step_time": "seconds", "perf/data_wait": "seconds a step"}
_UNITS |= {"perf/peak_memory": "bytes"}
_KEY = (
    '<p class="key"><b class="kept"></b>checkpoint <b class="removed"></b>since removed '
    '<b class="restart"></b>restart <b class="redone"></b>redone '
    '<b class="other"></b>skipped update, rollback or changed setting</p>'
)


def write_report(runs: Location | Iterable[Location], out: Location) -> None:
    """Write a page about runs, each a path or an fsspec URL. It loads nothing from elsewhere."""
    places = [runs] if isinstance(runs, str | os.PathLike) else runs
    histories = [History(url) for url in dict.fromkeys(map(str, places))]
    if not histories:
        raise UsageError("A report needs at least one run.")
    if len({history.name for history in histories}) < len(histories):
        for history in histories:
            history.name = history.url
    page = _Page(histories).render().encode(errors="backslashreplace")
    try:
        store, path = locate(os.fspath(out))
        store.makedirs(str(Path(path).parent), exist_ok=True)
        store.pipe_file(path, page)
    except OSError as error:
        raise UsageError(scrub(f"Cannot write the report to {out}: {error}")) from None


class _Page:
    def __init__(self, runs: list[History]) -> None:
        self._runs = runs
        self._last_step = max(1, *(run.step for run in runs))
        names = dict.fromkeys(name for run in runs for name in run.series if name != records.TIME)
        groups = defaultdict(list)
        for name in names:
            groups[name.partition("/")[0] if "/" in name else "other"].append(name)
        self._sets = [group for group in groups if f"{group}/loss" in names and group != "train"]
        first = [group for group in (*self._sets, "train", "perf") if group in groups]
        self._groups = {group: groups[group] for group in (*first, *groups)}

    def render(self) -> str:
        style, script = (
            files("truestep.metrics.report").joinpath(name).read_text("utf-8")
            for name in ("page.css", "page.js")
        )
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        policy += f"script-src 'sha256-{digest}'"
        title = escape(", ".join(run.name for run in self._runs))
        sections = [self._overview(), self._losses(), self._timelines(), self._differences()]
        sections += [*self._curves(), *self._media(), self._settings()]
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{title}</title><style>{style}</style></head><body>"
            f"<header><h1>{title}</h1><span>truestep report</span></header>\n"
            + "\n".join(sections)
            + f'<div id="reading" hidden></div><script>{script}</script></body></html>\n'
        )

    def _label(self, index: int) -> str:
        name = escape(self._runs[index].name)
        return f'<span class="name run{index % COLOURS}" data-toggle="{index}">{name}</span>'

    def _overview(self) -> str:
        scores = [name for group in self._sets for name in self._groups[group]]
        names = [name for name in ("train/loss", *scores) if self._curves_of(name)]
        speed = "perf/samples_per_second"
        rows = [
            [self._label(index), _status(run), f"{run.step:,}", _time_spent(run)]
            + [amount(np.median(run.series[speed].values)) if speed in run.series else ""]
            + [f"{run.series[name].values[-1]:.5g}" if name in run.series else "" for name in names]
            for index, run in enumerate(self._runs)
        ]
        header = ["run", "status", "steps", "time", "samples/s", *map(escape, names)]
        return _section("", _table(header, rows, "overview"))

    def _differences(self) -> str:
        keys = [
            key
            for key in self._setting_keys()
            if key != "trainer.run_dir" and len({_setting(run, key) for run in self._runs}) > 1
        ]
        return _section("Settings that differ", self._settings_table(keys)) if keys else ""

    def _losses(self) -> str:
        names = [f"{group}/loss" for group in ("train", *self._sets[:1])]
        curves = [
            Curve(f"{curve.label} {name}", curve.run, curve.series, faint)
            for name, faint in zip(names, (len(names) > 1, False), strict=False)
            for curve in self._curves_of(name)
        ]
        if not curves:
            return ""
        note = f"train (pale) and {escape(self._sets[0])}, by step" if self._sets else ""
        wide = _figure("loss", note, chart(curves, self._last_step, 1100, 270, True))
        return _section("", f'<div class="wide">{wide}</div>')

    def _curves(self) -> Iterable[str]:
        for group, names in self._groups.items():
            figures = [
                _figure(
                    escape(name.removeprefix(f"{group}/")),
                    _UNITS.get(name, ""),
                    chart(self._curves_of(name), self._last_step, 360, 190, _may_log(name)),
                )
                for name in names
            ]
            body = f'<div class="cards">{"".join(figures)}</div>'
            yield _section(escape(_HEADINGS.get(group, group)), body)

    def _curves_of(self, name: str) -> list[Curve]:
        return [
            Curve(run.name, index, run.series[name])
            for index, run in enumerate(self._runs)
            if name in run.series
        ]

    def _timelines(self) -> str:
        lanes = []
        for index, run in enumerate(self._runs):
            rows = [
                [_clock(event), f"{event['step']:,}", escape(describe(event))]
                for event in run.events[-_MOST_ROWS:]
            ]
            lanes.append(
                f"<details><summary>{self._label(index)} <small>{len(run.events):,} events</small>"
                f"</summary>{_table(['time (UTC)', 'step', 'event'], rows)}</details>"
                + timeline(run, index, self._last_step, 1100)
            )
        body = f'<div class="wide"><figure>{"".join(lanes)}{_KEY}</figure></div>'
        return _section("Checkpoints and restarts", body)

    def _media(self) -> Iterable[str]:
        for name in dict.fromkeys(name for run in self._runs for name in run.media):
            figures = []
            for index, run in enumerate(self._runs):
                logged = sorted(run.media.get(name, []), key=lambda entry: entry[0])
                places = np.linspace(len(logged) - 1, 0, min(len(logged), _MOST_MEDIA))
                for step, stored in (logged[round(place)] for place in places):
                    figures.append(
                        _figure(self._label(index), f"step {step:,}", _show(run, stored))
                    )
            yield _section(escape(name), f'<div class="cards">{"".join(figures)}</div>')

    def _settings(self) -> str:
        table = self._settings_table(self._setting_keys())
        return _section("", f"<details><summary>All settings</summary>{table}</details>")

    def _setting_keys(self) -> list[str]:
        return sorted({key for run in self._runs for key in run.settings})

    def _settings_table(self, keys: list[str]) -> str:
        rows = [[escape(key), *(escape(_setting(run, key)) for run in self._runs)] for key in keys]
        return _table(["setting", *map(self._label, range(len(self._runs)))], rows)


def _section(heading: str, body: str) -> str:
    return f"<section>{heading and f'<h2>{heading}</h2>'}{body}</section>"


def _figure(title: str, note: str, body: str) -> str:
    return f"<figure><figcaption>{title} <small>{note}</small></figcaption>{body}</figure>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> str:
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table {style}"><table><tr>{head}</tr>{body}</table></div>'


def _show(run: History, stored: Any) -> str:
    try:
        value = run.decode(stored)
    except (UsageError, LookupError, TypeError):
        return "<small>missing or damaged</small>"
    if isinstance(value, Image):
        return f'<img alt="" src="data:image/png;base64,{base64.b64encode(value.png).decode()}">'
    if isinstance(value, Table):
        rows = [[escape(_cell(cell)) for cell in row] for row in value.rows[:_MOST_ROWS]]
        more = f"<small>of {len(value.rows):,} rows</small>" if value.rows[_MOST_ROWS:] else ""
        return _table([escape(name) for name in value.columns], rows) + more
    assert isinstance(value, Text)
    more = "…" if len(value.text) > _MOST_CHARACTERS else ""
    return f"<pre>{escape(value.text[:_MOST_CHARACTERS])}{more}</pre>"


def _cell(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _setting(run: History, key: str) -> str:
    return "not set" if (value := run.settings.get(key)) is None else str(value)


def _may_log(name: str) -> bool:
    return "loss" in name or "norm" in name or "perplexity" in name


def _status(run: History) -> str:
    kinds = [event.get("kind") for event in run.events]
    turns = [kind for kind in kinds if kind in ("start", "resume", "stop", "finish")]
    status = {"finish": "finished", "stop": "stopped"}.get(str(turns[-1:] and turns[-1]))
    restarts = max(0, kinds.count("start") + kinds.count("resume") - 1)
    note = f" <small>{restarts} restart{'s' * (restarts > 1)}</small>" if restarts else ""
    return (status or "unfinished") + note


def _time_spent(run: History) -> str:
    """The sum of its jobs' times, without the waits between them."""
    began = [e["time"] for e in run.events if e.get("kind") in ("start", "resume") and "time" in e]
    if not began or records.TIME not in run.series:
        return ""
    times = run.series[records.TIME].values
    spent = sum(
        times[(start <= times) & (times < end)].max(initial=start) - start
        for start, end in zip(began, [*began[1:], np.inf], strict=True)
    )
    return duration(spent + sum(e["seconds"] for e in run.events if e.get("kind") == "rewind"))


def _clock(event: records.Record) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(event.get("time", 0)))
