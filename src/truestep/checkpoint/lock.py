"""Keeps a run's folder to one job at a time. A job that has died never blocks the next one.

The job names itself in `holder.json`. On a disk it also holds an `flock`, which ends with the
process. Where there is no `flock`, as in an object store, it holds a lease: it keeps rewriting a
file, and a second job watches whether that file changes, so no clocks need to agree.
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
    """Rank 0 acquires it. Other ranks pass rank 0's `token`, and only call `verify`."""

    def __init__(self, storage: Storage, token: str | None = None) -> None:
        self._storage = storage
        self.token = token or secrets.token_hex(8)
        self._cleanup = ExitStack()
        self._lost: str | None = None
        """Why the lock was lost. It stays lost even if the folder comes back."""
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
        """Like `verify`, with one `stat` on a disk and no request to an object store."""
        if self._lost is not None:  # The thread that renews a lease sets this.
            raise LockLostError(self._lost)
        if isinstance(self._storage, LocalStorage):
            file = None
            with suppress(OSError):
                status = (self._storage.root / HOLDER).stat()
                file = status.st_ino, status.st_mtime_ns
            if file is None or file != self._verified_file:
                self.verify()
                self._verified_file = file

    def renewal_is_overdue(self) -> bool:
        last = self._renewed_at
        return last is not None and time.monotonic() - last > 3 * RENEW_SECONDS

    def _take_flock(self, cleanup: ExitStack) -> bool:
        """Returns False if the storage has no `flock`."""
        if not isinstance(self._storage, LocalStorage):
            return False
        from filelock import FileLock

        # filelock's own fallback is a marker file, which would outlive a killed job.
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
        # Polls are counted, not seconds: during an outage a live job cannot renew its lease.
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
        # If the store is down, the lease runs out by itself.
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
    # Signal 0 only tests for a process on POSIX. On Windows it would send Ctrl-C.
    if holder.get("host") != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(holder["process"], 0)
    except (OSError, KeyError, TypeError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False
