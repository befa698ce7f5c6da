"""The `checkpoints` folder: finding and verifying checkpoints, and changing them safely.

A step's folder is changed only while it holds a marker. The manifest is then the whole truth:
files that it does not list are leftovers, and with no manifest they all are. So a kill at any
point is harmless, and tensors with neither manifest nor marker are known to have lost theirs.
"""

import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import xxhash

from truestep.checkpoint import retention
from truestep.checkpoint.lock import PRIVATE
from truestep.checkpoint.manifest import (
    MANIFEST,
    MAX_BYTES,
    TENSOR_FILE,
    File,
    Manifest,
    dump,
    parse,
)
from truestep.checkpoint.retention import Record
from truestep.checkpoint.storage import CHUNK, PARTIAL, CorruptCheckpointError, Missing, Storage

if TYPE_CHECKING:
    from truestep.config import CheckpointConfig

ROOT = "checkpoints"
FROZEN = f"{ROOT}/frozen"
MARKER = ".unfinished"

_STEP = re.compile(r"step_([0-9]{6}|[1-9][0-9]{6,17})")
_SET_ASIDE = re.compile(r"damaged_step_([0-9]{6,18})(-[0-9]+)?")
_TENSORS = re.compile(TENSOR_FILE)
_PARTIALS = re.compile(f"({TENSOR_FILE}|{re.escape(MANIFEST)}){PARTIAL}")


def folder_of(step: int) -> str:
    return f"{ROOT}/step_{step:06d}"


def committed_steps(storage: Storage) -> list[int]:
    """The steps whose save was finished, sound or not, newest first."""
    return [step for step in _steps(storage) if was_committed(storage, folder_of(step))]


def was_committed(storage: Storage, folder: str) -> bool:
    try:
        names = storage.names(folder)
    except CorruptCheckpointError:
        return True
    return is_checkpoint(names)


def is_checkpoint(names: list[str]) -> bool:
    """Whether a folder with these files has, or once had, a manifest."""
    return MANIFEST in names or (MARKER not in names and any(map(_TENSORS.fullmatch, names)))


def is_run(storage: Storage) -> bool:
    return PRIVATE in storage.names() or bool(_steps(storage))


def set_aside_folders(storage: Storage) -> dict[str, int]:
    """The folders of checkpoints that were found damaged, with their steps."""
    matches = filter(None, map(_SET_ASIDE.fullmatch, storage.names(ROOT)))
    return {f"{ROOT}/{match[0]}": int(match[1]) for match in matches}


def read_manifest(storage: Storage, folder: str, step: int | None = None) -> Manifest:
    path = f"{folder}/{MANIFEST}"
    if storage.size(path) > MAX_BYTES:
        raise CorruptCheckpointError(f"{storage.show(path)} is larger than {MAX_BYTES >> 20} MiB")
    manifest = parse(storage.read(path), storage.show(path))
    if step not in (None, manifest.step):
        raise CorruptCheckpointError(f"{storage.show(path)} is that of step {manifest.step}")
    return manifest


