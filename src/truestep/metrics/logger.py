"""The run's log as every rank sees it. Rank 0 alone writes."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.config import Config
from truestep.distributed.group import Group
from truestep.errors import UsageError
from truestep.metrics import records
from truestep.metrics import sums as metric_sums
from truestep.metrics.accumulator import Reading
from truestep.metrics.media import Image, Table, Text
from truestep.metrics.run_log import RunLog, write_summary
from truestep.metrics.throughput import Phase, Throughput
from truestep.metrics.trackers.base import Status
from truestep.utils.messages import say


class Journal:
    def __init__(self, config: Config, world: Group, device: torch.device) -> None:
        self._config, self._world, self._device = config, world, device
        self._log: RunLog | None = None
        self.latest: dict[str, float] = {}
        """The last value of each number that was logged."""
        self._held: dict[str, Any] = {}
        self._steps, self._samples, self._targets = 0, 0, 0.0

    def open(self, folder: Path, name: str) -> None:
        """Refuse a tracker that cannot work, without yet touching a file."""

        def make_log() -> None:
            self._log = RunLog(folder, name, self._config.log)

        self._folder = folder
        self._world.run_on_rank0(make_log)

    def start(
        self, settings: Mapping[str, Any], step: int, total_steps: int | None, mark: Any
    ) -> None:
        """Forget the lines written after `mark`, and start the clock."""
        config = self._config
        log = self._log
        self._world.run_on_rank0(
            lambda: log.start(settings, step, total_steps, mark) if log else None
        )
        self.timings = Throughput(self._device, config.log, self._world.size, config.precision)
        self._steps, self._samples, self._targets = 0, 0, 0.0

    def close(self, status: Status) -> None:
        if self._log:
            self._log.close(status)
        self._log, self._held = None, {}

    def hold(self, values: Mapping[str, Any]) -> None:
        """Keep values for the next line. A tensor is read only when that line is written."""
        for name, value in values.items():
            if not isinstance(name, str) or name == "step":
                raise UsageError(f"{name!r} cannot name a logged value.")
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach().reshape(()).clone()
            elif not isinstance(value, int | float | Text | Image | Table):
                value = _number(name, value)
            self._held[name] = value

    def take(self) -> dict[str, Any]:
        held, self._held = self._held, {}
        return held

    def write_held(self, step: int) -> None:
        held = self.take()
        self._write(step, dict(zip(held, metric_sums.read(list(held.values())), strict=True)))

    def record(self, reading: Reading) -> None:
        """Write a step's line, if it has one."""
        outcome, rates = reading.outcome, {}
        self._steps += 1
        self._samples += outcome.samples
        self._targets += reading.targets
        if outcome.closes_line:
            rates = self.timings.rates(self._steps, self._samples, self._targets)
            self._steps, self._samples, self._targets = 0, 0, 0.0
        self._write(outcome.step, reading.line, rates)

    def remember(self, values: Mapping[str, Any]) -> None:
        self.latest |= {name: x for name, x in values.items() if isinstance(x, int | float)}

    def advance(self, step: int, data_seconds: float, compute_seconds: float) -> None:
        self.timings.add("data", data_seconds)
        self.timings.add("compute", compute_seconds)
        if self._log:
            self._log.advance(step)

    @contextmanager
    def phase(self, phase: Phase, status: str) -> Iterator[None]:
        """Time spent away from training."""
        began = time.perf_counter()
        if self._log:
            self._log.status(status)
        try:
            yield
        finally:
            self.timings.add(phase, time.perf_counter() - began)
            if self._log:
                self._log.status(None)

    def event(self, kind: str, step: int, **fields: Any) -> None:
        if self._log:
            self._log.event(kind, step, **fields)

    def mark(self) -> Any:
        """The place in the log that a run resumed from here goes back to."""
        return self._world.run_on_rank0(lambda: self._log and self._log.state())

    def summarise(self, step: int) -> None:
        self._world.run_on_rank0(lambda: write_summary(self._folder, step, self.latest))
        if self._log:
            say(self.timings.summary(self._config, self._folder))

    def summary_at(self, step: int) -> dict[str, float] | None:
        """The metrics in `summary.json`, if it was written at this step."""

        def read() -> dict[str, float] | None:
            try:
                summary = json.loads((self._folder / records.SUMMARY).read_bytes())
                metrics = {name: float(value) for name, value in summary["metrics"].items()}
                return metrics if summary["step"] == step else None
            except (OSError, ValueError, KeyError, TypeError):
                return None

        return self._world.run_on_rank0(read)

    def _write(self, step: int, values: dict[str, Any], rates: Mapping[str, float] = {}) -> None:
        if values:
            self.remember(values)
            if self._log:
                self._log.write(step, {**values, **rates})


def _number(name: str, value: Any) -> float | Text:
    if isinstance(value, str):
        return Text(value)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"Cannot log {name}: it must be one number, a ts.Text, a ts.Image or a ts.Table."
        ) from None
