"""Opening a checkpoint to read it. Nothing here writes or locks, so it is safe beside a run."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from truestep.checkpoint import catalog
from truestep.checkpoint.exchange import together
from truestep.checkpoint.lazy_tensor import Dense, LazyTensor, Tiling
from truestep.checkpoint.manifest import MANIFEST, Manifest
from truestep.checkpoint.plain import open_plain
from truestep.checkpoint.retention import ranked
from truestep.checkpoint.serialization import decode
from truestep.checkpoint.storage import (
    CorruptCheckpointError,
    Location,
    Storage,
    open_parent,
    open_storage,
)
from truestep.checkpoint.tensor_file import DTYPES, TensorFile
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards, is_dtensor
from truestep.errors import CheckpointError, UsageError
from truestep.utils.messages import warn

T = TypeVar("T")
Which = Literal["newest", "best"] | int
ALONE = Group()


@dataclass(frozen=True)
class Checkpoint:
    path: str
    tree: dict[str, Any] = field(repr=False)
    """What was saved, with a `LazyTensor` for each tensor."""
    step: int = 0
    score: float | None = None
    resumable: bool = False
    """Whether it holds more than weights."""
    files: frozenset[str] = field(default=frozenset(), repr=False)
    """The files that were verified."""


def open_checkpoint(
    path: Location, which: Which = "newest", *, weights_only: bool = False, world: Group = ALONE
) -> Checkpoint:
    """Open and verify a run's checkpoint, a checkpoint's own folder, or plain safetensors.

    With `weights_only`, nothing else is verified or shown. With `world`, the call is collective
    and the ranks share the verifying.
    """
    if which not in ("newest", "best") and type(which) is not int:
        raise UsageError(f"which={which!r} names no checkpoint. Use 'newest', 'best' or a step.")
    storage = open_storage(path)
    if world.run_on_rank0(lambda: catalog.is_run(storage)):
        return _open_in_run(storage, which, weights_only, world)
    names = world.run_on_rank0(storage.names)
    if catalog.is_checkpoint(names):
        checkpoint = open_verified(*open_parent(path), None, weights_only, world)
    else:
        checkpoint = Checkpoint(storage.url, {"model": open_plain(path, names)})
    if which not in ("newest", checkpoint.step):
        raise UsageError(f"{storage.url} is one checkpoint. For {which!r}, name the run's folder.")
    return checkpoint


def exported(checkpoint: Checkpoint) -> dict[str, Any]:
    """The weights to use, not yet read: the model's, with their average laid over them."""
    model, average = (checkpoint.tree.get(section) or {} for section in ("model", "average"))
    if not isinstance(model, dict) or not isinstance(average, dict):
        raise CheckpointError(f"{checkpoint.path} holds no weights by name.")
    # Tied names share one `LazyTensor`, so the average of one of them is the average of all.
    tied = {id(model[k]): v for k, v in average.items() if isinstance(model.get(k), LazyTensor)}
    return {name: tied.get(id(value), value) for name, value in model.items()} | average


def read_tensors(saved: Any, like: Any = None) -> Any:
    """Read every tensor in a part of a checkpoint's tree.

    Where `like` has a `DTensor` or `LocalShards` at the same path, that is filled and returned.
    """
    if isinstance(saved, LazyTensor):
        if not isinstance(like, LocalShards) and not is_dtensor(like):
            return saved.read()
        saved.read_into(like)
        return like
    if isinstance(saved, dict):
        likes = like if isinstance(like, Mapping) else {}
        return type(saved)({key: read_tensors(item, likes.get(key)) for key, item in saved.items()})
    if isinstance(saved, list | tuple | deque):
        likes = dict(enumerate(like)) if isinstance(like, list | tuple | deque) else {}
        items = [read_tensors(item, likes.get(index)) for index, item in enumerate(saved)]
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return copy.copy(saved)


def open_verified(
    storage: Storage, folder: str, step: int | None, weights_only: bool, world: Group
) -> Checkpoint:
    manifest = world.run_on_rank0(lambda: catalog.read_manifest(storage, folder, step))
    resumable = manifest.kind == "full"
    if weights_only:
        manifest = manifest.weights_alone()
    files = sorted(manifest.files.values(), key=lambda file: file.size)
    world.run_on_all(lambda: catalog.verify(storage, folder, files[world.rank :: world.size]))
    tree = together(world, lambda: _tree(storage, folder, manifest))
    paths = frozenset(file.path(folder) for file in files)
    return Checkpoint(storage.show(folder), tree, manifest.step, manifest.score, resumable, paths)


