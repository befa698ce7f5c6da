"""Turning a snapshot into a committed checkpoint. This runs behind the training steps."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from truestep.checkpoint import serialization as tree
from truestep.checkpoint.catalog import Catalog, folder_of
from truestep.checkpoint.exchange import gather_distinct
from truestep.checkpoint.manifest import File, Manifest
from truestep.checkpoint.plan import file_key
from truestep.checkpoint.retention import Record
from truestep.checkpoint.run_dir import RunDirectory
from truestep.checkpoint.snapshot import Snapshot
from truestep.checkpoint.storage import Missing
from truestep.config import CheckpointConfig
from truestep.distributed.group import Group
from truestep.errors import CheckpointError, TruestepError

T = TypeVar("T")


class Writer:
    """`ranks` must be a channel of its own, since the training thread uses the others."""

    def __init__(self, folder: RunDirectory, settings: CheckpointConfig, ranks: Group) -> None:
        self._folder, self._settings, self._ranks = folder, settings, ranks
        self._storage = folder.storage
        self._frozen: File | None = None
        self.sound: frozenset[str] = frozenset()
        """Files that were just written or verified. A name tells the content, so these stay."""

    @functools.cached_property
    def catalog(self) -> Catalog:
        """Used on rank 0 alone."""
        return Catalog(self._storage)

    def write(self, record: Record, snapshot: Snapshot) -> None:
        """Collective. Whatever fails on any rank is raised by all."""
        try:
            self._first(lambda: self._begin(record.step))
            files = self._each(lambda: self._write_files(record.step, snapshot))
            states = [state for state, _ in gather_distinct(self._ranks, snapshot.state)]
            manifest = Manifest(
                step=record.step,
                kind="full",
                score=record.score,
                mode=record.mode,
                files={key: file for of_rank in files for key, file in of_rank.items()},
                layouts=snapshot.plan.layouts,
                tensors=snapshot.plan.tensors,
                state=functools.reduce(tree.merge, states),
            )
            self._first(lambda: self._commit(manifest))
        except TruestepError as error:
            self._clear_up()
            raise CheckpointError(
                f"Step {record.step} was not saved. {error} Older checkpoints are untouched."
            ) from error
        self.sound = frozenset(f.path(folder_of(record.step)) for f in manifest.files.values())
        self._first(lambda: self.tidy(record.step))

    def tidy(self, newest: int) -> None:
        self.catalog.retain(newest, self._settings)
        self.catalog.sweep()

    def _begin(self, step: int) -> None:
        self._folder.confirm()
        self.catalog.mark(step)

    def _write_files(self, step: int, snapshot: Snapshot) -> dict[str, File]:
        snapshot.wait()
        files = {}
        # Popping frees the frozen tensors' copy as soon as it is written.
        while snapshot.images:
            image = snapshot.images.pop()
            files[image.key] = file = image.describe()
            if not self._is_there(file, step):
                self._storage.write(file.path(folder_of(step)), [image.header, image.data])
        if "frozen" in snapshot.plan.share:
            key = file_key("frozen", self._ranks.rank)
            if key not in files and self._frozen:
                if not self._is_there(self._frozen, step):
                    raise CheckpointError(f"The run's file {self._frozen.name} is gone or cut.")
                files[key] = self._frozen
            self._frozen = files[key]
        return files

    def _is_there(self, file: File, step: int) -> bool:
        path = file.path(folder_of(step))
        with suppress(Missing):
            return path in self.sound and self._storage.size(path) == file.size
        return False

    def _commit(self, manifest: Manifest) -> None:
        # A checkpoint records how long the logs are, so they must get there first.
        self._folder.push()
        self._folder.confirm()
        self.catalog.commit(manifest)

    def _clear_up(self) -> None:
        """Give back the space that a failed save took, going by what really is in the folder."""
        if self._ranks.rank == 0:
            vars(self).pop("catalog", None)
            with suppress(CheckpointError):
                self._folder.confirm()
                self.catalog.sweep()

    def _each(self, work: Callable[[], T]) -> list[T]:
        return self._ranks.run_on_all(lambda: self._shareable(work))

    def _first(self, work: Callable[[], None]) -> None:
        self._ranks.run_on_rank0(lambda: self._shareable(work))

    def _shareable(self, work: Callable[[], T]) -> T:
        """Ranks pass on only our own errors. Any other would leave the rest waiting."""
        try:
            return work()
        except TruestepError:
            raise
        except Exception as error:
            raise CheckpointError(f"Rank {self._ranks.rank} met {error!r}.") from error
