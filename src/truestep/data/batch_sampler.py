"""Cuts the epochs of a map-style data set into steps."""

import functools
from collections.abc import Iterator

import numpy as np

from truestep.data.sampler import Indices, SequentialSampler
from truestep.distributed.heartbeat import heartbeat

_BLOCK = 16384
"""How many indices are taken from the sampler at once."""


class BatchSampler:
    """Yields each step's sample indices.

    A step depends only on its epoch and starting offset, so a run can resume at any offset.
    """

    def __init__(
        self,
        sampler: SequentialSampler,
        batch_size: int,
        drop_last: bool,
        batch_tokens: int | None = None,
        lengths: Indices | None = None,
    ) -> None:
        self._sampler = sampler
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._batch_tokens = batch_tokens or 0
        self.lengths = None if batch_tokens is None else lengths
        self.count = functools.cache(self._count)

    def steps(self, epoch: int, offset: int) -> Iterator[tuple[int, Indices, bool]]:
        """Each remaining step's offset and indices, and whether it is the epoch's last."""
        steps = self._indices(epoch, offset)
        current = next(steps, None)
        while current is not None:
            following = next(steps, None)
            yield offset, current, following is None
            offset += len(current)
            current = following

    def count_until(self, last_epoch: int, epoch: int, offset: int) -> int:
        """The number of steps from a position until `last_epoch` epochs are finished."""
        if epoch >= last_epoch:
            return 0
        later = range(epoch + 1, last_epoch)
        if self.lengths is None:
            return self.count(epoch, offset) + len(later) * self.count(0, 0)
        return self.count(epoch, offset) + sum(self.count(each, 0) for each in later)

    def _count(self, epoch: int, offset: int) -> int:
        """The number of steps that remain of an epoch."""
        if self.lengths is not None:
            return sum(1 for _ in self._indices(epoch, offset))
        steps, rest = divmod(max(self._sampler.size - offset, 0), self._batch_size)
        return steps + 1 if rest and not self._drop_last else steps

    def _indices(self, epoch: int, offset: int) -> Iterator[Indices]:
        size = self._sampler.size
        while offset < size:
            heartbeat()
            end = min(offset + max(_BLOCK, self._batch_size), size)
            block = self._sampler.at(epoch, np.arange(offset, end))
            tokens = None if self.lengths is None else self.lengths[block].cumsum(dtype=np.int64)
            start = 0
            while start < len(block):
                stop = start + self._batch_size
                if tokens is not None:
                    limit = self._batch_tokens + (tokens[start - 1] if start else 0)
                    fitting = int(tokens.searchsorted(limit, "right"))
                    if fitting < len(block) or (end == size and tokens[-1] == limit):
                        # A sample that is over the budget by itself gets a step of its own.
                        stop = min(stop, max(fitting, start + 1))
                if stop > len(block) and end < size:
                    break  # This step goes on past the block. The next block starts with it.
                if stop > len(block) and self._drop_last:
                    return
                yield block[start:stop]
                start = stop
            offset += start
