"""Tensors of which a rank holds only a part: how engines and checkpoints speak of state."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Offset = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Pieces:
    """This rank's boxes of a tensor. Each is a live view: writing to it changes the state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: list[tuple[Offset, Tensor]]

    @classmethod
    def of(cls, value: "Held") -> "Pieces":
        """Describe a plain tensor, a `DTensor` or `Pieces` in the one way."""
        if isinstance(value, Pieces):
            return value
        shape, value = tuple(value.shape), value.detach()
        if not is_dtensor(value):
            return cls(shape, value.dtype, [((0,) * len(shape), value)])
        return cls(shape, value.dtype, list(_dtensor_boxes(value)))

    @classmethod
    def of_flat(cls, flat: Tensor, start: int, shape: tuple[int, ...]) -> "Pieces":
        """Describe elements `start:start + len(flat)` of a flattened tensor, as ZeRO holds them."""
        return cls(shape, flat.dtype, list(_flat_boxes(flat.detach(), start, shape)))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pieces":
        """The same layout with other contents, such as a clone's."""
        boxes = [(offset, change(box)) for offset, box in self.boxes]
        return Pieces(self.shape, boxes[0][1].dtype if boxes else self.dtype, boxes)

    def fill_from(self, source: "Held") -> None:
        """Copy in a whole tensor's matching parts, or the boxes of one with the same layout."""
        if isinstance(source, Tensor) and not is_dtensor(source):
            whole = source.detach()
            for offset, box in self.boxes:
                box.copy_(whole[tuple(map(slice, offset, map(operator.add, offset, box.shape)))])
        else:
            for box, theirs in zip(self.tensors, Pieces.of(source).tensors, strict=True):
                box.copy_(theirs)

    @property
    def tensors(self) -> list[Tensor]:
        return [box for _, box in self.boxes]


Held = Tensor | Pieces


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes half a second, and none can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, as a plain tensor."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def _dtensor_boxes(value: Any) -> Iterator[tuple[Offset, Tensor]]:
    box = local(value)
    if box.numel():
        (chunk,) = value.__create_chunk_list__()
        yield tuple(chunk.offsets), box


def _flat_boxes(
    flat: Tensor, start: int, shape: tuple[int, ...]
) -> Iterator[tuple[Offset, Tensor]]:
    """A flat range is a partial row, whole rows, and a partial row."""
    if not shape and len(flat):
        yield (), flat.view(())
        return
    row = math.prod(shape[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within == 0 and len(flat) >= row:
            taken = len(flat) // row * row
            yield (index, *[0] * len(shape[1:])), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), row - within)
            for offset, box in _flat_boxes(flat[:taken], within, shape[1:]):
                yield (index, *offset), box.unsqueeze(0)
        flat, start = flat[taken:], start + taken
