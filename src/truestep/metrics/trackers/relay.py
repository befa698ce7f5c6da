"""Feeds each tracker from `metrics.jsonl`, in a thread of its own.

The file is the queue. So the training thread does nothing for trackers, a slow one holds no memory,
and what one missed, through a kill or a failure, is still there when the run resumes.
"""

import importlib
import json
import secrets
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

from truestep.errors import UsageError
from truestep.messages import warn
from truestep.metrics import records
from truestep.metrics.redaction import scrub
from truestep.metrics.trackers.base import Run, Status, Tracker

FOLDER = "trackers"
PERIOD = 2.0
"""Seconds between batches."""
PATIENCE = 20.0
"""Seconds that the end of a run waits for a tracker that is getting nowhere."""
LONGEST_WAIT = 120.0
"""Seconds that it waits for one that is slow."""
_BATCH_BYTES = 1 << 18
_BUILT_IN = {"tensorboard": "TensorBoard", "wandb": "WandB", "mlflow": "MLflow"}


class Relays:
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
        try:
            self._tracker.start(self._run)
            try:
                with (self._run.folder / records.METRICS).open("rb") as file:
                    self._follow(file)
            finally:
                self._tracker.finish(self._status)
        except (Exception, SystemExit) as error:
            self._warn(f"failed ({type(error).__name__}: {error!s:.300}). Training is not affected")

    def _follow(self, file: BinaryIO) -> None:
        sent = json.loads(self._ledger.read_bytes()) if self._ledger.exists() else {}
        held = self._tracker.last_steps(sent)
        sent = dict(held)
        while not self._abandoned:
            last_round = self._ending.is_set()
            lines = file.readlines(_BATCH_BYTES)
            if lines and not lines[-1].endswith(b"\n"):
                file.seek(-len(lines.pop()), 1)
            if delivered := self._deliver(lines, held):
                sent.update(delivered)
                if not self._abandoned:
                    records.replace(self._ledger, json.dumps(sent).encode())
            self._active_at = time.monotonic()
            if last_round and not lines:
                return
            if sum(map(len, lines)) < _BATCH_BYTES / 2:
                self._ending.wait(PERIOD)

    def _deliver(self, lines: list[bytes], held: dict[str, int]) -> dict[str, int]:
        """Give the tracker what it lacks of these lines, and return each name's last step."""
        delivered: dict[str, int] = {}
        for record in records.parse(lines):
            step = record.pop("step")
            self._tracker.time = record.pop(records.TIME, 0.0)
            values = {
                key: records.decode(stored, lambda name: (self._run.folder / name).read_bytes())
                for key, stored in record.items()
                if step > held.get(key, -1)
            }
            if values:
                self._tracker.log(step, values)
                delivered.update(dict.fromkeys(values, step))
        if delivered:
            self._tracker.flush()
        return delivered

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"The {self._label} tracker {what}, and {records.METRICS} has every value."
            warn(scrub(message), any_rank=True)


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
