"""Feeds each tracker from `metrics.jsonl`, in a thread of its own.

The file is the queue. So the training thread does nothing for trackers, a slow one holds no memory,
and what one missed, through a kill or a failure, is still there when the run resumes.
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
from pathlib import Path
from typing import Any, BinaryIO

from truestep.errors import UsageError
from truestep.metrics import records
from truestep.metrics.trackers.base import PATIENCE, Run, Status, Tracker
from truestep.utils.credentials import scrub
from truestep.utils.messages import warn

FOLDER = "trackers"
PERIOD = 5.0
"""Seconds between batches."""
LONGEST_WAIT = 120.0
"""Seconds that the end of a run waits for a tracker that is slow."""
_BATCH_BYTES = 1 << 18
_BUILT_IN = {"tensorboard": "TensorBoard", "wandb": "WandB", "mlflow": "MLflow"}


class TrackerThreads:
    """All of a run's trackers."""

    def __init__(self, choices: list[Any]) -> None:
        self._trackers = [_tracker(choice) for choice in choices]
        self._running: list[_Relay] = []

    def start(
        self,
        folder: Path,
        name: str,
        project: str,
        config: dict[str, Any],
        resumed_at: int | None,
        *,
        anew: bool,
    ) -> None:
        id_file = folder / FOLDER / "id"
        if anew:
            id_file.unlink(missing_ok=True)
        if not self._trackers:
            return
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            records.replace(id_file, secrets.token_hex(8).encode())
        run = Run(id_file.read_text(), name, project, folder, config, resumed_at)
        seen: Counter[str] = Counter()
        for tracker in self._trackers:
            kind = type(tracker).__name__
            seen[kind] += 1
            relay = _Relay(tracker, kind if seen[kind] == 1 else f"{kind}{seen[kind]}", run)
            relay.start()
            self._running.append(relay)

    def close(self, status: Status) -> None:
        running, self._running = self._running, []
        for relay in running:
            relay.end(status)
        for relay in running:
            relay.wait()


class _Relay(threading.Thread):
    def __init__(self, tracker: Tracker, label: str, run: Run) -> None:
        super().__init__(name=f"truestep-{label}", daemon=True)
        self._tracker = tracker
        self._label = label
        self._run = run
        self._ledger = run.folder / FOLDER / f"{label}-{run.id}.json"
        self._ending = threading.Event()
        self._status: Status = "failed"
        self._ended_at = self._active_at = 0.0
        self._warned = self._abandoned = False

    def end(self, status: Status) -> None:
        self._status = status
        self._ended_at = self._active_at = time.monotonic()
        self._ending.set()

    def wait(self) -> None:
        while self.is_alive():
            deadline = min(self._active_at + PATIENCE, self._ended_at + LONGEST_WAIT)
            if (left := deadline - time.monotonic()) <= 0:
                self._abandoned = True
                self._warn("does not answer, so the run ends without waiting for it")
                return
            self.join(left)

    def run(self) -> None:
        if not self._connect():
            return
        with self._guard(), (self._run.folder / records.METRICS).open("rb") as file:
            self._follow(file)
        with self._guard():
            self._tracker.finish(self._status)

    def _connect(self) -> bool:
        """Start the tracker, trying less and less often until the run ends."""
        pause = 10 * PERIOD
        while True:
            with self._guard():
                self._tracker.start(self._run)
                return True
            if self._ending.wait(pause):
                return False
            pause *= 2

    def _follow(self, file: BinaryIO) -> None:
        sent = json.loads(self._ledger.read_bytes()) if self._ledger.exists() else {}
        held = self._tracker.resume(sent)
        sent = dict(held)
        unflushed: dict[str, int] = {}
        while not self._abandoned:
            ending = self._ending.is_set()
            lines = [] if unflushed else _whole_lines(file)
            for record in records.parse(lines):
                with self._guard():
                    unflushed |= self._deliver(record, held)
            if ending and not lines and not unflushed:
                return
            if unflushed:
                with self._guard():
                    self._tracker.flush()
                    sent, unflushed = sent | unflushed, {}
                    if not self._abandoned:  # or else the folder may be another job's by now
                        records.replace(self._ledger, json.dumps(sent).encode())
            self._active_at = time.monotonic()
            if ending and unflushed:
                return
            if unflushed or sum(map(len, lines)) < _BATCH_BYTES / 2:
                self._ending.wait(PERIOD)

    def _deliver(self, record: records.Record, held: dict[str, int]) -> dict[str, int]:
        """Give the tracker what it lacks of a line, and return the step of each name given."""
        step: int = record.pop("step")
        self._tracker.time = record.pop(records.TIME, 0.0)
        values = {
            name: records.decode(stored, lambda path: (self._run.folder / path).read_bytes())
            for name, stored in record.items()
            if step > held.get(name, -1)
        }
        if values and not self._abandoned:
            self._tracker.log(step, values)
        return dict.fromkeys(values, step)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            reason = textwrap.shorten(scrub(f"{type(error).__name__}: {error}"), 300)
            self._warn(f"failed ({reason}). Training is not affected")

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"The {self._label} tracker {what}, and {records.METRICS} has every value."
            warn(message, any_rank=True)


def _whole_lines(file: BinaryIO) -> list[bytes]:
    """The next batch, short of a line that is still being written."""
    lines = file.readlines(_BATCH_BYTES)
    if lines and not lines[-1].endswith(b"\n"):
        file.seek(-len(lines.pop()), os.SEEK_CUR)
    return lines


def _tracker(choice: Any) -> Tracker:
    if isinstance(choice, str):
        module = importlib.import_module(f"truestep.metrics.trackers.{choice}")
        choice = getattr(module, _BUILT_IN[choice])()
    if not isinstance(choice, Tracker):
        raise UsageError(
            f"log.trackers holds a {type(choice).__name__}. Give {', '.join(map(repr, _BUILT_IN))} "
            "or an instance of a subclass of ts.Tracker."
        )
    return choice
