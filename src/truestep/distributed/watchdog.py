"""Ends a run that has stopped making progress, and says which rank is at fault."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Self

from truestep.distributed import stalls
from truestep.distributed.board import Board, keep_running_in_debugger
from truestep.distributed.failures import exit_now
from truestep.distributed.group import Group
from truestep.distributed.sentry import Sentry
from truestep.distributed.stalls import Status
from truestep.errors import TrainingError

# How long a rank is given to come out by itself, once the run is known to be over.
_GRACE_SECONDS = 5.0
_WAKE = signal.SIGURG


class Watchdog:
    """While entered, by all ranks, watches for a stall, a lost rank or a lost launcher.

    One process gets a `TrainingError`. Several ranks, or one that is stuck where no exception can
    reach it, print the error and exit. With no `timeout`, slowness is never an error.
    """

    def __init__(self, world: Group, timeout: float | None) -> None:
        self._world = world
        self._timeout = timeout or float("inf")
        self._period = min(1.0, self._timeout / 8)
        self._moved = False
        self._phase: str | None = None

    def heartbeat(self) -> None:
        self._moved = True

    @contextmanager
    def patient(self, phase: str | None) -> Iterator[None]:
        """Allow this rank any time for a phase, and the others any time to wait for it."""
        outer, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase, self._moved = outer, True

    def __enter__(self) -> Self:
        self._watched = threading.get_ident()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._verdict: str | None = None
        self._leaving = threading.Event()
        self._clock = _Clock()
        self._board = Board(self._world, self._period) if self._world.size > 1 else None
        self._cleanup = ExitStack()
        self._sentry = None
        if self._timeout < float("inf"):
            self._sentry = Sentry(self._world.rank, max(self._timeout, _GRACE_SECONDS))
            self._cleanup.callback(self._sentry.dismiss)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(_WAKE, self._raise_verdict)
            self._cleanup.callback(signal.signal, _WAKE, previous or signal.SIG_DFL)
        self._thread = threading.Thread(target=self._watch, name="truestep-watchdog", daemon=True)
        keep_running_in_debugger(self._thread)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._leaving.set()
        with self._cleanup:
            self._thread.join()
            if self._board is not None:
                failed = isinstance(error, Exception | KeyboardInterrupt)
                notice = f"rank {self._world.rank} failed with {error!r:.300}"
                self._board.leave(notice if failed else None)

    def _watch(self) -> None:
        status = Status()
        while not self._leaving.wait(self._period):
            # Counted in ticks, so that time spent suspended does not count.
            self._clock.now += self._period
            if self._sentry is not None:
                self._sentry.reassure()
            moved, self._moved = self._moved, False
            status = Status(status.tick + 1, status.progress + moved)
            if self._clock.since_change("own progress", status.progress) > self._timeout / 4:
                stalls.observe(status, self._watched, self._phase)
            if self._launcher not in (None, os.getppid()):
                exit_now(f"Rank {self._world.rank} stops because its launcher has gone.")
            if self._board is None:
                self._judge_alone(status)
            else:
                self._board.own = status
                self._judge_together(status, self._board)

    def _judge_alone(self, status: Status) -> None:
        self._verdict = self._stall({0: status})
        if self._verdict:
            signal.pthread_kill(self._watched, _WAKE)
            if not self._leaving.wait(_GRACE_SECONDS):
                exit_now(self._verdict)

    def _raise_verdict(self, *_: object) -> None:
        if self._verdict:
            raise TrainingError(self._verdict)

    def _judge_together(self, status: Status, board: Board) -> None:
        rank, heard = self._world.rank, dict(board.heard)
        inside = [other for other in heard if not heard[other].left]
        if board.notice or (board.closed and inside):
            # Ranks that all raise the same error get the time to do so.
            if self._clock.since_change("over", True) >= _GRACE_SECONDS:
                cause = board.notice or "the process that held the job's store has gone"
                exit_now(f"Rank {rank} stops because {cause}.")
            return
        verdict = self._silence(heard, inside)
        if rank == 0 or not inside:  # rank 0 hears everyone, so it judges while it is there
            verdict = verdict or self._stall({rank: status} | heard)
        if verdict:
            self._end_job(board, verdict)

    def _silence(self, heard: dict[int, Status], inside: list[int]) -> str | None:
        quiet = {rank: self._clock.since_change(rank, heard[rank].tick) for rank in inside}
        if max(quiet.values(), default=0) < self._timeout:
            return None
        silent = [rank for rank in inside if quiet[rank] > self._timeout / 2]
        return (
            f"{stalls.name_ranks(silent)} could not be heard by rank {self._world.rank} for "
            f"{self._timeout:g} seconds. The network between them is down, or a process or its "
            "host has frozen."
        )

    def _stall(self, statuses: dict[int, Status]) -> str | None:
        progress = [status.progress for status in statuses.values()]
        mark = self._clock.now if stalls.excused(statuses) else progress
        if self._clock.since_change("progress", mark) < self._timeout:
            return None
        # A rank with no stack has fallen silent in mid-stride, which `_silence` will report.
        if not all(status.stack or status.left for status in statuses.values()):
            return None
        return stalls.blame(statuses, self._timeout)

    def _end_job(self, board: Board, verdict: str) -> None:
        os.write(2, f"error: {verdict}\n".encode())
        board.leave(f"rank {self._world.rank} has ended the job")
        time.sleep(2 * self._period)  # the store may end with this process
        exit_now(None)


class _Clock:
    """Tells for how long each of some values has stayed the same."""

    def __init__(self) -> None:
        self.now = 0.0
        self._seen: dict[object, tuple[object, float]] = {}

    def since_change(self, key: object, value: object) -> float:
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = (value, self.now)
        return self.now - self._seen[key][1]
