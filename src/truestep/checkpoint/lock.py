"""Locks a run's folder so that one job uses it at a time. A dead job never blocks the next.

The job writes its identity to `holder.json`. On a disk it also holds an `flock`, which the OS
releases when the process exits. Without `flock`, as in an object store, it holds a lease by
rewriting `lease.json` every few seconds. A second job watches that file for changes instead of
reading a timestamp, so the hosts' clocks need not agree.
"""

import errno
import json
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from truestep.checkpoint.storage import CorruptCheckpointError, LocalStorage, Storage, no_retries
from truestep.distributed.heartbeat import BackgroundThread
from truestep.errors import CheckpointError
from truestep.utils.messages import say

PRIVATE = ".truestep"
HOLDER = f"{PRIVATE}/holder.json"
LEASE = f"{PRIVATE}/lease.json"
FLOCK_TIMEOUT = 0.5
RENEW_SECONDS = 3.0
LEASE_SECONDS = 30.0


class LockLostError(CheckpointError):
    """The run's folder was renamed, deleted or taken by another job while this one ran."""


class Lock:
    """Rank 0 acquires this lock. Other ranks build one with rank 0's `token`, only to `verify`."""

    def __init__(self, storage: Storage, token: str | None = None) -> None:
        self._storage = storage
        self.token = token or secrets.token_hex(8)
        self._cleanup = ExitStack()
        self._lost: str | None = None
        """Why the lock was lost, or None. A lost lock stays lost even if the folder reappears."""
        self._verified_file: tuple[int, int] | None = None
        self._renewed_at: float | None = None

    def acquire(self) -> None:
        """Take the lock, or raise if a live job has it.

        Two jobs that start together may both get a lease. The next `verify` then fails for one.
        """
        with ExitStack() as cleanup:
            leased = not self._take_flock(cleanup)
            previous = read_json(self._storage, HOLDER)
            if previous and (leased or previous.get("leased")) and not _died_here(previous):
                self._wait_for_expiry()
            holder = {
                "token": self.token,
                "host": socket.gethostname(),
                "process": os.getpid(),
                "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
                "leased": leased,
            }
            self._storage.write(HOLDER, json.dumps(holder).encode())
            self.verify()
            cleanup.callback(self._remove_files)
            if leased:
                released = threading.Event()
                renewer = BackgroundThread(target=self._renew, args=(released,), daemon=True)
                renewer.start()
                cleanup.callback(renewer.join)
                cleanup.callback(released.set)
            self._cleanup = cleanup.pop_all()

    def release(self) -> None:
        self._cleanup.close()

    def verify(self) -> None:
        """Read `holder.json`, and raise `LockLostError` unless it still names this job."""
        if self._lost is None:
            holder = read_json(self._storage, HOLDER)
            if not holder:
                self._lost = f"{self._storage.url} was renamed or deleted during this job."
            elif holder.get("token") != self.token:
                self._lost = self._in_use(holder)
        if self._lost is not None:
            raise LockLostError(self._lost)

    def verify_cheaply(self) -> None:
        """A cheap `verify`: usually one `stat` on a disk, and no request to an object store."""
        # The lease renewal thread verifies before each write, and sets `_lost` if that fails.
        if self._lost is not None:
            raise LockLostError(self._lost)
        if isinstance(self._storage, LocalStorage):
            file = None
            with suppress(OSError):
                status = os.stat(f"{self._storage.root}/{HOLDER}")  # noqa: PTH116 (Path is slow)
                file = status.st_ino, status.st_mtime_ns
            if file is None or file != self._verified_file:
                self.verify()
                self._verified_file = file

    def renewal_is_overdue(self) -> bool:
        last = self._renewed_at
        return last is not None and time.monotonic() - last > 3 * RENEW_SECONDS

    def _take_flock(self, cleanup: ExitStack) -> bool:
        """Take the `flock` and return True, or return False if the storage does not support it."""
        if not isinstance(self._storage, LocalStorage):
            return False
        from filelock import FileLock

        # Disable filelock's fallback to a marker file, which a killed job would leave behind.
        path = self._storage.root / PRIVATE / "lock"
        flock = FileLock(path, FLOCK_TIMEOUT, thread_local=False, fallback_to_soft=False)
        try:
            cleanup.enter_context(flock)
        except TimeoutError:
            raise CheckpointError(self._in_use(read_json(self._storage, HOLDER))) from None
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP):
                return False
            raise CheckpointError(f"Cannot lock {self._storage.url}: {error.strerror}.") from None
        return True

    def _wait_for_expiry(self) -> None:
        """Return once the last job's lease has run out. Raise if that job is still renewing it."""
        storage, interval = self._storage, RENEW_SECONDS / 4
        say(f"Waiting up to {LEASE_SECONDS:g} s to see if the last job in {storage.url} is alive.")
        before = read_json(storage, HOLDER), read_json(storage, LEASE)
        # Count successful polls instead of elapsed time, so that a storage outage does not use up
        # the wait. A live job cannot renew its lease during an outage.
        for _ in range(round(LEASE_SECONDS / interval)):
            time.sleep(interval)
            holder, lease = read_json(storage, HOLDER), read_json(storage, LEASE)
            if not holder:
                return
            if (holder, lease) != before:
                raise CheckpointError(self._in_use(holder))

    def _renew(self, released: threading.Event) -> None:
        self._renewed_at = time.monotonic()
        while not released.wait(RENEW_SECONDS):
            # A renewal that fails is tried again in the next round.
            with suppress(CheckpointError), no_retries():
                self._storage.write(LEASE, json.dumps({"renewal": secrets.token_hex(8)}).encode())
                self._renewed_at = time.monotonic()

    def _remove_files(self) -> None:
        # Ignore errors: if the store is down, the lease will expire anyway.
        with suppress(CheckpointError), no_retries():
            self.verify()
            self._storage.remove(LEASE)
            self._storage.remove(HOLDER)

    def _in_use(self, holder: dict[str, Any]) -> str:
        who = "another job"
        if holder.keys() >= {"process", "host", "since"}:
            who += f" (process {holder['process']} on {holder['host']}, since {holder['since']})"
        return f"{self._storage.url} is in use by {who}. Stop that job, or choose another run_dir."


def read_json(storage: Storage, path: str) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file is missing or holds anything else."""
    with suppress(CorruptCheckpointError, ValueError, RecursionError):
        content = json.loads(storage.read(path))
        if isinstance(content, dict):
            return content
    return {}


def _died_here(holder: dict[str, Any]) -> bool:
    """Whether the holder was a process on this host that no longer exists."""
    # Skip the check on Windows, where signal 0 sends Ctrl-C instead of testing for a process.
    if holder.get("host") != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(holder["process"], 0)
    except (OSError, KeyError, TypeError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False
