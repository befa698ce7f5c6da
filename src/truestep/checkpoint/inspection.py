"""Looking into a run from outside. This does not import torch."""

from dataclasses import dataclass, replace
from typing import Literal

from truestep.checkpoint import catalog
from truestep.checkpoint.manifest import File
from truestep.checkpoint.storage import (
    CorruptCheckpointError,
    Location,
    Storage,
    open_parent,
    open_storage,
)
from truestep.errors import UsageError


@dataclass(frozen=True)
class Row:
    """One checkpoint. What an unreadable manifest would have told is None."""

    path: str
    step: int | None
    size: int | None = None
    """Bytes of tensors, with the frozen ones that it shares."""
    score: float | None = None
    kind: Literal["full", "weights"] | None = None
    damage: str | None = None
    set_aside: bool = False

    @property
    def sound(self) -> bool:
        return self.damage is None


def inspect_run(path: Location) -> list[Row]:
    """List and verify a run's checkpoints, oldest first, or the one that `path` names."""
    storage = open_storage(path)
    if not catalog.is_run(storage):
        if not catalog.is_checkpoint(storage.names()):
            raise UsageError(f"There is no run at {storage.url}. Name the folder given as run_dir.")
        parent, folder = open_parent(path)
        return [_Inspector(parent).row(folder, None)]
    inspector, rows = _Inspector(storage), []
    for step in catalog.committed_steps(storage):
        row = inspector.row(folder := catalog.folder_of(step), step)
        if not row.sound and catalog.was_committed(storage, folder):
            # A live run may have cut it down to its weights meanwhile.
            row = inspector.row(folder, step)
        if row.sound or catalog.was_committed(storage, folder):
            rows.append(row)
    for folder, step in catalog.set_aside_folders(storage).items():
        rows.append(inspector.row(folder, step, set_aside=True))
    return sorted(rows, key=lambda row: (row.step, not row.set_aside))


class _Inspector:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._sound: set[tuple[str, File]] = set()
        """Checkpoints share frozen files, and each is hashed once."""

    def row(self, folder: str, step: int | None, *, set_aside: bool = False) -> Row:
        row = Row(self._storage.show(folder), step, set_aside=set_aside)
        try:
            manifest = catalog.read_manifest(self._storage, folder, step)
            files = manifest.files.values()
            size = sum(file.size for file in files)
            row = replace(
                row, step=manifest.step, size=size, score=manifest.score, kind=manifest.kind
            )
            unseen = [file for file in files if (file.path(folder), file) not in self._sound]
            catalog.verify(self._storage, folder, unseen)
            self._sound.update((file.path(folder), file) for file in unseen)
        except CorruptCheckpointError as damage:
            return replace(row, damage=str(damage))
        return row