def first_sound(
    storage: Storage, steps: Iterable[int], weights_only: bool, world: Group
) -> tuple[Checkpoint, dict[int, CorruptCheckpointError]]:
    """The first of these checkpoints that is sound, and what is wrong with those before it."""
    damaged: dict[int, CorruptCheckpointError] = {}
    for step in steps:
        try:
            folder = catalog.folder_of(step)
            return open_verified(storage, folder, step, weights_only, world), damaged
        except CorruptCheckpointError as damage:
            damaged[step] = damage
    found = "".join(f"\n  step {step}: {damage}" for step, damage in damaged.items())
    raise CorruptCheckpointError(f"{storage.url} has no sound checkpoint to load.{found}")


def _open_in_run(storage: Storage, which: Which, weights_only: bool, world: Group) -> Checkpoint:
    def attempt() -> Checkpoint:
        steps = world.run_on_rank0(lambda: _candidates(storage, which))
        checkpoint, damaged = first_sound(storage, steps, weights_only, world)
        remaining = world.run_on_rank0(lambda: catalog.committed_steps(storage)) if damaged else []
        for step in damaged.keys() & remaining:
            warn(f"Step {step} is damaged: {damaged[step]}. Loading step {checkpoint.step}.")
        return checkpoint

    return beside_run(storage, attempt, world)


def beside_run(storage: Storage, read: Callable[[], T], world: Group = ALONE) -> T:
    """Read, and do so again if it failed because a live run's retention got there first."""
    while True:
        before = world.run_on_rank0(lambda: catalog.committed_steps(storage))
        try:
            return read()
        except CorruptCheckpointError:
            if set(before) <= set(world.run_on_rank0(lambda: catalog.committed_steps(storage))):
                raise


def _candidates(storage: Storage, which: Which) -> list[int]:
    steps = catalog.committed_steps(storage)
    if not steps:
        raise CheckpointError(f"{storage.url} has no checkpoint yet.")
    if which == "newest":
        return steps
    if which != "best":
        if which not in steps:
            raise UsageError(f"{storage.url} has no step {which}. It has {sorted(steps)}.")
        return [which]
    records, reached = [], None
    for step in steps:
        folder = catalog.folder_of(step)
        try:
            manifest = catalog.read_manifest(storage, folder, step)
            records.append(catalog.record_of(manifest))
            reached = _best_so_far(manifest) if step == steps[0] else reached
        except CorruptCheckpointError as damage:
            if catalog.was_committed(storage, folder):
                warn(f"Step {step} is damaged, so its score is not known: {damage}.")
    if not records:
        return steps
    mode = records[0].mode
    if best := ranked(records, mode):
        kept = next(record.score for record in records if record.step == best[0]) or 0.0
        missed = reached is not None and (reached < kept if mode == "min" else reached > kept)
        if not missed or len(records) < len(steps):
            return best
        raise UsageError(
            f"The best weights of {storage.url}, which scored {reached:.6g}, were not kept. Train "
            f"with checkpoint.keep_best, or ask for step {best[0]}, which scored {kept:.6g}."
        )
    raise UsageError(
        f"No checkpoint in {storage.url} has a score. Train with validation data and "
        "checkpoint.keep_best, or load the newest."
    )


def _best_so_far(manifest: Manifest) -> float | None:
    match manifest.state:
        case {"loop": {"validation": {"scoring": {"best": float(score)}}}}:
            return score
    return None


def _tree(storage: Storage, folder: str, manifest: Manifest) -> dict[str, Any]:
    tilings = [Tiling(layout) for layout in manifest.layouts]

    @functools.cache
    def open_file(key: str) -> TensorFile:
        return TensorFile(storage, manifest.files[key].path(folder))

    @functools.cache
    def tensor(name: str) -> LazyTensor:
        dtype, layout = manifest.tensors[name]
        return Dense(name, DTYPES[dtype], tilings[layout], open_file)

    try:
        return dict(decode(manifest.state, tensor))
    except CheckpointError:
        raise
    except Exception as error:  # Whatever a constructor makes of content that we did not write.
        where = storage.show(f"{folder}/{MANIFEST}")
        raise CorruptCheckpointError(
            f"{where} has state that cannot be read: {error!a:.80}"
        ) from None
