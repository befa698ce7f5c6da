"""Reading and writing files under one root, on a disk or in an object store."""

import errno
import functools
import os
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

from truestep.distributed.heartbeat import report_progress
from truestep.errors import CheckpointError, TruestepError, UsageError
from truestep.utils.credentials import public_url, scrub
from truestep.utils.filesystems import open_filesystem
from truestep.utils.messages import warn

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])
Location = str | os.PathLike[str]
Content = bytes | Callable[[], Iterable[bytes | memoryview]]
"""A file's bytes, or a function that gives them in parts and is called again on a retry."""

PARTIAL = ".partial"
CHUNK = 16 << 20
RETRY_DELAY = 2.0

_may_retry = ContextVar("may_retry", default=True)


class CorruptCheckpointError(CheckpointError):
    """A file's content is wrong. A file that merely cannot be read is a `CheckpointError`."""


class MissingFileError(CorruptCheckpointError):
    """A file does not exist."""


@contextmanager
def no_retries() -> Iterator[None]:
    """Make this thread's storage operations raise their first error."""
    token = _may_retry.set(False)
    try:
        yield
    finally:
        _may_retry.reset(token)


def _operation(verb: str) -> Callable[[Method], Method]:
    """Make a method go through `Storage.run`. `verb` is for messages: "Cannot read ..."."""

    def decorate(method: Method) -> Method:
        def run(storage: "Storage", path: str, *arguments: Any) -> Any:
            return storage.run(verb, path, lambda: method(storage, path, *arguments))

        return cast(Method, run)

    return decorate


class Storage(ABC):
    """Paths are relative to the root. Every failure is a `CheckpointError` that names the file."""

    retry_seconds: float
    """How long an operation is retried while its errors look temporary."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.before_write: Callable[[], None] = lambda: None
        """Called before each attempt to change a file. It raises to forbid the change."""
        self.failing_since: float | None = None
        """When the present outage began, or None if the last operation succeeded."""

    def url_of(self, path: str) -> str:
        return f"{self.url}/{path}".rstrip("/")

    def names(self, folder: str = "") -> list[str]:
        """The sorted names in a folder. A missing folder has none."""
        with suppress(MissingFileError):
            return sorted(self.run("read", folder, lambda: self._list(folder)))
        return []

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def read_into(self, path: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from offset `start` of a file that never changes."""

    @abstractmethod
    def write(self, path: str, content: Content = b"") -> None:
        """Create or replace a file, atomically and durably. With no content, it is empty."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file if it exists."""

    @abstractmethod
    def move(self, folder: str, to: str) -> None: ...

    def remove_if_empty(self, folder: str) -> None:  # noqa: B027
        """Object stores have no empty folders, so by default there is nothing to do."""

    def run(self, verb: str, path: str, operation: Callable[[], T]) -> T:
        """Run an operation, retry it after temporary errors, and translate any other error."""
        first_failure = None
        while True:
            try:
                if verb != "read":
                    self.before_write()
                result = operation()
                break
            except TruestepError:
                raise
            except Exception as error:  # Each store's client has exception types of its own.
                if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                    self.failing_since = None
                    raise MissingFileError(f"{self.url_of(path)} is missing") from None
                message = f"Cannot {verb} {self.url_of(path)}: {self._explain(error)}."
                if not _may_retry.get() or not self._is_temporary(error):
                    raise CheckpointError(message) from None
            if first_failure is None and self.failing_since is None:
                warn(f"{message} Retrying for up to {self.retry_seconds:g} s.", any_rank=True)
            # The time limit is for the whole outage, so after it each operation fails at once.
            first_failure = first_failure or self.failing_since or time.monotonic()
            self.failing_since = first_failure
            if time.monotonic() - first_failure > self.retry_seconds:
                raise CheckpointError(message)
            report_progress()
            time.sleep(RETRY_DELAY)
        self.failing_since = None
        report_progress()
        return result

    def _explain(self, error: Exception) -> str:
        return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"

    @abstractmethod
    def _is_temporary(self, error: Exception) -> bool: ...

    @abstractmethod
    def _list(self, folder: str) -> list[str]: ...


