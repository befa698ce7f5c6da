"""A run's weights for use elsewhere: as a plain state dict, or as one safetensors file."""

import functools
from collections.abc import Iterator

from torch import Tensor

from truestep.checkpoint.lazy_tensor import Dense, LazyTensor
from truestep.checkpoint.load import (
    Checkpoint,
    Which,
    beside_run,
    exported,
    open_checkpoint,
    read_tensors,
)
from truestep.checkpoint.storage import Location, open_parent, open_storage
from truestep.checkpoint.tensor_file import Slot, bytes_of, lay_out
from truestep.errors import UsageError


def load_weights(path: Location, which: Which = "newest") -> dict[str, Tensor]:
    """A checkpoint's weights as a plain state dict on the CPU, under the model's own names.

    `path` is a run's folder, one of its checkpoints, or safetensors weights. `which` is
    "newest", "best" or a step. Tied names share one tensor.
    """

    def load() -> dict[str, Tensor]:
        weights = exported(open_checkpoint(path, which, weights_only=True))
        read = functools.cache(read_tensors)
        return {
            k: read(v) if isinstance(v, LazyTensor) else read_tensors(v) for k, v in weights.items()
        }

    return beside_run(open_storage(path), load)


def export_weights(path: Location, out: Location, which: Which = "newest") -> Checkpoint:
    """Write those weights to one safetensors file, and tell which checkpoint they came from.

    It holds one tensor in memory at a time. Each of two tied names gets a copy, so that the file
    loads into the model as it is.
    """
    storage, name = open_parent(out)
    if storage.names(name):
        raise UsageError(f"{storage.show(name)} is a folder. Name a file: model.safetensors.")

    def export() -> Checkpoint:
        checkpoint = open_checkpoint(path, which, weights_only=True)
        weights = exported(checkpoint)
        if others := [key for key, value in weights.items() if not isinstance(value, Dense)]:
            raise UsageError(
                f"safetensors holds only dense tensors, and {others[0]} is not one. "
                "truestep.load_weights() returns everything."
            )
        slots = [Slot(key, value.dtype, tuple(value.shape)) for key, value in weights.items()]
        header, order = lay_out(slots)

        def parts() -> Iterator[bytes | memoryview]:
            yield header
            for key in order:
                yield bytes_of(weights[key].read())

        storage.write(name, parts())
        return checkpoint

    return beside_run(open_storage(path), export)
