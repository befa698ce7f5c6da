"""The `checkpoints` folder: finding, verifying, committing and deleting checkpoints.

A marker file, `.unfinished`, is written to a step's folder before any change, and removed after it.
In a marked folder, files that the manifest does not list are leftovers and can be deleted, so a
kill at any point is safe. A folder with tensor files but no marker and no manifest is a damaged
checkpoint.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from truestep.checkpoint.lock import PRIVATE
from truestep.checkpoint.manifest import MANIFEST, TENSOR_FILE, File, Manifest, Mode, read_manifest
from truestep.checkpoint.storage import CHUNK, PARTIAL, CorruptCheckpointError, Storage
from truestep.utils.messages import warn

if TYPE_CHECKING:
    from truestep.config import CheckpointConfig

ROOT = "checkpoints"
FROZEN = f"{ROOT}/frozen"
MARKER = ".unfinished"

_STEP = re.compile(r"step_([0-9]{6}|[1-9][0-9]{6,17})")
_QUARANTINED = re.compile(r"damaged_step_([0-9]{6,18})(-[0-9]+)?")
_TENSORS = re.compile(TENSOR_FILE)
_DELETABLE = re.compile(f"{TENSOR_FILE}({re.escape(PARTIAL)})?|{re.escape(MANIFEST + PARTIAL)}")


class Record(NamedTuple):
    """What retention needs to know about a checkpoint."""

    step: int
    score: float | None
    mode: Mode
    resumable: bool = True

    @classmethod
    def of(cls, manifest: Manifest) -> "Record":
        return cls(manifest.step, manifest.score, manifest.mode, manifest.kind == "full")


def rank_by_score(records: Iterable[Record], mode: Mode) -> list[int]:
    """The steps that have a score, best first. Of two equal scores, the earlier step wins."""
    sign = 1 if mode == "min" else -1
    scored = [(sign * r.score, r.step) for r in records if r.score is not None and r.mode == mode]
    return [step for _, step in sorted(scored)]


def best_count(settings: "CheckpointConfig") -> int:
    return max(settings.keep_best, 1 if settings.only_improved else 0)


def _steps_to_keep(
    records: Iterable[Record], settings: "CheckpointConfig"
) -> tuple[set[int], set[int]]:
    """The steps to keep in full, and the steps of which only the weights are kept."""
    history = sorted(records)
    newest = history[-1]
    ranking = rank_by_score(history, newest.mode)
    if settings.only_improved:
        # Find the steps that set a new best score: those that came before every better step.
        improved: list[int] = []
        for step in ranking:
            if not improved or step < improved[-1]:
                improved.append(step)
        history = [record for record in history if record.step in improved]
    last = [record.step for record in history if record.resumable][-settings.keep_last :]
    full = {newest.step, *last, *ranking[: best_count(settings)]}
    older = [record.step for record in reversed(history) if record.step not in full]
    return full, set(older[: settings.keep_weights])


def folder_of(step: int) -> str:
    return f"{ROOT}/step_{step:06d}"


def committed_steps(storage: Storage) -> list[int]:
    """The steps whose save finished, newest first. They may have been damaged since."""
    return [step for step in _steps(storage) if was_committed(storage, folder_of(step))]


def was_committed(storage: Storage, folder: str) -> bool:
    try:
        return is_checkpoint(storage.names(folder))
    except CorruptCheckpointError:  # A symlink. Loading it will report that as damage.
        return True


def is_checkpoint(names: list[str]) -> bool:
    """Whether a folder with these files has, or once had, a manifest."""
    return MANIFEST in names or (MARKER not in names and any(map(_TENSORS.fullmatch, names)))


def is_run(storage: Storage) -> bool:
    return PRIVATE in storage.names() or bool(_steps(storage))


def quarantined_folders(storage: Storage) -> dict[str, int]:
    """The folders that damaged checkpoints were moved to, each with its step."""
    matches = filter(None, map(_QUARANTINED.fullmatch, storage.names(ROOT)))
    return {f"{ROOT}/{match[0]}": int(match[1]) for match in matches}


def verify(storage: Storage, folder: str, files: Iterable[File]) -> None:
    """Check each file's size and hash."""
    for file in files:
        path = file.path(folder)
        if (size := storage.size(path)) != file.size:
            where = storage.url_of(path)
            raise CorruptCheckpointError(f"{where} has {size:,} bytes, not {file.size:,}")
        digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, CHUNK // 4)))
        for start in range(0, size, CHUNK // 4):
            part = buffer[: size - start]
            storage.read_into(path, start, part)
            digest.update(part)
        if digest.hexdigest() != file.xxh3:
            raise CorruptCheckpointError(f"{storage.url_of(path)} does not match its hash")


class Catalog:
    """Rank 0's view of a run's checkpoints. Every change to them goes through it."""

    def __init__(self, storage: Storage, settings: "CheckpointConfig") -> None:
        self._storage, self._settings = storage, settings
        self.records: dict[int, Record] = {}
        """The checkpoints with a readable manifest, by step. Retention deletes only these."""
        self._listed: dict[str, set[str] | None] = {}
        """The file names that each folder's manifest lists, or None if it cannot be read."""
        self._marked: set[int] = set()
        """The steps whose folder holds the marker file."""
        for step in _steps(storage):
            names = self._names(folder_of(step))
            # Treat an empty folder as marked. A kill leaves one if it comes just before the marker
            # is written, or just after it is removed.
            if MARKER in names or not names:
                self._marked.add(step)
            self._load(folder_of(step), step)
        for folder in quarantined_folders(storage):
            self._load(folder, None)

    def resumable_steps(self) -> list[int] | None:
        """The steps to try resuming from, newest first, or None if this is a new run."""
        steps, records = committed_steps(self._storage), self.records
        if not steps and not quarantined_folders(self._storage):
            return None
        return [step for step in steps if step not in records or records[step].resumable]

    def recover(self, resumed: int, damaged: Mapping[int, Exception]) -> dict[int, Record]:
        """Quarantine damaged checkpoints, finish a killed job's clean-up, and list what is left."""
        for step, damage in damaged.items():
            warn(
                f"The checkpoint of step {step} is damaged: {damage}. It is now in "
                f"{self._quarantine(step)}, and the run goes on from step {resumed}."
            )
        # A committed checkpoint that is still marked means the last job died before finishing
        # retention.
        if self._marked & self.records.keys():
            self.apply_retention(resumed)
        self.delete_leftovers()
        return dict(self.records)

    def mark(self, step: int) -> None:
        self._marked.add(step)
        self._storage.write(f"{folder_of(step)}/{MARKER}")

    def commit(self, manifest: Manifest) -> None:
        folder, data = folder_of(manifest.step), manifest.dump()
        # Protect all files from deletion until the write returns, since a write that raises may
        # still have stored the manifest.
        self._listed[folder] = None
        self._storage.write(f"{folder}/{MANIFEST}", data)
        self._listed[folder] = {file.name for file in manifest.files.values()}
        self.records[manifest.step] = Record.of(manifest)

    def apply_retention(self, newest: int) -> None:
        """Delete older checkpoints, or reduce them to their weights, as the settings say."""
        records = [record for record in self.records.values() if record.step <= newest]
        full, weights = _steps_to_keep(records, self._settings)
        for step, _, _, resumable in records:
            if step not in full and step not in weights:
                self.mark(step)
                self._storage.remove(f"{folder_of(step)}/{MANIFEST}")
                self._forget(step)
            elif step in weights and resumable and (manifest := self._load(folder_of(step), step)):
                self.mark(step)
                self.commit(manifest.weights_only())
        self.delete_leftovers()

    def delete_leftovers(self) -> None:
        """Delete the files that no manifest lists, and then the markers."""
        # Keep all frozen files if any manifest is unreadable, since that manifest may list them.
        if self._marked and None not in self._listed.values():
            self._clear(FROZEN, {name for names in self._listed.values() for name in names or ()})
            self._storage.remove_if_empty(FROZEN)
        for step in sorted(self._marked):
            folder = folder_of(step)
            if (listed := self._listed.get(folder, set())) is not None:
                self._clear(folder, listed)
                self._storage.remove(f"{folder}/{MARKER}")
                self._storage.remove_if_empty(folder)
            self._marked.remove(step)

    def _quarantine(self, step: int) -> str:
        """Move a damaged checkpoint out of the way, and return where it now is."""
        taken = quarantined_folders(self._storage)
        folder, number = f"{ROOT}/damaged_step_{step:06d}", 1
        while folder in taken:
            number += 1
            folder = f"{ROOT}/damaged_step_{step:06d}-{number}"
        self._storage.move(folder_of(step), folder)
        self._listed[folder] = self._listed.get(folder_of(step))
        self._forget(step)
        self._marked.discard(step)
        return self._storage.url_of(folder)

    def _load(self, folder: str, step: int | None) -> Manifest | None:
        """Read a manifest into the catalog. `step` is None for a quarantined checkpoint."""
        try:
            manifest = read_manifest(self._storage, folder, step)
        except CorruptCheckpointError:
            if step is not None:
                self._forget(step)
            if was_committed(self._storage, folder):
                self._listed[folder] = None
            return None
        self._listed[folder] = {file.name for file in manifest.files.values()}
        if step is not None:
            self.records[step] = Record.of(manifest)
        return manifest

    def _forget(self, step: int) -> None:
        self.records.pop(step, None)
        self._listed.pop(folder_of(step), None)

    def _names(self, folder: str) -> list[str]:
        try:
            return self._storage.names(folder)
        except CorruptCheckpointError:  # A symlink, which is never followed.
            return []

    def _clear(self, folder: str, keep: set[str]) -> None:
        for name in self._names(folder):
            if name not in keep and _DELETABLE.fullmatch(name):
                self._storage.remove(f"{folder}/{name}")


def _steps(storage: Storage) -> list[int]:
    matches = filter(None, map(_STEP.fullmatch, storage.names(ROOT)))
    return sorted((int(match[1]) for match in matches), reverse=True)
