"""Writes a run's `metrics.jsonl`, `events.jsonl` and `summary.json`, on rank 0 only."""

import functools
import json
import os
import time
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any

from truestep.errors import CheckpointError
from truestep.metrics import records
from truestep.metrics.media import Value
from truestep.metrics.redaction import redact
from truestep.utils.messages import warn


class LogFiles:
    def __init__(self, folder: Path, step: int, position: Mapping[str, Any]) -> None:
        """Continue the log at `step`, and drop the lines that were written after `position`."""
        self._folder, self._path = folder, folder / records.METRICS
        self._encoder = json.JSONEncoder(
            allow_nan=False,
            check_circular=False,
            default=functools.partial(records.encode, folder=folder),
        )
        self._rewind(step, position)
        self._file = FileIO(self._path, "a+")

    def write(self, step: int, values: Mapping[str, Value]) -> None:
        """Add a line to `metrics.jsonl`, from which the trackers read."""
        record = {"step": step, **values, records.TIME: round(time.time(), 3)}
        try:
            line = self._to_line(record)
            while line:  # The file is unbuffered, so one call may write only a part.
                line = line[self._file.write(line) :]
        except OSError as error:
            raise self._unwritable(error) from error

    def event(self, kind: str, step: int, **fields: Any) -> None:
        """Append an event to `events.jsonl`. Unlike the metrics, events are kept on a rollback."""
        record = {"kind": kind, "step": step, "time": round(time.time(), 3), **redact(fields)}
        try:
            with (self._folder / records.EVENTS).open("ab") as file:
                file.write(self._to_line(record))
        except OSError as error:
            raise self._unwritable(error) from error

    def position(self) -> dict[str, Any]:
        """Sync the log to disk, and return its size in bytes and the time, for a checkpoint."""
        try:
            self._restore_if_deleted()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._unwritable(error) from error
        return {"length": self._file.tell(), "time": time.time()}

    def close(self) -> None:
        self._file.close()

    def _to_line(self, record: records.Record) -> bytes:
        try:
            text = self._encoder.encode(record)
        except ValueError:  # A value is NaN or infinite.
            text = self._encoder.encode(records.strict(record))
        return f"{text}\n".encode()

    def _rewind(self, step: int, position: Mapping[str, Any]) -> None:
        path, length = self._path, position.get("length", 0)
        if length > (path.stat().st_size if path.exists() else 0):
            warn(f"{path} has been cut or deleted, so it lacks some of the steps up to {step:,}.")
        _truncate(self._folder / records.EVENTS, None)  # A kill may have left half a line.
        dropped = list(records.parse(_truncate(path, length)))
        if dropped and dropped[-1]["step"] > step:
            since = position.get("time", dropped[0].get(records.TIME, 0))
            seconds = max(0, dropped[-1].get(records.TIME, 0) - since)
            self.event("rewind", step, reached=dropped[-1]["step"], seconds=round(seconds, 3))

    def _restore_if_deleted(self) -> None:
        """If the log was deleted or replaced, rewrite it from the still-open file handle."""
        path, opened = self._path, os.fstat(self._file.fileno())
        if opened.st_size < self._file.tell():
            warn(f"{path} was cut while the run wrote to it, so it lacks some earlier steps.")
            self._file.seek(0, os.SEEK_END)
        if not path.exists() or not os.path.samestat(opened, path.stat()):
            self._file.seek(0)
            records.replace(path, self._file.readall())
            self._file.close()
            self._file = FileIO(path, "a+")
            warn(f"{path} was deleted or replaced while the run wrote to it. It is restored.")

    def _unwritable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Cannot write the log in {self._folder}: {error.strerror}. "
            "Fix that and run the same command again to resume."
        )


def keep_old_log(folder: Path) -> bool:
    """Rename the old log of a run that starts with no checkpoint, if the run ever began a save.

    Returns whether the run is known to have had a checkpoint. A single "save" event does not prove
    that, since the event is logged before the checkpoint is committed.
    """
    saves = 0
    for event in records.read_events(folder):
        if event.get("kind") == "start":
            saves = 0
        elif event.get("kind") in ("save", "resume", "stop"):
            saves += 1
    metrics, summary = folder / records.METRICS, folder / records.SUMMARY
    had_checkpoint = saves > 1 or summary.exists()
    if not metrics.exists() or not (saves or had_checkpoint):
        return False
    number = 1
    while (kept := metrics.with_suffix(f".{number}.jsonl")).exists():
        number += 1
    metrics.rename(kept)
    if summary.exists():
        summary.rename(summary.with_suffix(f".{number}.json"))
    warn(f"This run has no checkpoint, so it starts again. Its old log is now {kept.name}.")
    return had_checkpoint


def write_summary(folder: Path, step: int, metrics: Mapping[str, float]) -> None:
    summary = records.strict({"step": step, "metrics": dict(sorted(metrics.items()))})
    records.replace(folder / records.SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())


def read_summary(folder: Path, step: int) -> dict[str, float] | None:
    """The metrics in `summary.json`, if it was written at this step."""
    try:
        summary = json.loads((folder / records.SUMMARY).read_bytes())
        metrics = {name: float(value) for name, value in summary["metrics"].items()}
        return metrics if summary["step"] == step else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _truncate(path: Path, length: int | None) -> list[bytes]:
    """Cut a file to the complete lines in its first `length` bytes. Return the removed lines."""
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
