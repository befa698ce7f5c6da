"""Files under one root, on a disk or in an object store, with the few operations that both have."""

import errno
import functools
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from truestep.errors import CheckpointError, TruestepError, UsageError
from truestep.utils.filesystems import require_client

CHUNK = 16 << 20
PARTIAL = ".partial"
Location = str | os.PathLike[str]
Content = bytes | Iterable[bytes | memoryview]

_CREDENTIALS = re.compile(r"(?<=://)[^/:]*(?::.*)?@|\?.*")


class CorruptCheckpointError(CheckpointError):
    """Content that is wrong, as opposed to content that cannot be reached just now."""


class Missing(CorruptCheckpointError):
    """A file that is not there."""


class Storage(ABC):
    """Paths are relative to the root. Every failure is a `CheckpointError` that names the file."""

    url: str
    """The root, without credentials."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What a folder holds. Nothing, if there is no such folder."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def read_into(self, path: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from a file that never changes."""

    @abstractmethod
    def write(self, path: str, content: Content = b"") -> None:
        """Create or replace a file, durably and all at once."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file durably, if it is there."""

    @abstractmethod
    def prune(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    @abstractmethod
    def move(self, folder: str, to: str) -> None: ...

    def show(self, path: str) -> str:
        return f"{self.url}/{path}".rstrip("/")

    @contextmanager
    def reporting(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except TruestepError:
            raise
        except Exception as error:  # Each store's client has exceptions of its own.
            if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise Missing(f"{self.show(path)} is missing") from None
            raise CheckpointError(
                f"Cannot {verb} {self.show(path)}: {self._explain(error)}."
            ) from None

    def _explain(self, error: Exception) -> str:
        return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"


class LocalStorage(Storage):
    """A folder. Unless told to, it follows no link, so nothing outside it is touched."""

    def __init__(self, root: Location, *, follow_links: bool = False) -> None:
        self.url = str(root)
        self.root = Path(os.path.realpath(Path(root).expanduser()))
        self._follow_links = follow_links
        # A file is read a tensor at a time, and checking its path costs more than a small read.
        self._located = functools.lru_cache(1024)(self._locate_file)

    def names(self, folder: str = "") -> list[str]:
        with suppress(Missing), self.reporting("read", folder):
            return sorted(entry.name for entry in self._locate(folder).iterdir())
        return []

    def size(self, path: str) -> int:
        with self.reporting("read", path):
            return self._locate_file(path).stat().st_size

    def read(self, path: str) -> bytes:
        with self.reporting("read", path):
            return self._locate_file(path).read_bytes()

    def read_into(self, path: str, start: int, buffer: memoryview) -> None:
        with self.reporting("read", path), self._located(path).open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise CorruptCheckpointError(f"{self.show(path)} is cut short")

    def write(self, path: str, content: Content = b"") -> None:
        with self.reporting("write", path):
            target = self._locate(path)
            _make_folder(target.parent)
            if content:
                _replace(target, [content] if isinstance(content, bytes) else content)
            else:
                target.write_bytes(b"")
            _sync_folder(target.parent)

    def remove(self, path: str) -> None:
        with self.reporting("remove", path), suppress(FileNotFoundError, NotADirectoryError):
            folder, _, name = path.rpartition("/")
            parent = self._locate(folder)
            (parent / name).unlink()
            _sync_folder(parent)

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            (self.root / folder).rmdir()

    def move(self, folder: str, to: str) -> None:
        with self.reporting("move", folder):
            (self.root / folder).rename(self._locate(to))

    def _locate(self, path: str) -> Path:
        place = self.root
        for part in filter(None, path.split("/")):
            place = place / part
            if not self._follow_links and (part == ".." or place.is_symlink()):
                raise CorruptCheckpointError(
                    f"{place} is a link, and no link inside a run's folder is followed"
                )
        return place

    def _locate_file(self, path: str) -> Path:
        place = self._locate(path)
        if not stat.S_ISREG(place.stat().st_mode):
            raise CorruptCheckpointError(f"{self.show(path)} is not a file")
        return place


class FsspecStorage(Storage):
    """A prefix in an object store, where a file appears whole or not at all."""

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        require_client(url)
        self.url = public(url).rstrip("/")
        self._secrets = re.findall(r"[^:@?&=]{4,}", ":".join(_CREDENTIALS.findall(url)))
        try:
            # Other processes write here, so no listing is remembered.
            self._files, root = url_to_fs(url, use_listings_cache=False)
        except Exception as error:
            raise UsageError(f"Cannot open {self.url}: {self._explain(error)}") from None
        self._root = root.rstrip("/")
        # Open files read ahead, so that many small tensors cost one request.
        self._open = functools.lru_cache(8)(self._open_file)

    def names(self, folder: str = "") -> list[str]:
        with suppress(Missing), self.reporting("read", folder):
            place = self._locate(folder)
            found = {path.rstrip("/") for path in self._files.ls(place, detail=False)}
            return sorted(path.rpartition("/")[2] for path in found - {place})
        return []

    def size(self, path: str) -> int:
        self._open.cache_clear()  # Every reader starts here, and must see the file as it is now.
        with self.reporting("read", path):
            return int(self._files.size(self._locate(path)))

    def read(self, path: str) -> bytes:
        with self.reporting("read", path):
            return bytes(self._files.cat_file(self._locate(path)))

    def read_into(self, path: str, start: int, buffer: memoryview) -> None:
        with self.reporting("read", path):
            file = self._open(path)
            file.seek(start)
            for part in _chunks(buffer):
                if file.readinto(part) != len(part):
                    raise OSError("the store sent less than was asked for")

    def write(self, path: str, content: Content = b"") -> None:
        with self.reporting("write", path):
            if isinstance(content, bytes):
                self._files.pipe_file(self._locate(path), content)
                return
            file = self._files.open(self._locate(path), "wb")
            try:
                for part in content:
                    for chunk in _chunks(memoryview(part)):
                        file.write(chunk)
                file.close()
            except BaseException:
                # Closing it would publish the part that was sent.
                with suppress(Exception):
                    file.closed = True
                    file.discard()
                raise

    def remove(self, path: str) -> None:
        with self.reporting("remove", path), suppress(FileNotFoundError):
            self._files.rm_file(self._locate(path))

    def prune(self, folder: str) -> None:
        """A folder here is only the common start of its files' names."""

    def move(self, folder: str, to: str) -> None:
        with self.reporting("move", folder):
            source, target = self._locate(folder), self._locate(to)
            paths = self._files.find(source)
            for path in paths:
                self._files.cp_file(path, target + path.removeprefix(source))
            for path in paths:
                self._files.rm_file(path)

    def _locate(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _open_file(self, path: str) -> Any:
        return self._files.open(self._locate(path), "rb", block_size=CHUNK // 4)

    def _explain(self, error: Exception) -> str:
        text = super()._explain(error)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def public(url: str) -> str:
    """A URL without its user, password and query."""
    return _CREDENTIALS.sub("", url) if "://" in url else url


def local_path(location: Location) -> Path | None:
    """The path that a location names, or None for a URL in some other store."""
    protocol, _, path = os.fspath(location).rpartition("://")
    return Path(path).expanduser() if protocol in ("", "file", "local") else None


def open_storage(location: Location) -> Storage:
    path = local_path(location)
    return FsspecStorage(str(location)) if path is None else LocalStorage(path)


def open_parent(location: Location, *, follow_links: bool = False) -> tuple[Storage, str]:
    """The folder that holds a location, and the location's name in it."""
    if (path := local_path(location)) is not None:
        path = path if follow_links else path.resolve()
        return LocalStorage(path.parent, follow_links=follow_links), path.name
    address, mark, query = str(location).partition("?")
    parent, _, name = address.rstrip("/").rpartition("/")
    return FsspecStorage(parent + mark + query), name


def _chunks(buffer: memoryview) -> Iterator[memoryview]:
    return (buffer[start : start + CHUNK] for start in range(0, len(buffer), CHUNK))


def _replace(target: Path, parts: Iterable[bytes | memoryview]) -> None:
    partial = target.with_name(target.name + PARTIAL)
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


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
        # Some file systems cannot sync a folder, and some folders cannot be read.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
