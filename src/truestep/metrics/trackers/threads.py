"""Runs each tracker in its own thread, which reads new lines from `metrics.jsonl`.

The file serves as the queue, so a slow tracker costs training no time or memory. Lines that a
tracker missed because of a kill or an error are still in the file when the run resumes.
"""

import importlib
import json
import os
import secrets
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from truestep.errors import CheckpointError, UsageError
from truestep.metrics import records
from truestep.metrics.trackers.base import FOLDER, STALL_SECONDS, Run, Status, Tracker
from truestep.utils.credentials import scrub
from truestep.utils.messages import warn

if TYPE_CHECKING:
    from truestep.checkpoint.run_dir import RunDirectory

PERIOD = 5.0
"""Seconds between checks for new log lines to send."""
_MAX_SECONDS_AT_END = 120.0
_BATCH_BYTES = 1 << 18
_ID_FILE = f"{FOLDER}/id"
_BUILT_IN = {"tensorboard": "TensorBoard", "wandb": "WandB", "mlflow": "MLflow"}


def create_trackers(choices: list[Any]) -> list[Tracker]:
    """The trackers that `log.trackers` names. Raises if a package is not installed."""
    trackers = []
    for choice in choices:
        if isinstance(choice, str):
            module = importlib.import_module(f"truestep.metrics.trackers.{choice}")
            trackers.append(getattr(module, _BUILT_IN[choice])())
        elif isinstance(choice, Tracker):
            trackers.append(choice)
        else:
            raise UsageError(
                f"log.trackers holds a {type(choice).__name__}. Give "
                f"{', '.join(map(repr, _BUILT_IN))} or an instance of a subclass of ts.Tracker."
            )
    return trackers


class TrackerThreads:
    def __init__(self, run_dir: "RunDirectory") -> None:
        self._run_dir = run_dir
        self._threads: list[_TrackerThread] = []

    def forget_run(self) -> None:
        """Delete the saved run id, so that the trackers open a new run instead of continuing."""
        (self._run_dir.local / _ID_FILE).unlink(missing_ok=True)

    def start(
        self, trackers: list[Tracker], project: str, config: dict[str, Any], resumed_at: int | None
    ) -> None:
        if not trackers:
            return
        id_file = self._run_dir.local / _ID_FILE
        # Create an id if there is none or it is not alphanumeric. The id goes into file names and
        # queries, and the folder may be untrusted.
        if not id_file.exists() or not id_file.read_bytes().isalnum():
            id_file.parent.mkdir(exist_ok=True)
            records.replace(id_file, secrets.token_hex(8).encode())
        name = scrub(self._run_dir.url.rstrip("/").rpartition("/")[2])
        run = Run(id_file.read_text(), name, project, self._run_dir.local, config, resumed_at)
        seen: Counter[str] = Counter()
        for tracker in trackers:
            kind = type(tracker).__name__
            seen[kind] += 1
            label = kind if seen[kind] == 1 else f"{kind}{seen[kind]}"
            self._threads.append(_TrackerThread(tracker, label, run, self._run_dir))
            self._threads[-1].start()

    def close(self, status: Status) -> None:
        threads, self._threads = self._threads, []
        for thread in threads:
            thread.status, thread.last_progress = status, time.monotonic()
            thread.ending.set()
        deadline = time.monotonic() + _MAX_SECONDS_AT_END
        for thread in threads:
            thread.join_or_abandon(deadline)


class _TrackerThread(threading.Thread):
    def __init__(self, tracker: Tracker, label: str, run: Run, run_dir: "RunDirectory") -> None:
        super().__init__(name=f"truestep-{label}", daemon=True)
        self._tracker, self._label, self._run, self._run_dir = tracker, label, run, run_dir
        self.ending = threading.Event()
        self.status: Status = "failed"
        self.last_progress = 0.0
        self._warned = self._abandoned = False

    def join_or_abandon(self, deadline: float) -> None:
        while self.is_alive():
            seconds = min(deadline, self.last_progress + STALL_SECONDS) - time.monotonic()
            if seconds <= 0:
                self._abandoned = True
                self._warn_once("does not answer, so the run ends without waiting for it")
                return
            self.join(seconds)

    def run(self) -> None:
        retry_seconds = 10 * PERIOD
        while True:
            with self._catch_errors():
                self._tracker.start(self._run)
                break
            if self.ending.wait(retry_seconds) or not self._may_write():
                return
            retry_seconds *= 2
        if self._may_write():
            with self._catch_errors(), (self._run.folder / records.METRICS).open("rb") as file:
                self._send_until_the_end(file)
        with self._catch_errors():
            self._tracker.finish(self.status)

    def _may_write(self) -> bool:
        """False if the lock is lost or this thread is abandoned, as another job may then write."""
        try:
            self._run_dir.confirm()
        except CheckpointError:
            return False
        return not self._abandoned

    def _send_until_the_end(self, file: BinaryIO) -> None:
        # `sent_file` maps each metric to the last step that was delivered to the tracker.
        sent_file = self._run.folder / FOLDER / f"{self._label}-{self._run.id}.json"
        sent = json.loads(sent_file.read_bytes()) if sent_file.exists() else {}
        skip_through = self._tracker.resume(sent)
        sent = dict(skip_through)
        unflushed: dict[str, int] = {}
        while self._may_write():
            ending = self.ending.is_set()
            lines = [] if unflushed else _read_whole_lines(file)  # A failed flush is retried first.
            for record in records.parse(lines):
                with self._catch_errors():
                    unflushed |= self._log(record, skip_through)
            if unflushed:
                with self._catch_errors():
                    self._tracker.flush()
                    sent, unflushed = sent | unflushed, {}
                    if self._may_write():
                        records.replace(sent_file, json.dumps(sent).encode())
            self.last_progress = time.monotonic()
            if ending and (unflushed or not lines):
                return
            has_backlog = sum(map(len, lines)) >= _BATCH_BYTES / 2
            if unflushed or not has_backlog:
                self.ending.wait(PERIOD)

    def _log(self, record: records.Record, skip_through: dict[str, int]) -> dict[str, int]:
        """Give the tracker the values that it does not have yet, and return their steps by name."""
        step: int = record.pop("step")
        self._tracker.time = record.pop(records.TIME, 0.0)
        values = {
            name: records.decode(stored, lambda path: (self._run.folder / path).read_bytes())
            for name, stored in record.items()
            if step > skip_through.get(name, -1)
        }
        if values and self._may_write():
            self._tracker.log(step, values)
        return dict.fromkeys(values, step)

    @contextmanager
    def _catch_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            # Remove credentials before shortening, since `scrub` would not recognize a truncated
            # URL.
            reason = textwrap.shorten(scrub(f"{type(error).__name__}: {error}"), 300)
            self._warn_once(f"failed ({reason}). Training is not affected")

    def _warn_once(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"The {self._label} tracker {what}, and {records.METRICS} has every value."
            warn(message, any_rank=True)


def _read_whole_lines(file: BinaryIO) -> list[bytes]:
    """Read the next batch of lines. Leave a partly written line for the next call."""
    lines = file.readlines(_BATCH_BYTES)
    if lines and not lines[-1].endswith(b"\n"):
        file.seek(-len(lines.pop()), os.SEEK_CUR)
    return lines
