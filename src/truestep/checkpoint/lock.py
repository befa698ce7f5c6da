"""One job in a run's folder at a time, in a way that a dead job never blocks the next."""

import json
import os
import secrets
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from truestep.checkpoint.storage import CorruptCheckpointError, LocalStorage, Storage
from truestep.errors import CheckpointError
from truestep.utils.messages import say

PRIVATE = ".truestep"
HOLDER = f"{PRIVATE}/holder.json"
GRACE = 0.5
"""Seconds for a job that is ending to let go."""
BEAT = 3.0
"""Seconds between a lease's renewals."""
LEASE = 30.0
"""Seconds without a renewal after which its holder counts as dead."""


def read_holder(storage: Storage) -> dict[str, Any]:
    with suppress(CorruptCheckpointError, ValueError):
        holder = json.loads(storage.read(HOLDER))
        if isinstance(holder, dict):
            return holder
    return {}


class Lock(ABC):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.token = secrets.token_hex(8)
        self._holder = {
            "token": self.token,
            "host": socket.gethostname(),
            "process": os.getpid(),
            "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        }

    @abstractmethod
    def acquire(self) -> None: ...

    @abstractmethod
    def release(self) -> None: ...

    def confirm(self) -> None:
        """Raise if another job has taken the folder over."""
        holder = read_holder(self._storage)
        if holder.get("token", self.token) != self.token:
            raise self._refusal(holder)

    def _announce(self, **extra: int) -> None:
        self._storage.write(HOLDER, json.dumps(self._holder | extra).encode())

    def _withdraw(self) -> None:
        with suppress(CheckpointError):
            self.confirm()
            self._storage.remove(HOLDER)

    def _refusal(self, holder: dict[str, Any]) -> CheckpointError:
        who = "another job"
        if holder.keys() >= self._holder.keys():
            who += " (process {process} on {host}, since {since})".format_map(holder)
        return CheckpointError(
            f"{self._storage.url} is in use by {who}. Stop that job, or choose another run_dir."
        )


class KernelLock(Lock):
    """The kernel lets go when the process dies, and filelock keeps it from forked workers."""

    def __init__(self, storage: LocalStorage) -> None:
        from filelock import FileLock

        super().__init__(storage)
        self._lock = FileLock(storage.root / PRIVATE / "lock", thread_local=False)

    def acquire(self) -> None:
        with self._storage.reporting("lock", ""):
            try:
                self._lock.acquire(timeout=GRACE)
            except TimeoutError:
                raise self._refusal(read_holder(self._storage)) from None
        try:
            self._announce()
        except BaseException:
            self._lock.release()
            raise

    def release(self) -> None:
        self._withdraw()
        self._lock.release()


class Lease(Lock):
    """A file that its holder keeps rewriting. Others watch it change, so no clocks need agree.

    Two jobs that start at the same moment may both get past `acquire`. The file names only one
    of them, and the other's `confirm` stops it before it changes a checkpoint.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="truestep-lease", daemon=True)

    def acquire(self) -> None:
        if (holder := read_holder(self._storage)) and not self._has_died_here(holder):
            say(f"Waiting up to {LEASE:g} s to see if the last job in {self._storage.url} lives.")
            deadline = time.monotonic() + LEASE
            while (now := read_holder(self._storage)) == holder and time.monotonic() < deadline:
                time.sleep(BEAT / 4)
            if now and now != holder:
                raise self._refusal(now)
        self._announce()
        self.confirm()
        self._renewer.start()

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        self._withdraw()

    def _renew(self) -> None:
        beats = 0
        while not self._released.wait(BEAT):
            beats += 1
            # A store that is down for a while is the next save's to report.
            with suppress(CheckpointError):
                self.confirm()
                self._announce(beats=beats)

    def _has_died_here(self, holder: dict[str, Any]) -> bool:
        if holder.get("host") != self._holder["host"] or os.name != "posix":
            return False
        try:
            os.kill(holder["process"], 0)
        except (OSError, KeyError, TypeError, OverflowError) as error:
            return isinstance(error, ProcessLookupError)
        return False


def lock_for(storage: Storage) -> Lock:
    return KernelLock(storage) if isinstance(storage, LocalStorage) else Lease(storage)
