"""Checks and locks a run's folder. For an object store, keeps a local mirror of the logs."""

import re
import secrets
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from truestep.checkpoint.catalog import ROOT, committed_steps
from truestep.checkpoint.lock import HOLDER, PRIVATE, Lock, read_json
from truestep.checkpoint.storage import LocalStorage, Location, open_storage
from truestep.distributed.group import Group
from truestep.distributed.placement import job_id
from truestep.errors import CheckpointError, UsageError
from truestep.utils.messages import warn

LOG_FILES = ("config.yaml", "metrics.jsonl", "events.jsonl", "summary.json")
TRACKERS = "trackers"
LOG_FOLDERS = (TRACKERS, "media", "tensorboard", "wandb", "profile")
SHARING_DELAY = 10.0
"""Seconds that a network file system may take to show one host's file to another."""

_OLD_LOG = re.compile(r"metrics\.[0-9]+\.jsonl\Z")
_runs_of_job: Counter[str] = Counter()


class RunDirectory:
    """A run's folder. All ranks enter this context manager together, before any file is written."""

    def __init__(self, url: Location | None, world: Group) -> None:
        self._world = world
        self._location = url if url is not None else world.run_on_rank0(_new_folder_name)
        self.storage = open_storage(self._location)
        self.url = self.storage.url
        """The run's path or URL, without credentials."""
        self._lock: Lock | None = None
        self._mirror: tempfile.TemporaryDirectory[str] | None = None
        self._uploaded: dict[Path, tuple[int, int]] = {}
        """The size and modification time that each file of the mirror had when last uploaded."""

    @property
    def local(self) -> Path:
        """Where rank 0 writes logs: the run's folder, or its local mirror for an object store."""
        if isinstance(self.storage, LocalStorage):
            return self.storage.root
        if self._mirror is None:
            self._mirror = tempfile.TemporaryDirectory(prefix="truestep-")
        return Path(self._mirror.name)

    def __enter__(self) -> Self:
        self.storage.before_write, self.storage.failing_since = lambda: None, None
        with ExitStack() as on_failure:
            on_failure.callback(self._release)
            token = self._world.run_on_rank0(self._acquire)
            self._world.run_on_all(lambda: self._check_shared(token))
            on_failure.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if self._lock:
                self._lock.verify()
                self.push()
        except CheckpointError as error:
            if error_type is None:
                raise
            warn(str(error))
        finally:
            self._release()

    def confirm(self) -> None:
        """On rank 0, cheaply check the lock, and raise `LockLostError` if this job has lost it."""
        if self._lock:
            self._lock.verify_cheaply()

    def is_unreachable(self) -> bool:
        """Whether this rank's requests to the store are failing or getting no answer."""
        overdue = self._lock is not None and self._lock.renewal_is_overdue()
        return overdue or self.storage.failing_since is not None

    def sibling(self, suffix: str) -> "RunDirectory":
        """A `RunDirectory` at this one's path with `suffix` appended."""
        if isinstance(self.storage, LocalStorage):
            return RunDirectory(f"{self.storage.root}{suffix}", self._world)
        address, mark, query = str(self._location).partition("?")
        return RunDirectory(address.rstrip("/") + suffix + mark + query, self._world)

    def push(self) -> None:
        """On rank 0, upload the files of the mirror that have changed."""
        if self._mirror is None:
            return
        # Upload in reverse order, so that `trackers/` (which lists the steps sent) goes before
        # `tensorboard/`. After a kill, it then never lists steps that the event files lack.
        for path in sorted(self.local.rglob("*"), reverse=True):
            try:
                if path.is_file() and self._uploaded.get(path) != (version := _version(path)):
                    self.storage.write(path.relative_to(self.local).as_posix(), path.read_bytes())
                    self._uploaded[path] = version
            except FileNotFoundError:  # A tracker has just removed a temporary file.
                continue

    def _acquire(self) -> str:
        if isinstance(self.storage, LocalStorage):
            self.storage.run("read", "", self._check_file_types)
        if "run" not in self.storage.names(PRIVATE):
            self._check_nothing_is_overwritten()
            self.storage.write(f"{PRIVATE}/run", b"This folder holds a truestep run.\n")
        lock = Lock(self.storage)
        lock.acquire()
        self._lock, self.storage.before_write = lock, lock.verify
        if not isinstance(self.storage, LocalStorage):
            self._download_logs()
        return lock.token

    def _check_file_types(self) -> None:
        """Refuse symlinks and wrong file types. A planted link could redirect a write anywhere."""
        folders = [self.local / name for name in (ROOT, *LOG_FOLDERS)]
        files = [self.local / name for name in LOG_FILES]
        read_back = [*self.local.glob(f"{TRACKERS}/*"), *self.local.glob("media/*")]
        for path in [*folders, *files, *read_back]:
            if path.is_symlink():
                raise UsageError(
                    f"{path} is a link, and no link inside a run's folder is followed. "
                    "Remove it, or make the whole run_dir a link."
                )
        for path in (self.local, self.local / ROOT):
            if path.exists() and not path.is_dir():
                raise UsageError(f"{path} is a file. Choose another run_dir.")
        for path in files:
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a regular file. Choose another run_dir.")

    def _check_nothing_is_overwritten(self) -> None:
        taken = [name for name in self.storage.names() if name in LOG_FILES]
        if taken and not committed_steps(self.storage):
            raise UsageError(
                f"{self.url} is not a run's folder, and a run there would overwrite its "
                f"{' and '.join(taken)}. Choose another run_dir, such as {self.url}/run."
            )

    def _download_logs(self) -> None:
        for name in LOG_FILES:
            (self.local / name).unlink(missing_ok=True)
        # Also download old `metrics.N.jsonl` logs, so that `keep_old_log` picks an unused number.
        names = [name for name in self.storage.names() if name in LOG_FILES or _OLD_LOG.match(name)]
        for name in self.storage.names(TRACKERS):
            # Download only plain names, since an object's key may be any text, such as "..".
            if re.fullmatch(r"\w[\w.-]*", name):
                names.append(f"{TRACKERS}/{name}")
        for name in names:
            path = self.local / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(self.storage.read(name))
            self._uploaded[path] = _version(path)

    def _check_shared(self, token: str) -> None:
        """Check that this rank sees rank 0's folder, and can write to it."""
        if self._world.rank == 0:
            return
        storage, deadline = self.storage, time.monotonic() + SHARING_DELAY
        # Listing the folder makes NFS drop its cached view of it.
        while not storage.names(PRIVATE) or read_json(storage, HOLDER).get("token") != token:
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Rank {self._world.rank} on {socket.gethostname()} does not see the "
                    f"{self.url} that rank 0 writes to. Put run_dir on a file system that all "
                    "hosts share, or in an object store."
                )
            time.sleep(0.1)
        storage.before_write = Lock(storage, token).verify
        storage.write(f"{PRIVATE}/probe-{self._world.rank}")
        storage.remove(f"{PRIVATE}/probe-{self._world.rank}")

    def _release(self) -> None:
        # Leave `before_write` set, so it stops a writer thread that is still running, as after
        # Ctrl-C.
        lock, self._lock = self._lock, None
        if lock:
            lock.release()


def _new_folder_name() -> str:
    """The default run_dir. Under a scheduler it uses the job id, so a restart finds its run."""
    if (job := job_id()) is None:
        return f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    # Number the runs within a job. A restarted job creates them in the same order.
    _runs_of_job[job] += 1
    suffix = f"_{_runs_of_job[job]}" if _runs_of_job[job] > 1 else ""
    return f"runs/{re.sub(r'[^A-Za-z0-9_.-]', '-', job)}{suffix}"


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
