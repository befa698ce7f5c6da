"""A run's folder: found fit, locked, and for an object store mirrored on the local disk."""

import re
import secrets
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

from truestep.checkpoint.catalog import ROOT, committed_steps
from truestep.checkpoint.lock import PRIVATE, Lock, lock_for, read_holder
from truestep.checkpoint.storage import LocalStorage, Location, open_storage
from truestep.distributed.group import Group
from truestep.distributed.init import job_id
from truestep.errors import CheckpointError, UsageError
from truestep.utils.messages import warn

RUN_FILES = ("config.yaml", "metrics.jsonl", "events.jsonl", "summary.json")
TRACKERS = "trackers"
CLAIM = f"{PRIVATE}/run"
SHARING_DELAY = 10.0
"""Seconds that a network file system may take to show one host's file to another."""

_runs_of_job: Counter[str] = Counter()


class RunDirectory:
    """Entering is collective, and nothing is written before it."""

    def __init__(self, url: Location | None, world: Group) -> None:
        self._world = world
        self.storage = open_storage(url if url is not None else world.run_on_rank0(_new_folder))
        self.url = self.storage.url
        """Where the run is, without credentials."""
        self._lock: Lock | None = None
        self._mirror: tempfile.TemporaryDirectory[str] | None = None
        self._pushed: dict[Path, tuple[int, int]] = {}

    @property
    def local(self) -> Path:
        """Where rank 0 writes the run's logs: the folder itself, or the mirror of a URL."""
        if isinstance(self.storage, LocalStorage):
            return self.storage.root
        self._mirror = self._mirror or tempfile.TemporaryDirectory(prefix="truestep-")
        return Path(self._mirror.name)

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self._release)
            token = self._world.run_on_rank0(self._claim)
            self._world.run_on_all(lambda: self._check_shared(token))
            on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        try:
            if self._lock:
                self.push()
        except CheckpointError as error:
            if kind is None:
                raise
            warn(str(error))
        finally:
            self._release()

    def confirm(self) -> None:
        """On rank 0, raise if another job has taken the folder over."""
        if self._lock:
            self._lock.confirm()

    def push(self) -> None:
        """On rank 0, upload what has changed in the mirror."""
        if self._mirror is None:
            return
        self.confirm()
        # In reverse, so that the record of what TensorBoard was sent is no newer than its files.
        for path in sorted(self.local.rglob("*"), reverse=True):
            try:
                if path.is_file() and self._pushed.get(path) != (stamp := _stamp(path)):
                    self.storage.write(path.relative_to(self.local).as_posix(), path.read_bytes())
                    self._pushed[path] = stamp
            except FileNotFoundError:  # A tracker's temporary file.
                continue

    def _claim(self) -> str:
        claimed = self._check_fit()
        if not claimed:
            self.storage.write(CLAIM, b"This folder holds a truestep run.\n")
        lock = lock_for(self.storage)
        lock.acquire()
        self._lock = lock
        if not isinstance(self.storage, LocalStorage):
            self._pull()
        return lock.token

    def _check_fit(self) -> bool:
        """Refuse a folder in which a run would overwrite something. Tell if a run was here."""
        if isinstance(self.storage, LocalStorage):
            root = self.storage.root
            with self.storage.reporting("read", ""):
                for place in (root, root / ROOT):
                    if place.exists() and not place.is_dir():
                        raise UsageError(f"{place} is a file. Choose another run_dir.")
                if (root / ROOT).is_symlink():
                    raise UsageError(
                        f"{root / ROOT} is a link, and no link inside a run's folder is followed. "
                        "Put the whole run_dir where the checkpoints should go, or link to it."
                    )
        if "run" in self.storage.names(PRIVATE):
            return True
        taken = [name for name in self.storage.names() if name in RUN_FILES]
        if taken and not committed_steps(self.storage):
            raise UsageError(
                f"{self.url} is not a run's folder, and a run there would overwrite its "
                f"{' and '.join(taken)}. Choose another run_dir, such as {self.url}/run."
            )
        return False

    def _pull(self) -> None:
        present = self.storage.names()
        ledgers = [f"{TRACKERS}/{name}" for name in self.storage.names(TRACKERS)]
        for name in (*RUN_FILES, *ledgers):
            path = self.local / name
            path.unlink(missing_ok=True)
            if name in present or name in ledgers:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(self.storage.read(name))
                self._pushed[path] = _stamp(path)

    def _check_shared(self, token: str) -> None:
        if self._world.rank == 0:
            return
        deadline = time.monotonic() + SHARING_DELAY
        # Listing the folder makes NFS drop what it remembers of it.
        while not self.storage.names(PRIVATE) or read_holder(self.storage).get("token") != token:
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Rank {self._world.rank} on {socket.gethostname()} does not see the "
                    f"{self.url} that rank 0 writes to. Put run_dir on a file system that all "
                    "hosts share, or in an object store."
                )
            time.sleep(0.1)
        probe = f"{PRIVATE}/probe-{self._world.rank}"
        self.storage.write(probe)
        self.storage.remove(probe)

    def _release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()


def _new_folder() -> str:
    """Under a scheduler, the name is the job's, so that a restart finds its run again."""
    if (job := job_id()) is None:
        return f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    # One job may make several runs, and makes them in the same order each time.
    _runs_of_job[job] += 1
    suffix = f"_{_runs_of_job[job]}" if _runs_of_job[job] > 1 else ""
    return f"runs/{re.sub(r'[^A-Za-z0-9_.-]', '-', job)}{suffix}"


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
