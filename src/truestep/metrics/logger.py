"""Collects a run's metrics on every rank. Rank 0 writes them, through a `RunLog`."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from truestep.config import Config
from truestep.distributed.group import Group
from truestep.errors import CheckpointError, UsageError
from truestep.metrics.accumulator import MetricAccumulator, QueuedStep, StepMetrics, StepResult
from truestep.metrics.media import Image, Table, Text
from truestep.metrics.run_log import RunLog, read_summary, write_summary
from truestep.metrics.sums import to_python
from truestep.metrics.throughput import Phase, Throughput
from truestep.metrics.trackers.base import Status
from truestep.utils.messages import say, warn

if TYPE_CHECKING:
    from truestep.checkpoint.run_dir import RunDirectory
    from truestep.data.batches import Batch

# However seldom a run logs, it reads its results this often, so that NaNs do not go unseen.
_MAX_QUEUED_STEPS = 200
_MAX_SAMPLES_SHOWN = 64


class MetricLogger:
    def __init__(
        self,
        config: Config,
        world: Group,
        device: torch.device,
        run_dir: "RunDirectory",
        on_run_dir_lost: Callable[[], None],
    ) -> None:
        self._config, self._world, self._device = config, world, device
        self._run_dir, self._on_run_dir_lost = run_dir, on_run_dir_lost
        self.accumulator = MetricAccumulator(world, config.clip_norm)
        self.latest: dict[str, float] = {}
        """The last value of each number that was logged."""
        self.pending: dict[str, Any] = {}
        """Values that wait for their step's line."""
        self.status: Status = "failed"
        """What the trackers are told when the log is closed."""
        self._log: RunLog | None = None
        self._steps, self._samples, self._targets = 0, 0, 0.0
        self._restart_clock()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Raises if a tracker cannot work. No file is touched before `start`."""

        def create() -> None:
            name = self._run_dir.url.rstrip("/").rpartition("/")[2]
            self._log = RunLog(self._run_dir.local, name, self._config.log)

        self.status = "failed"
        self._world.run_on_rank0(create)
        try:
            yield
        finally:
            self._close()
            self.pending, self.accumulator.queue = {}, []

    def start(
        self, settings: Mapping[str, Any], step: int, total_steps: int | None, position: Any
    ) -> None:
        """Begin at `step`, and drop the lines written after `position`, as `position()` gave it."""

        def start_log() -> None:
            assert self._log is not None
            self._log.start(settings, step, total_steps, position)

        self._world.run_on_rank0(start_log)
        # Upload the trackers' run id now, so that it survives a kill before the first save.
        self._world.run_on_rank0(self._run_dir.push)
        self._restart_clock()

    def log(self, values: Mapping[str, Any]) -> None:
        """Add values to the next line. A tensor is read only when that line is written."""
        for name, value in values.items():
            if not isinstance(name, str) or name == "step":
                raise UsageError(f"{name!r} cannot name a logged value.")
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach().reshape(()).clone()
            elif not isinstance(value, int | float | Text | Image | Table):
                value = _as_loggable(name, value)
            self.pending[name] = value

    def log_settings(self, learning_rates: list[Any], epoch: int, scaler: Any) -> None:
        """Add to a line what is not an average over its steps."""
        values = {"train/lr": learning_rates[0]}
        # Tensors are told apart by identity, since comparing them would wait for the device.
        distinct = {id(rate) if isinstance(rate, Tensor) else rate for rate in learning_rates}
        if len(distinct) > 1:
            values |= {f"train/lr_{i}": rate for i, rate in enumerate(learning_rates) if i > 0}
        values["train/epoch"] = epoch
        if scaler is not None:
            values["train/loss_scale"] = scaler.scale
        self.log({name: value for name, value in values.items() if value is not None})

    def log_step(
        self,
        step: int,
        batch: "Batch",
        result: StepResult,
        ends_line: bool,
        data_seconds: float,
        compute_seconds: float,
    ) -> None:
        """Queue a step's results, with the values logged during it. Nothing is read yet."""
        self.throughput.add("data", data_seconds)
        self.throughput.add("compute", compute_seconds)
        queued = QueuedStep(step, result, batch.indices, batch.ends_epoch, ends_line, self.pending)
        self.accumulator.queue.append(queued)
        self.pending = {}
        if self._log:
            self._log.advance(step)

    @property
    def queue_is_full(self) -> bool:
        return len(self.accumulator.queue) >= _MAX_QUEUED_STEPS

    def flush(self, step: int) -> Iterator[StepMetrics]:
        """Read the queued steps from the device, write their lines, and yield each in turn."""
        for metrics in self.accumulator.reduce():
            self._write_step(metrics)
            yield metrics
        pending, self.pending = self.pending, {}
        self._write(step, dict(zip(pending, to_python(list(pending.values())), strict=True)))

    def update_latest(self, values: Mapping[str, Any]) -> None:
        self.latest |= {name: x for name, x in values.items() if isinstance(x, int | float)}

    @contextmanager
    def phase(self, phase: Phase, status: str) -> Iterator[None]:
        """Time work other than training, and show `status` in the progress bar meanwhile."""
        began = time.perf_counter()
        if self._log:
            self._log.status(status)
        try:
            yield
        finally:
            self.throughput.add(phase, time.perf_counter() - began)
            if self._log:
                self._log.status(None)

    def event(self, kind: str, step: int, **fields: Any) -> None:
        if log := self._writable_log():
            log.event(kind, step, **fields)

    def position(self) -> Any:
        """The log's present end, to which a run that resumes from here cuts it back."""
        return self._world.run_on_rank0(lambda: (log := self._writable_log()) and log.state())

    def write_summary(self, step: int) -> None:
        def write() -> None:
            self._run_dir.confirm()
            if self._log:
                self._log.state()  # flushes the log to the disk
            write_summary(self._run_dir.local, step, self.latest)
            say(self.throughput.summary(folder=self._run_dir.local))

        self._world.run_on_rank0(write)

    def read_summary(self, step: int) -> dict[str, float] | None:
        """The metrics in `summary.json`, if it was written at this step."""
        return self._world.run_on_rank0(lambda: read_summary(self._run_dir.local, step))

    def _write_step(self, metrics: StepMetrics) -> None:
        queued, rates = metrics.queued, {}
        self._steps += 1
        self._samples += len(queued.indices)
        self._targets += metrics.targets
        if queued.ends_line:
            rates = self.throughput.rates(self._steps, self._samples, self._targets)
            self._steps, self._samples, self._targets = 0, 0, 0.0
        self._write(queued.step, metrics.line, rates)

        if reason := metrics.skip_reason:
            samples = [int(index) for index in queued.indices]
            shown = ", ".join(map(str, samples[:_MAX_SAMPLES_SHOWN]))
            if len(samples) > _MAX_SAMPLES_SHOWN:
                shown += " and more, listed in events.jsonl"
            warn(f"The update of step {queued.step} was skipped: {reason}. Samples: {shown}.")
            self.event("skip", queued.step, reason=reason, samples=samples)

    def _write(self, step: int, values: dict[str, Any], rates: Mapping[str, float] = {}) -> None:
        if values:
            self.update_latest(values)
            if log := self._writable_log():
                log.write(step, {**values, **rates})

    def _writable_log(self) -> RunLog | None:
        """None on other ranks than 0, and once the run's folder has been moved or taken over."""
        if self._log:
            try:
                self._run_dir.confirm()
            except CheckpointError:
                self._close()
                self._on_run_dir_lost()
        return self._log

    def _close(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close(self.status)

    def _restart_clock(self) -> None:
        config = self._config
        self.throughput = Throughput(self._device, config.log, self._world.size, config.precision)
        self._steps, self._samples, self._targets = 0, 0, 0.0


def _as_loggable(name: str, value: Any) -> float | Text:
    if isinstance(value, str):
        return Text(value)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"Cannot log {name}: it must be one number, a ts.Text, a ts.Image or a ts.Table."
        ) from None
