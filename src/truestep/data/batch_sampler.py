"""Where each step of an indexed data set begins and ends."""

import functools
from collections.abc import Iterator

import numpy as np

from truestep.data.sampler import Indices, Order

_BLOCK = 16384
"""Places whose samples are worked out at once."""


class Schedule:
    """Cuts epochs into steps. A step depends only on where it starts, so any place is a start."""

    def __init__(
        self,
        order: Order,
        batch_size: int,
        drop_last: bool,
        batch_tokens: int | None = None,
        lengths: Indices | None = None,
    ) -> None:
        self.order = order
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._budget = batch_tokens
        self._lengths = None if batch_tokens is None else lengths
        self.count = functools.cache(self._count)

    def epoch(self, epoch: int, offset: int) -> Iterator[tuple[int, Indices, bool]]:
        """Each remaining step's offset and indices, and whether it is the epoch's last."""
        steps = self._cut(epoch, offset)
        current = next(steps, None)
        while current is not None:
            following = next(steps, None)
            yield offset, current, following is None
            offset += len(current)
            current = following

    def _count(self, epoch: int, offset: int) -> int:
        """The steps that remain of an epoch."""
        if self._lengths is not None:
            return sum(1 for _ in self._cut(epoch, offset))
        whole, rest = divmod(max(self.order.size - offset, 0), self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def count_until(self, last_epoch: int, epoch: int, offset: int) -> int:
        """The steps from a position until `last_epoch` epochs are finished."""
        if epoch >= last_epoch:
            return 0
        if self._lengths is None:
            return self.count(epoch, offset) + (last_epoch - epoch - 1) * self.count(0, 0)
        later = range(epoch + 1, last_epoch)
        return self.count(epoch, offset) + sum(self.count(each, 0) for each in later)

    def _cut(self, epoch: int, offset: int) -> Iterator[Indices]:
        size, batch_size = self.order.size, self._batch_size
        while offset < size:
            end = min(offset + max(_BLOCK, batch_size), size)
            block = self.order.at(epoch, np.arange(offset, end))
            tokens = None if self._lengths is None else self._lengths[block].cumsum(dtype=np.int64)
            start, count = 0, len(block)
            while start < count:
                stop = start + batch_size
                if tokens is not None:
                    budget = self._budget + (tokens[start - 1] if start else 0)  # type: ignore[operator]
                    fitting = int(tokens.searchsorted(budget, "right"))
                    if fitting < count or (end == size and tokens[-1] == budget):
                        # A sample that is over the budget by itself gets a step of its own.
                        stop = min(stop, max(fitting, start + 1))
                if stop > count:
                    if end < size:
                        break
                    if self._drop_last:
                        return
                yield block[start:stop]
                start = stop
            offset += start