def verify(storage: Storage, folder: str, files: Iterable[File]) -> None:
    for file in files:
        path = file.path(folder)
        if (size := storage.size(path)) != file.size:
            raise CorruptCheckpointError(
                f"{storage.show(path)} has {size:,} bytes, not {file.size:,}"
            )
        digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, CHUNK // 4)))
        for start in range(0, size, CHUNK // 4):
            part = buffer[: size - start]
            storage.read_into(path, start, part)
            digest.update(part)
        if digest.hexdigest() != file.xxh3:
            raise CorruptCheckpointError(f"{storage.show(path)} does not match its hash")


def record_of(manifest: Manifest) -> Record:
    return Record(manifest.step, manifest.score, manifest.mode, manifest.kind == "full")


class Catalog:
    """Makes every change to a run's checkpoints, for the one process that holds its lock."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.records: dict[int, Record] = {}
        """The checkpoints whose manifest can be read. No other is ever removed."""
        self._files: dict[str, set[str] | None] = {}
        """The files that each folder's manifest lists, or None if it cannot be read."""
        self._marked: set[int] = set()
        for step in _steps(storage):
            names = self._names(folder_of(step))
            # An empty folder is that of a change killed just before or just after its marker.
            if MARKER in names or not names:
                self._marked.add(step)
            self._read(folder_of(step), step)
        for folder in set_aside_folders(storage):
            self._read(folder, None)

    @property
    def interrupted(self) -> bool:
        """Whether a change to a committed checkpoint, or the retention after it, is unfinished."""
        return not self._marked.isdisjoint(self.records)

    def mark(self, step: int) -> None:
        self._marked.add(step)
        self._storage.write(f"{folder_of(step)}/{MARKER}")

    def commit(self, manifest: Manifest) -> None:
        folder = folder_of(manifest.step)
        data = dump(manifest)
        # A store may report a failure and yet have taken the file.
        self._files[folder] = None
        self._storage.write(f"{folder}/{MANIFEST}", data)
        self._files[folder] = {file.name for file in manifest.files.values()}
        self.records[manifest.step] = record_of(manifest)

    def retain(self, newest: int, settings: "CheckpointConfig") -> None:
        """Uncommit what the settings do not keep. `sweep` then frees the space."""
        records = [record for record in self.records.values() if record.step <= newest]
        whole, weights = retention.choose(records, settings)
        for step, _, _, resumable in records:
            if step not in whole and step not in weights:
                self.mark(step)
                self._storage.remove(f"{folder_of(step)}/{MANIFEST}")
                self._forget(step)
            elif step in weights and resumable and (manifest := self._read(folder_of(step), step)):
                self.mark(step)
                self.commit(manifest.weights_alone())

    def sweep(self) -> None:
        """Clear the leftovers of finished, failed and killed changes."""
        if self._marked and None not in self._files.values():
            self._clear(FROZEN, {name for names in self._files.values() for name in names or ()})
            self._storage.prune(FROZEN)
        for step in sorted(self._marked):
            folder = folder_of(step)
            if (listed := self._files.get(folder, set())) is not None:
                self._clear(folder, listed)
                self._storage.remove(f"{folder}/{MARKER}")
                self._storage.prune(folder)
            self._marked.remove(step)

    def set_aside(self, step: int) -> str:
        taken = set_aside_folders(self._storage)
        base = f"{ROOT}/damaged_step_{step:06d}"
        choices = itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2)))
        folder = next(choice for choice in choices if choice not in taken)
        self._storage.move(folder_of(step), folder)
        self._files[folder] = self._files.get(folder_of(step))
        self._forget(step)
        self._marked.discard(step)
        return self._storage.show(folder)

    def _read(self, folder: str, step: int | None) -> Manifest | None:
        try:
            manifest = read_manifest(self._storage, folder, step)
        except CorruptCheckpointError as damage:
            if step is not None:
                self._forget(step)
            if not isinstance(damage, Missing) or was_committed(self._storage, folder):
                self._files[folder] = None
            return None
        self._files[folder] = {file.name for file in manifest.files.values()}
        if step is not None:
            self.records[step] = record_of(manifest)
        return manifest

    def _forget(self, step: int) -> None:
        self.records.pop(step, None)
        self._files.pop(folder_of(step), None)

    def _names(self, folder: str) -> list[str]:
        try:
            return self._storage.names(folder)
        except CorruptCheckpointError:
            return []

    def _clear(self, folder: str, keep: set[str]) -> None:
        for name in self._names(folder):
            if name not in keep and (_TENSORS.fullmatch(name) or _PARTIALS.fullmatch(name)):
                self._storage.remove(f"{folder}/{name}")


def _steps(storage: Storage) -> list[int]:
    matches = filter(None, map(_STEP.fullmatch, storage.names(ROOT)))
    return sorted((int(match[1]) for match in matches), reverse=True)
