"""Noticing that a frozen tensor changes after all.

A tensor's version counter misses writes through `.data`, which is how momentum teachers are
updated, so the content is checked. That reads it once where it lies, and copies nothing.
"""

import math

import torch
import xxhash
from torch import Tensor

from truestep.checkpoint.tensor_file import bytes_of


class FrozenWatch:
    """A tensor that has changed once is saved like any other from then on."""

    def __init__(self) -> None:
        self._digests: dict[str, int] = {}
        self._thawed: set[str] = set()

    def unchanged(self, boxes: dict[str, list[Tensor]]) -> set[str]:
        """Those of the names whose boxes have been the same at every look."""
        watched = {name: boxes[name] for name in boxes.keys() - self._thawed}
        # All of a device's work is queued before the first result is waited for.
        summaries = {
            name: [box if box.is_cpu else fold(box) for box in tensors]
            for name, tensors in watched.items()
        }
        digests = {name: _digest(tensors) for name, tensors in summaries.items()}
        self._thawed |= {n for n, now in digests.items() if self._digests.get(n, now) != now}
        self._digests = digests
        return digests.keys() - self._thawed


def fold(tensor: Tensor) -> Tensor:
    """A checksum that a device can take: its memory as a square of words, summed both ways."""
    memory = _packed(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if memory.storage_offset() % 8:
        memory = memory.clone()
    width = max(1, math.isqrt(len(memory) // 8))
    whole = len(memory) - len(memory) % (8 * width)
    words = memory[:whole].view(torch.int64).view(whole // (8 * width), width)
    return torch.cat(
        [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), memory[whole:]]
    )


def _digest(tensors: list[Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(bytes_of(_packed(tensor.cpu())))
    return digest.intdigest()


def _packed(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()
