"""Reads what a run recorded, from a path or an fsspec URL."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic_core import from_json

from truestep.errors import UsageError
from truestep.metrics import records
from truestep.metrics.media import Value
from truestep.metrics.redaction import flatten, redact
from truestep.utils.credentials import scrub
from truestep.utils.filesystems import locate

Array = NDArray[np.float64]

_BATCH_BYTES = 1 << 18


@dataclass(frozen=True)
class Series:
    steps: Array
    values: Array


class History:
    """A run's settings, events, curves and media. The run may still be going."""

    def __init__(self, url: str) -> None:
        self.url = scrub(url).rstrip("/")
        self._files, self._root = locate(url)
        if not self._files.isfile(f"{self._root}/{records.METRICS}"):
            raise UsageError(f"{self.url} is not a run's folder: it has no {records.METRICS}.")
        self.name = scrub(self._root.rstrip("/").rpartition("/")[2])
        self.settings = self._read_settings()
        # Redact the events again, in case an earlier release wrote them with fewer secrets hidden.
        self.events = redact(list(records.parse(self._read(records.EVENTS).splitlines())))
        self.checkpoints = self._list_checkpoints()
        self.series: dict[str, Series] = {}
        self.media: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        self._read_metrics()
        self.step = int(max((series.steps.max() for series in self.series.values()), default=0))
        speeds = self.series.get("perf/samples_per_second")
        self.speed = None if speeds is None else np.median(speeds.values)
        self._starts = [event for event in self.events if event.get("kind") in ("start", "resume")]
        self.restarts = max(0, len(self._starts) - 1)

    @property
    def status(self) -> str:
        for event in reversed(self.events):
            if event.get("kind") in ("start", "resume", "stop", "finish"):
                return {"finish": "finished", "stop": "stopped"}.get(event["kind"], "unfinished")
        return "unfinished"

    @property
    def seconds(self) -> float | None:
        """The total time of the run's jobs, without the waits between them."""
        if not self._starts or records.TIME not in self.series:
            return None
        times = self.series[records.TIME].values
        total = sum(event["seconds"] for event in self.events if event.get("kind") == "rewind")
        for start, end in itertools.pairwise([*(each["time"] for each in self._starts), np.inf]):
            total += times[(start <= times) & (times < end)].max(initial=start) - start
        return float(total)

    def sample_media(self, name: str, count: int) -> Iterator[tuple[int, Value | None]]:
        """Yield up to `count` evenly spaced (step, value), newest first. A bad value is None."""
        logged = sorted(self.media.get(name, []), key=lambda entry: entry[0])
        for position in np.linspace(len(logged) - 1, 0, min(len(logged), count)):
            step, stored = logged[round(position)]
            try:
                yield step, records.decode(redact(stored), self._read)
            except (UsageError, LookupError, TypeError):
                yield step, None

    def _read(self, name: str) -> bytes:
        try:
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return b""

    def _read_settings(self) -> dict[str, Any]:
        try:
            text = self._read(records.CONFIG)
            # Refuse YAML aliases: truestep writes none, and nested ones can exhaust the memory.
            if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
                raise UsageError(f"{self.url}/{records.CONFIG} has YAML aliases. Write them out.")
            config = yaml.safe_load(text)
        except yaml.YAMLError:
            raise UsageError(f"{self.url}/{records.CONFIG} is not valid YAML.") from None
        return flatten(redact(config)) if isinstance(config, dict) else {}

    def _list_checkpoints(self) -> set[int]:
        folder = f"{self._root}/checkpoints"
        paths = self._files.ls(folder, detail=False) if self._files.isdir(folder) else []
        return {int(found[1]) for path in paths if (found := re.search(r"/step_(\d+)/?$", path))}

    def _read_metrics(self) -> None:
        parts = defaultdict(list)
        for batch in self._batches():
            # Lines with the same keys are grouped, so that NumPy converts them in one call.
            groups = defaultdict(list)
            for record in batch:
                groups[tuple(record)].append(record)
            for names, lines in groups.items():
                for name, pair in self._columns(names, lines):
                    parts[name].append(pair)
        parts.pop("step", None)
        for name in list(parts):
            steps, values = map(np.concatenate, zip(*parts.pop(name), strict=True))
            order = np.argsort(steps, kind="stable")
            self.series[name] = Series(steps[order], values[order])

    def _columns(
        self, names: tuple[str, ...], lines: list[records.Record]
    ) -> Iterator[tuple[str, tuple[Array, Array]]]:
        """Yield (name, (steps, values)) from lines with equal keys. Media go to `self.media`."""
        if "step" not in names:
            return
        try:
            cells = itertools.chain.from_iterable(map(dict.values, lines))
            table = np.fromiter(cells, np.float64).reshape(len(lines), -1)
        except (TypeError, ValueError):  # Some values are not numbers.
            for line in lines:
                for name, stored in line.items():
                    if isinstance(stored, dict):
                        self.media[name].append((line["step"], stored))
                numbers = {name: value for name, value in line.items() if _is_number(value)}
                yield from self._columns(tuple(numbers), [numbers])
            return
        steps = table[:, names.index("step")]
        yield from ((name, (steps, table[:, place])) for place, name in enumerate(names))

    def _batches(self) -> Iterator[list[records.Record]]:
        with self._files.open(f"{self._root}/{records.METRICS}", "rb") as file:
            while text := file.read(_BATCH_BYTES) + file.readline():
                try:
                    # Parsing all lines as one JSON array is several times faster than `json`.
                    batch = from_json(b"[%b]" % text.rstrip().replace(b"\n", b","))
                except ValueError:  # A line was cut short.
                    batch = records.parse(text.splitlines())
                yield [record for record in batch if isinstance(record, dict)]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity")
