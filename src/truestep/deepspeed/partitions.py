"""Finds each parameter's elements in the flat partitions that ZeRO gives this rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.distributed.shards import LocalShards


@dataclass
class Fragment:
    """A run of a flattened parameter's elements, which this rank updates."""

    shape: tuple[int, ...]
    start: int
    master: Tensor
    """What the optimizer steps: on the host, if that is offloaded."""
    working: Tensor
    """The same elements as the passes read them. Unless offloaded, the same memory too."""

    def pieces(self, flat: Tensor) -> LocalShards:
        """Describe values that lie as these elements do."""
        return LocalShards.of_flat(flat, self.start, self.shape)


class Partitions:
    """ZeRO 1 and 2: parameters lie end to end in one tensor, of which each rank updates a part."""

    def __init__(self, zero: Any, rank: int) -> None:
        self._zero = zero
        zero.scaled_global_norm = _no_norm
        self.offloaded = zero.cpu_offload
        self.fragments: dict[Tensor, Fragment] = {}
        (self._master,) = zero.single_partition_of_fp32_groups
        working = zero.parallel_partitioned_bit16_groups[0][rank]
        if not self.offloaded:  # one copy is enough, and then a callback's edit of a weight stays
            self._master.data = working.detach()
        self._spans: list[slice] = []
        for parameter in zero.params_in_partition[0]:
            first = parameter.storage_offset() - working.storage_offset()
            span = slice(max(first, 0), min(first + parameter.numel(), len(working)))
            master, start = self._master.detach()[span], span.start - first
            fragment = Fragment(tuple(parameter.shape), start, master, working.detach()[span])
            self.fragments[parameter] = fragment
            self._spans.append(span)

    def gradients(self) -> Iterator[Tensor]:
        """Each fragment's, in DeepSpeed's own memory."""
        if self.offloaded:
            return (self._master.grad[span] for span in self._spans)
        held = self._zero.averaged_gradients[0]
        real = [each for each in held if not getattr(each, "_zero_padding", False)]
        return (gradient.view(-1) for gradient in real[: len(self._spans)])


class ParameterPartitions(Partitions):
    """ZeRO 3: each parameter is cut by itself, and the rank's cuts lie end to end."""

    def __init__(self, zero: Any, rank: int) -> None:
        self._zero = zero
        zero._get_norm_groups = lambda: [_no_norm()]
        self.offloaded = zero.offload_optimizer
        self.fragments = {}
        self._places: list[tuple[int, int, slice]] = []
        for group, parameters in enumerate(zero.fp16_groups):
            flat, offset = zero.fp32_partitioned_groups_flat[group].detach(), 0
            for index, parameter in enumerate(parameters):
                fragment = fragment_of(parameter, rank)
                if size := len(fragment.working):
                    fragment.master = flat[offset : offset + size]
                    self.fragments[parameter] = fragment
                    self._places.append((group, index, slice(offset, offset + size)))
                offset += parameter.partition_numel()

    def gradients(self) -> Iterator[Tensor]:
        for group, index, span in self._places:
            if self.offloaded:
                yield self._zero.fp32_partitioned_groups_flat[group].grad[span]
            else:
                yield self._zero.averaged_gradients[group][index][: span.stop - span.start]


def _no_norm() -> Tensor:
    """By DeepSpeed's step the trainer has clipped or skipped, so a second norm would be waste."""
    return torch.zeros((), device="cpu")


def fragment_of(parameter: Any, rank: int) -> Fragment:
    """This rank's cut of a ZeRO-3 parameter, without the padding at its end."""
    start = parameter.partition_numel() * rank
    held: Tensor = parameter.ds_tensor.detach()[: max(0, parameter.ds_numel - start)]
    return Fragment(tuple(parameter.ds_shape), start, held, held)
