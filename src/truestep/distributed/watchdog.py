"""Ends a trainer call that has stopped making progress, and says which rank is at fault."""

import atexit
import functools
import itertools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import torch.distributed as dist

from truestep.distributed.failures import exit_now, write_stderr
from truestep.distributed.gil_monitor import GilMonitor
from truestep.distributed.group import Group
from truestep.distributed.heartbeat import heartbeat, heartbeat_count
from truestep.distributed.placement import under_elastic_agent
from truestep.distributed.signals import handling
from truestep.distributed.stalls import StallDetector, Status, observe
from truestep.distributed.status_store import StatusStore, start_daemon
from truestep.errors import TrainingError
from truestep.utils.credentials import scrub

# How long a rank gets to raise an error by itself, before its process is ended.
_GRACE_SECONDS = 5.0
# The signal that interrupts a blocked main thread so that it can raise. None on Windows.
_INTERRUPT = getattr(signal, "SIGURG", None)


class Watchdog:
    """`with watchdog:` ends its block after `timeout` seconds without progress, or a lost rank.

    All ranks must create it and enter it. It can be reused and nested. On a stall, a single process
    raises `TrainingError`. With several ranks, or if stuck in C code, the process prints the error
    and exits.
    """

    def __init__(self, world: Group, timeout: float | None) -> None:
        self._world, self._timeout = world, timeout or math.inf
        self._number = next(self._monitor.watchdog_numbers)
        self._count = 0

    @property
    def _monitor(self) -> "_Monitor":
        return _monitor_of(self._world, os.getpid())

    def heartbeat(self) -> None:
        heartbeat()

    @contextmanager
    def patient(self, why: str) -> Iterator[None]:
        """Suspend the stall timeout for this block, on this rank and on ranks that wait for it."""
        monitor = self._monitor
        monitor.slow_phases.append(why)
        monitor.ping_gil_monitor()
        try:
            yield
        finally:
            heartbeat()
            monitor.slow_phases.remove(why)
            monitor.ping_gil_monitor()

    def __enter__(self) -> Self:
        if not self._monitor.calls:  # Nested calls share the outermost one's number.
            self._count += 1
        self._monitor.enter(_Call(f"{self._number}.{self._count}", self._timeout))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._monitor.leave(error)


@dataclass(eq=False)
class _Call:
    """One `with watchdog:` block."""

    id: str  # the same on every rank
    timeout: float
    thread: int = field(default_factory=threading.get_ident)
    cleanup: ExitStack = field(default_factory=ExitStack)
    error: str | None = None  # set by the monitor's thread, and raised by the signal handler
    seconds_since_failure: float = 0.0

    def raise_error(self, *_: object) -> None:
        error, self.error = self.error, None
        if error:
            raise TrainingError(error)


