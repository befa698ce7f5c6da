"""Weights that are not a checkpoint: one safetensors file, or a Hugging Face model's folder."""

import json

from truestep.checkpoint.lazy_tensor import Dense, LazyTensor, Tiling
from truestep.checkpoint.manifest import MAX_BYTES, Box, Layout
from truestep.checkpoint.storage import (
    CorruptCheckpointError,
    LocalStorage,
    Location,
    Missing,
    Storage,
    local_path,
    open_parent,
    open_storage,
    public,
)
from truestep.checkpoint.tensor_file import TensorFile
from truestep.errors import UsageError

INDEX = "model.safetensors.index.json"


def open_plain(location: Location, names: list[str]) -> dict[str, LazyTensor]:
    """`names` is what the location holds, if it is a folder."""
    # The Hugging Face cache is made of links, so here they are followed.
    if names:
        path = local_path(location)
        storage = LocalStorage(path, follow_links=True) if path else open_storage(location)
        paths = _weight_files(storage, names)
    elif public(str(location)).endswith(".safetensors"):
        storage, name = open_parent(location, follow_links=True)
        paths = [name]
    else:
        paths = []
    if not paths:
        raise UsageError(
            f"There are no weights at {public(str(location))}. Name a run's folder, one of its "
            "checkpoints, a .safetensors file, or a Hugging Face folder that has one. "
            "Pickled files (.pt, .bin, .ckpt) are never read."
        )
    try:
        files = {path: TensorFile(storage, path) for path in paths}
    except Missing as missing:
        raise UsageError(f"{missing}.") from None
    return {
        name: Dense(name, dtype, _whole(path, shape), files.__getitem__)
        for path, file in files.items()
        for name, dtype, shape in file.slots.values()
    }


def _weight_files(storage: Storage, names: list[str]) -> list[str]:
    if "model.safetensors" in names:
        return ["model.safetensors"]
    if INDEX not in names:
        found = [name for name in names if name.endswith(".safetensors")]
        if len(found) > 1:
            raise UsageError(f"{storage.url} holds {', '.join(found)}. Name one of them.")
        return found
    if storage.size(INDEX) > MAX_BYTES:
        raise CorruptCheckpointError(f"{storage.show(INDEX)} is larger than {MAX_BYTES >> 20} MiB")
    try:
        shards = set(json.loads(storage.read(INDEX))["weight_map"].values())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CorruptCheckpointError(f"{storage.show(INDEX)} has no weight_map") from None
    if absent := shards - set(names):
        raise CorruptCheckpointError(
            f"{storage.url} lacks {absent.pop()!a:.80}, which its index lists"
        )
    return sorted(shards)


def _whole(path: str, shape: tuple[int, ...]) -> Tiling:
    return Tiling(Layout(shape, [Box(path, (0,) * len(shape), shape)]))