class LocalStorage(Storage):
    """A folder on a disk. Symlinks in it are refused, so that nothing outside it is touched."""

    retry_seconds = 60

    def __init__(self, root: Location, *, follow_links: bool = False) -> None:
        super().__init__(str(root))
        self.root = Path(os.path.realpath(Path(root).expanduser()))
        self._follow_links = follow_links
        # A file is read one tensor at a time, and checking its path costs more than a small read.
        self._cached_file = functools.lru_cache(1024)(self._regular_file)

    def remove_if_empty(self, folder: str) -> None:
        self.before_write()
        with suppress(OSError):
            (self.root / folder).rmdir()

    def _is_temporary(self, error: Exception) -> bool:
        # Windows refuses to replace or remove a file that another program has open, with
        # ERROR_ACCESS_DENIED or ERROR_SHARING_VIOLATION.
        return getattr(error, "winerror", None) in (5, 32)

    def _list(self, folder: str) -> list[str]:
        return [entry.name for entry in self._resolve(folder).iterdir()]

    @_operation("read")
    def size(self, path: str) -> int:
        return self._regular_file(path).stat().st_size

    @_operation("read")
    def read(self, path: str) -> bytes:
        return self._regular_file(path).read_bytes()

    @_operation("read")
    def read_into(self, path: str, start: int, buffer: memoryview) -> None:
        with self._cached_file(path).open("rb") as file:
            file.seek(start)
            for chunk in chunks(buffer):
                if file.readinto(chunk) != len(chunk):
                    raise CorruptCheckpointError(f"{self.url_of(path)} is cut short")

    @_operation("write")
    def write(self, path: str, content: Content = b"") -> None:
        target = self._resolve(path)
        _make_folder(target.parent)
        if content:
            self._replace(target, content)
        else:
            target.touch()
        _sync_folder(target.parent)

    @_operation("remove")
    def remove(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        with suppress(FileNotFoundError, NotADirectoryError):
            (self._resolve(folder) / name).unlink()
            _sync_folder(self.root / folder)

    @_operation("move")
    def move(self, folder: str, to: str) -> None:
        (self.root / folder).rename(self._resolve(to))

    def _replace(self, target: Path, content: Content) -> None:
        partial = target.with_name(target.name + PARTIAL)
        partial.unlink(missing_ok=True)
        try:
            with partial.open("xb") as file:
                for count, chunk in enumerate(_chunks_of(content), start=1):
                    file.write(chunk)
                    if count % 256 == 0:  # One sync of a huge file could outlast the watchdog.
                        os.fsync(file.fileno())
                file.flush()
                os.fsync(file.fileno())
            self.before_write()  # The folder may have changed hands during a long write.
            partial.replace(target)
        except BaseException:
            self.before_write()
            partial.unlink(missing_ok=True)
            raise

    def _resolve(self, path: str) -> Path:
        resolved = self.root
        for part in filter(None, path.split("/")):
            resolved = resolved / part
            if not self._follow_links and (part == ".." or resolved.is_symlink()):
                raise CorruptCheckpointError(
                    f"{resolved} is a link, and no link inside a run's folder is followed"
                )
        return resolved

    def _regular_file(self, path: str) -> Path:
        resolved = self._resolve(path)
        if not stat.S_ISREG(resolved.stat().st_mode):
            raise CorruptCheckpointError(f"{self.url_of(path)} is not a file")
        return resolved


class FsspecStorage(Storage):
    """A prefix in an object store, where an upload appears whole or not at all."""

    retry_seconds = 900

    def __init__(self, url: str) -> None:
        super().__init__(public_url(url).rstrip("/"))
        self._full_url = url
        try:
            # Other processes write here too, so listings must not be cached.
            self._fs, root = open_filesystem(url, use_listings_cache=False)
        except Exception as error:
            raise UsageError(f"Cannot open {self.url}: {self._explain(error)}") from None
        self._root = root.rstrip("/")
        # Open files read ahead, so that many small tensors cost one request.
        self._cached_file = functools.lru_cache(8)(self._open)

    def _is_temporary(self, error: Exception) -> bool:
        """Clients have too many network errors to list, so the permanent ones are listed."""
        if isinstance(error, OSError):
            refused = isinstance(error, FileNotFoundError | FileExistsError | PermissionError)
            return not refused and error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOSPC)
        if type(error).__name__ in ("NoCredentialsError", "ParamValidationError"):  # botocore's
            return False
        return not isinstance(error, ValueError | TypeError | NotImplementedError)

    def _list(self, folder: str) -> list[str]:
        prefix = self._resolve(folder)
        paths = {path.rstrip("/") for path in self._fs.ls(prefix, detail=False)}
        return [path.rpartition("/")[2] for path in paths - {prefix}]

    @_operation("read")
    def size(self, path: str) -> int:
        # A reader starts by asking for the size, so this is where stale open files are dropped.
        self._cached_file.cache_clear()
        return int(self._fs.size(self._resolve(path)))

    @_operation("read")
    def read(self, path: str) -> bytes:
        return bytes(self._fs.cat_file(self._resolve(path)))

    @_operation("read")
    def read_into(self, path: str, start: int, buffer: memoryview) -> None:
        file = self._cached_file(path)
        file.seek(start)
        for chunk in chunks(buffer):
            if file.readinto(chunk) != len(chunk):
                self._cached_file.cache_clear()
                raise OSError("the store sent less than was asked for")

    @_operation("write")
    def write(self, path: str, content: Content = b"") -> None:
        if isinstance(content, bytes):
            self._fs.pipe_file(self._resolve(path), content)
            return
        file = self._fs.open(self._resolve(path), "wb")
        try:
            for chunk in _chunks_of(content):
                file.write(chunk)
            self.before_write()  # The folder may have changed hands during a long upload.
            file.close()
        except BaseException:
            # Closing the file would publish the part that was sent.
            with suppress(Exception):
                file.closed = True
                file.discard()
            raise

    @_operation("remove")
    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._resolve(path))

    @_operation("move")
    def move(self, folder: str, to: str) -> None:
        source, target = self._resolve(folder), self._resolve(to)
        paths = self._fs.find(source)
        for path in paths:
            self._fs.cp_file(path, target + path.removeprefix(source))
            report_progress()
        for path in paths:
            self._fs.rm_file(path)

    def _resolve(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _open(self, path: str) -> Any:
        return self._fs.open(self._resolve(path), "rb", block_size=CHUNK // 4)

    def _explain(self, error: Exception) -> str:
        return scrub(super()._explain(error), url=self._full_url)


def local_path(location: Location) -> Path | None:
    """The path that a location names, or None for a URL in an object store."""
    protocol, _, path = os.fspath(location).rpartition("://")
    return Path(path).expanduser() if protocol in ("", "file", "local") else None


def open_storage(location: Location, *, follow_links: bool = False) -> Storage:
    if (path := local_path(location)) is None:
        return FsspecStorage(str(location))
    return LocalStorage(path, follow_links=follow_links)


def open_parent(location: Location, *, follow_links: bool = False) -> tuple[Storage, str]:
    """The folder that contains a location, and the location's name in it."""
    if (path := local_path(location)) is not None:
        path = path if follow_links else path.resolve()
        return LocalStorage(path.parent, follow_links=follow_links), path.name
    address, mark, query = str(location).partition("?")
    parent, _, name = address.rstrip("/").rpartition("/")
    return FsspecStorage(parent + mark + query), name


def chunks(data: bytes | memoryview) -> Iterator[memoryview]:
    """Split a buffer, and tell the watchdog each time that the caller has finished with a chunk."""
    for start in range(0, len(data), CHUNK):
        yield memoryview(data)[start : start + CHUNK]
        report_progress()


def _chunks_of(content: Content) -> Iterator[memoryview]:
    for part in [content] if isinstance(content, bytes) else content():
        yield from chunks(part)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some file systems cannot sync one.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
