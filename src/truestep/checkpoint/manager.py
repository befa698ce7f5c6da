"""A run's checkpoints, as the training loop uses them."""

import functools
import math
import threading
from collections.abc import Mapping, Set
from typing import Any

from truestep.checkpoint.catalog import committed_steps, set_aside_folders
from truestep.checkpoint.load import Checkpoint, first_sound
from truestep.checkpoint.manifest import Mode
from truestep.checkpoint.retention import Record, best_count, choose, ranked
from truestep.checkpoint.run_dir import RunDirectory
from truestep.checkpoint.snapshot import Camera, Snapshot
from truestep.checkpoint.storage import CorruptCheckpointError
from truestep.checkpoint.writer import Writer
from truestep.config import CheckpointConfig
from truestep.distributed.group import Group
from truestep.distributed.init import split
from truestep.errors import CheckpointError
from truestep.utils.messages import warn


class CheckpointManager:
    """Every rank makes the same calls, while the folder is entered. One save runs at a time."""

    def __init__(self, folder: RunDirectory, settings: CheckpointConfig, world: Group) -> None:
        self._folder, self._settings, self._world = folder, settings, world
        self._storage = folder.storage
        self._camera = Camera(world)
        self._step: int | None = None
        """The step last saved or resumed."""
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @functools.cached_property
    def _writer(self) -> Writer:
        channel = split(self._world, [list(range(self._world.size))], name="checkpoint")
        return Writer(self._folder, self._settings, channel)

    def save(
        self,
        step: int,
        tree: Mapping[str, Any],
        *,
        score: float | None = None,
        mode: Mode = "min",
        frozen: Set[str] = frozenset(),
    ) -> None:
        """Copy the state and return. Hashing, writing and retention go on in the background."""
        self.wait()
        if score is None and (earlier := self._records.get(step)) and earlier.mode == mode:
            score = earlier.score
        record = Record(step, _comparable(score), mode)
        snapshot = self._camera.take(tree, frozen)
        self._records[step], self._step = record, step
        whole, weights = choose(self._history(), self._settings)
        for gone in {old.step for old in self._history()} - whole - weights:
            del self._records[gone]
        # Not a daemon, so that a program's end waits for its last save.
        self._thread = threading.Thread(
            target=self._write, args=(record, snapshot), name="truestep-save", daemon=False
        )
        self._thread.start()

    def wait_for_staging(self) -> None:
        """Call before parameters, averages or optimizer state next change on a GPU."""
        self._camera.wait_for_staging()

    def check(self) -> None:
        """Raise the background writer's error, if it has met one."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def wait(self) -> None:
        """Return once the last save is committed."""
        self._writer  # noqa: B018 -- Creating it is collective, so all ranks do so here.
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        self.check()

    def close(self) -> None:
        """Wait, free the buffers and forget the folder, which the next use reads again."""
        try:
            if self._thread is not None:
                self.wait()
        finally:
            self._camera, self._step = Camera(self._world), None
            vars(self).pop("_writer", None)
            vars(self).pop("_records", None)

    def would_keep(self, score: float | None, mode: Mode) -> bool:
        """Whether a checkpoint with this score would be among the best that are kept."""
        step = max(self._records, default=0) + 1
        ranking = ranked([*self._history(), Record(step, _comparable(score), mode)], mode)
        return step in ranking[: best_count(self._settings)]

    def latest(self) -> Checkpoint | None:
        """The newest sound checkpoint, or None if the run has never had one."""
        self.wait()
        steps = self._world.run_on_rank0(self._resume_points)
        if steps is None:
            self._world.run_on_rank0(lambda: self._recover(None, {}))
            return None
        try:
            checkpoint, damaged = first_sound(self._storage, steps, False, self._world)
        except CorruptCheckpointError as damage:
            # Nothing is moved, so the next attempt finds the same and says the same.
            raise CheckpointError(
                f"{damage}\nThe run cannot resume, and will not start afresh over its past. "
                "Put a sound checkpoint back, or choose another run_dir."
            ) from None
        self._world.run_on_rank0(lambda: self._recover(checkpoint.step, damaged))
        self._writer.sound = checkpoint.files
        self._camera.retake_frozen()
        self._records, self._step = self._read_records(), checkpoint.step
        return checkpoint

    def best(self) -> Checkpoint | None:
        """The weights with the best score, or None if no checkpoint has a score."""
        self.wait()
        records = sorted(self._history())
        if not records or not (steps := ranked(records, records[-1].mode)):
            return None
        checkpoint, damaged = first_sound(self._storage, steps, True, self._world)
        for step, damage in damaged.items():
            warn(f"Step {step} is damaged: {damage}. Step {checkpoint.step} is the next best.")
        return checkpoint

    @functools.cached_property
    def _records(self) -> dict[int, Record]:
        """What the run keeps once the save in flight is done. It is the same on every rank."""
        return self._read_records()

    def _history(self) -> list[Record]:
        """After falling back past damage, later steps count only once the run reaches them."""
        return [r for r in self._records.values() if self._step is None or r.step <= self._step]

    def _read_records(self) -> dict[int, Record]:
        writer = self._writer
        return dict(self._world.run_on_rank0(lambda: writer.catalog.records))

    def _resume_points(self) -> list[int] | None:
        steps, records = committed_steps(self._storage), self._writer.catalog.records
        if not steps and not set_aside_folders(self._storage):
            return None
        return [step for step in steps if step not in records or records[step].resumable]

    def _recover(self, newest: int | None, damaged: dict[int, CorruptCheckpointError]) -> None:
        """Set damage aside, and finish what a killed job left undone."""
        catalog = self._writer.catalog
        for step, damage in damaged.items():
            warn(
                f"The checkpoint of step {step} is damaged: {damage}. It is now in "
                f"{catalog.set_aside(step)}, and the run goes on from step {newest}."
            )
        if newest is not None and catalog.interrupted:
            catalog.retain(newest, self._settings)
        catalog.sweep()

    def _write(self, record: Record, snapshot: Snapshot) -> None:
        try:
            self._writer.write(record, snapshot)
        except BaseException as error:
            self._camera.retake_frozen()
            self._error = error


def _comparable(score: float | None) -> float | None:
    return float(score) if score is not None and math.isfinite(score) else None
