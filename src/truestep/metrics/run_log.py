"""Writes a run's log files, and feeds its progress display and its trackers."""

import functools
import json
import os
import time
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any

from truestep.config import LogConfig
from truestep.errors import CheckpointError
from truestep.metrics import records
from truestep.metrics.media import Value
from truestep.metrics.progress import Progress, open_progress
from truestep.metrics.redaction import redact
from truestep.metrics.trackers.base import Status
from truestep.metrics.trackers.threads import TrackerThreads
from truestep.utils.credentials import scrub
from truestep.utils.messages import warn


class RunLog:
    """Lives on rank 0. Making one touches no file, but refuses a tracker that cannot work."""

    def __init__(self, folder: Path, name: str, settings: LogConfig) -> None:
        self._folder = folder
        self._name = scrub(name)
        self._settings = settings
        self._relays = TrackerThreads(settings.trackers)
        self._progress = Progress(0, None)
        self._metrics: FileIO | None = None
        self._encoder = json.JSONEncoder(
            allow_nan=False,
            check_circular=False,
            default=functools.partial(records.encode, folder=folder),
        )

    def start(
        self,
        config: Mapping[str, Any],
        step: int,
        total_steps: int | None,
        state: Mapping[str, Any] | None,
    ) -> None:
        """Begin at `step`, forgetting the lines written since `state` was taken."""
        plain = redact(config)
        changed = records.replace(self._folder / records.CONFIG, records.to_yaml(plain).encode())
        lost_its_checkpoints = not state and self._keep_old_log()
        self._rewind(step, state or {})
        self._metrics = FileIO(self._folder / records.METRICS, "a+")
        self._relays.start(
            self._folder,
            self._name,
            self._settings.project,
            plain,
            step if state else None,
            # With no checkpoint and other settings, this is not another try at the same run.
            anew=lost_its_checkpoints or (changed and not state),
        )
        if self._settings.progress:
            self._progress = open_progress(step, total_steps)

    def write(self, step: int, values: Mapping[str, Value]) -> None:
        """Add a line to `metrics.jsonl`, from which the trackers read."""
        assert self._metrics is not None, "the log has not been started"
        record = {"step": step, **values, records.TIME: round(time.time(), 3)}
        try:
            line = records.to_line(record, self._encoder)
            while line:
                line = line[self._metrics.write(line) :]
        except OSError as error:
            raise self._unwritable(error) from error
        self._progress.show(step, values)

    def advance(self, step: int) -> None:
        self._progress.step = step

    def status(self, text: str | None) -> None:
        """Name what the run is doing in place of training, such as "validating"."""
        self._progress.status = text

    def event(self, kind: str, step: int, **fields: Any) -> None:
        """Add to `events.jsonl`, the run's history, which is never rewound."""
        record = {"kind": kind, "step": step, "time": round(time.time(), 3), **redact(fields)}
        try:
            with (self._folder / records.EVENTS).open("ab") as file:
                file.write(records.to_line(record, self._encoder))
        except OSError as error:
            raise self._unwritable(error) from error

    def state(self) -> dict[str, Any]:
        """Flush the lines so far to the disk, and return the position for a later `start`."""
        assert self._metrics is not None, "the log has not been started"
        try:
            self._rewrite_if_deleted()
            os.fsync(self._metrics.fileno())
        except OSError as error:
            raise self._unwritable(error) from error
        return {"length": self._metrics.tell(), "time": time.time()}

    def close(self, status: Status) -> None:
        self._progress.close()
        self._progress = Progress(0, None)
        if self._metrics is not None:
            self._metrics.close()
            self._metrics = None
        self._relays.close(status)

    def _keep_old_log(self) -> bool:
        """Rename the log of a run that once had a checkpoint, since no resume will rewrite it."""
        metrics, summary = self._folder / records.METRICS, self._folder / records.SUMMARY
        kinds = [event.get("kind") for event in records.read_events(self._folder)]
        since_last_start = kinds[::-1][: kinds[::-1].index("start")] if "start" in kinds else kinds
        if not metrics.exists() or not (summary.exists() or "save" in since_last_start):
            return False
        number = 1
        while (kept := metrics.with_suffix(f".{number}.jsonl")).exists():
            number += 1
        metrics.rename(kept)
        if summary.exists():
            summary.rename(summary.with_suffix(f".{number}.json"))
        warn(
            f"This run's checkpoints are gone, so it starts again. Its old log is now {kept.name}."
        )
        return True

    def _rewrite_if_deleted(self) -> None:
        """A deleted file can still be read through the handle that is open on it."""
        assert self._metrics is not None
        path, opened = self._folder / records.METRICS, os.fstat(self._metrics.fileno())
        if opened.st_size < self._metrics.tell():
            warn(f"{path} was cut while the run wrote to it, so it lacks some earlier steps.")
            self._metrics.seek(0, os.SEEK_END)
        if not path.exists() or not os.path.samestat(opened, path.stat()):
            self._metrics.seek(0)
            records.replace(path, self._metrics.readall())
            self._metrics.close()
            self._metrics = FileIO(path, "a+")
            warn(f"{path} was deleted or replaced while the run wrote to it. It is restored.")

    def _rewind(self, step: int, state: Mapping[str, Any]) -> None:
        path = self._folder / records.METRICS
        if state.get("length", 0) > (path.stat().st_size if path.exists() else 0):
            warn(f"{path} has been cut or deleted, so it lacks some of the steps up to {step:,}.")
        _cut(self._folder / records.EVENTS, None)
        lost = list(records.parse(_cut(path, state.get("length", 0))))
        if lost and lost[-1]["step"] > step:
            since = state.get("time", lost[0].get(records.TIME, 0))
            seconds = max(0, lost[-1].get(records.TIME, 0) - since)
            self.event("rewind", step, reached=lost[-1]["step"], seconds=round(seconds, 3))

    def _unwritable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Cannot write the log in {self._folder}: {error.strerror}. "
            "Fix that and run the same command again to resume."
        )


def write_summary(folder: Path, step: int, metrics: Mapping[str, Any]) -> None:
    """Write `summary.json`, unless it says this already."""
    numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    summary = records.strict({"step": step, "metrics": dict(sorted(numbers.items()))})
    records.replace(folder / records.SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())


def read_summary(folder: Path, step: int) -> dict[str, float] | None:
    """The metrics in `summary.json`, if it was written at this step."""
    try:
        summary = json.loads((folder / records.SUMMARY).read_bytes())
        metrics = {name: float(value) for name, value in summary["metrics"].items()}
        return metrics if summary["step"] == step else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _cut(path: Path, length: int | None) -> list[bytes]:
    """Keep the whole lines within a file's first `length` bytes, and return the others."""
    if not path.exists():
        return []
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        end = size if length is None else min(length, size)
        while end:
            file.seek(end - 1)
            if file.read(1) == b"\n":
                break
            end -= 1
        file.seek(end)
        rest = file.readlines()
        if rest:
            file.truncate(end)
    return rest
