"""A run's weights for use elsewhere: as a plain state dict, or as one safetensors file."""

import functools
from collections.abc import Iterator

from torch import Tensor

from truestep.checkpoint.lazy_tensor import DenseTensor, LazyTensor
from truestep.checkpoint.load import (
    Checkpoint,
    Which,
    exported,
    open_checkpoint,
    read_tensors,
    retry_if_deleted,
)
from truestep.checkpoint.storage import Location, open_parent, open_storage
from truestep.checkpoint.tensor_file import Entry, bytes_of, make_header
from truestep.errors import UsageError


def load_weights(path: Location, which: Which = "newest") -> dict[str, Tensor]:
    """A checkpoint's weights as a plain state dict on the CPU, under the model's own names.

    `path` is a run's folder, one of its checkpoints, or safetensors weights. `which` is
    "newest", "best" or a step. Tied names share one tensor.
    """

    def load() -> dict[str, Tensor]:
        weights = exported(open_checkpoint(path, which, weights_only=True))
        read_once = functools.cache(read_tensors)
        return {
            name: read_once(value) if isinstance(value, LazyTensor) else read_tensors(value)
            for name, value in weights.items()
        }

    return retry_if_deleted(open_storage(path), load)


def export_weights(path: Location, out: Location, which: Which = "newest") -> Checkpoint:
    """Write a checkpoint's weights to one safetensors file, and return that checkpoint.

    It holds one tensor in memory at a time. Each of two tied names gets a copy, so that the file
    loads into the model as it is.
    """
    storage, name = open_parent(out)
    if storage.names(name):
        raise UsageError(f"{storage.url_of(name)} is a folder. Name a file: model.safetensors.")

    def export() -> Checkpoint:
        checkpoint = open_checkpoint(path, which, weights_only=True)
        weights = exported(checkpoint)
        others = [key for key, value in weights.items() if not isinstance(value, DenseTensor)]
        if others:
            raise UsageError(
                f"safetensors holds only dense tensors, and {others[0]} is not one. "
                "truestep.load_weights() returns everything."
            )
        entries = [Entry(key, value.dtype, tuple(value.shape)) for key, value in weights.items()]
        header, order = make_header(entries)

        def parts() -> Iterator[bytes | memoryview]:
            yield header
            for key in order:
                yield bytes_of(weights[key].read())

        storage.write(name, parts)
        return checkpoint

    return retry_if_deleted(open_storage(path), export)