class _Monitor:
    """The thread that watches the open calls, shared by all watchdogs of a process.

    In a single process, the thread ends soon after the last call. With several ranks it keeps
    running, to tell the other ranks whether this rank is working or blocked between calls.
    """

    def __init__(self, world: Group) -> None:
        # These numbers match across ranks, since all ranks create their watchdogs in the same
        # order.
        self.watchdog_numbers = itertools.count()
        self.slow_phases: list[str] = []  # the reasons given for the open `patient` blocks
        self._world = world
        self._launcher = os.getppid() if under_elastic_agent() else None
        has_peers = world.size > 1 and dist.get_backend(world.cpu_group) != "fake"
        self._store = StatusStore(world) if has_peers else None
        self._gil_monitor = GilMonitor(world.rank)
        self._lock = threading.RLock()
        self.calls: list[_Call] = []
        self._running = self._closed = self._entry_published = False
        self._status = Status()
        self._detector: StallDetector | None = None  # reset to None whenever there is progress
        atexit.register(self._close, os.getpid())

    def enter(self, call: _Call) -> None:
        if _INTERRUPT:
            call.cleanup.enter_context(handling(_INTERRUPT, call.raise_error, if_free=False))
        with self._lock:
            heartbeat()
            if not self._running:
                start_daemon(self._run, "truestep-watchdog")
                self._running = True
            # Publish now that this rank is in a call, in case it freezes before the next tick. Do
            # so at most once per tick, so that a loop of short calls does not flood the store.
            if self._store and not self.calls and not self._entry_published:
                self._entry_published = True
                self._store.publish(Status(ticks=self._status.ticks), wait=True)
            self.ping_gil_monitor(call)
            # Add the call last, so that a Ctrl-C in the lines above leaves no call open.
            self.calls.append(call)

    def leave(self, error: BaseException | None) -> None:
        call = [each for each in self.calls[:] if each.thread == threading.get_ident()][-1]
        call.error = None
        heartbeat()
        with call.cleanup, self._lock:
            self.calls.remove(call)
            self.ping_gil_monitor()
            if self._store and not self.calls:
                if isinstance(error, Exception | KeyboardInterrupt):
                    reason = f"rank {self._world.rank} failed with {scrub(repr(error)):.300}"
                    self._store.announce_failure(call.id, reason)
                # Publish now that the call is over. Otherwise this rank would look frozen if the
                # caller's next line holds the GIL.
                self._store.publish(Status(in_call=False), wait=True)

    def ping_gil_monitor(self, entering: _Call | None = None) -> None:
        with self._lock:
            call = entering or (self.calls[-1] if self.calls else None)
            timeout = call.timeout if call and not self.slow_phases else math.inf
            self._gil_monitor.ping(max(timeout, _GRACE_SECONDS))

    def _close(self, owner: int) -> None:
        """Stop monitoring at exit, since a thread still using the store would abort the process."""
        if os.getpid() == owner:
            with self._lock:
                self._closed = True
                self._gil_monitor.stop()
                if self._store:
                    self._store.flush()

    def _run(self) -> None:
        # Add up the sleeps instead of reading a clock, so that suspended time does not count.
        period = 0.0
        while True:
            time.sleep(period)
            with self._lock:
                if self._closed or not self._tick(period):
                    self._running = False
                    return
                period = min([1.0, *(call.timeout / 8 for call in self.calls)])

    def _tick(self, seconds: float) -> bool:
        """Check on the process once. Returns whether the thread is still needed."""
        self.ping_gil_monitor()
        self._entry_published = False
        progressed = heartbeat_count() != self._status.heartbeats
        if progressed:
            self._status = Status(ticks=self._status.ticks, heartbeats=heartbeat_count())
            self._detector = None
        if self.calls:
            self._check_for_stall(self.calls[-1], seconds)
            self._check_for_failure(self.calls[0], seconds)
            return True
        if not progressed:
            self._gil_monitor.stop()
        if self._store:
            main_thread = threading.main_thread().ident or 0
            self._store.publish(observe(Status(in_call=False), main_thread, self.slow_phases))
        return progressed or self._store is not None

    def _check_for_stall(self, call: _Call, seconds: float) -> None:
        self._status = replace(self._status, ticks=self._status.ticks + 1)
        if self._detector is None:
            self._detector = StallDetector(self._world.rank, self._world.size, call.timeout)
        elif self._detector.check_is_due(seconds):
            if self._store is None or self._store.lost:
                self._detector.statuses.clear()  # Without a store, check only this rank.
            self._status = observe(self._status, call.thread, self.slow_phases)
            if report := self._detector.check(self._status):
                self._end(call, report, self._detector)
            if self._store:
                self._store.read_statuses_into(self._detector.statuses)
        if self._store:
            self._store.publish(self._status)

    def _check_for_failure(self, call: _Call, seconds: float) -> None:
        """Exit if the launcher has gone, or `_GRACE_SECONDS` after another rank has failed."""
        stops = f"Rank {self._world.rank} stops because"
        if self._launcher not in (None, os.getppid()):
            exit_now(f"{stops} its launcher has gone.")
        if self._store is None:
            return
        reason = self._store.poll_failure(call.id)
        if self._store.lost and observe(Status(), call.thread, []).waiting:
            reason = reason or "the process that held the job's store has gone"
        # Pause the countdown while this rank handles an exception: it exits after its own clean-up.
        if reason and not _is_handling_an_exception(call.thread):
            call.seconds_since_failure += seconds
        if call.seconds_since_failure >= _GRACE_SECONDS:
            exit_now(f"{stops} {reason}.")

    def _end(self, call: _Call, report: str, detector: StallDetector) -> None:
        """Raise the report in the stuck thread if possible. Otherwise print it and exit."""
        if self._store:
            reason = f"rank {self._world.rank} has ended the job"
            if self._store.announce_failure(self.calls[0].id, reason):
                write_stderr(f"error: {report}\n")
            # The store may end with this process, so give the others time to read the reason.
            time.sleep(min(2.0, call.timeout / 4))
            exit_now()
        in_main_thread = call.thread == threading.main_thread().ident
        # Exit if the thread cannot be interrupted, or if this is a second report with no progress
        # in between, which means that the program swallowed the first error.
        if not _INTERRUPT or not in_main_thread or detector.reports > 1:
            exit_now(report)
        call.error = report
        signal.pthread_kill(call.thread, _INTERRUPT)
        deadline = time.monotonic() + _GRACE_SECONDS
        while call.error:
            if time.monotonic() > deadline:
                exit_now(report)
            time.sleep(0.01)


def _is_handling_an_exception(thread: int) -> bool:
    handled: object = sys._current_exceptions().get(thread)
    return handled not in (None, (None, None, None))  # Python 3.11 gives a tuple


@functools.cache
def _monitor_of(world: Group, pid: int) -> _Monitor:
    """This process's monitor. It is cached by `pid`, since a forked child inherits no threads."""
    return _Monitor(world)
