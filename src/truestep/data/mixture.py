"""A weighted mixture of data sets."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from truestep.data.cursor import Bookmark, Cursor, set_aside
from truestep.data.sampler import Indices, Order, choose, permute, permute_endlessly
from truestep.data.seeding import CPU, ORDER, derive
from truestep.errors import UsageError


class Mixture:
    """Trains on several data sets in given proportions. Evaluation takes each sample once.

    Each epoch reads on in a part from where the last one stopped, so that its samples are used
    equally often.

    Args:
        parts: Indexed data sets or streams.
        weights: Each part's share of the samples. They need not add up to 1.
        size: Samples in an epoch. The default is the parts' total; with a stream among them,
            the mixture has no end.
    """

    def __init__(
        self, parts: Sequence[Any], weights: Sequence[float], size: int | None = None
    ) -> None:
        self.parts = list(parts)
        if not self.parts or len(self.parts) != len(weights):
            raise UsageError(
                f"A Mixture needs one weight for each data set, and got {len(weights)} for "
                f"{len(self.parts)}."
            )
        if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
            raise UsageError(
                f"A Mixture's weights should be 0 or more, and not all 0, not {list(weights)}."
            )
        if size is not None and size < 1:
            raise UsageError(f"A Mixture's size should be 1 or more, not {size}.")
        total = math.fsum(weights)
        self.weights = [float(weight) / total for weight in weights]
        self.size = size

    def describe(self) -> str:
        shares = ", ".join(f"{weight:.6g}" for weight in self.weights)
        return f"a mixture in shares of {shares}" + (f", {self.size} samples" if self.size else "")


class MixedOrder(Order):
    """An order over indexed parts laid end to end. Each epoch has the exact proportions."""

    repeats = True

    def __init__(self, mixture: Mixture, seed: int, shuffle: bool) -> None:
        self._sizes = [len(part) for part in mixture.parts]
        super().__init__(mixture.size or sum(self._sizes), seed)
        self._mixture = mixture
        self._shuffle = shuffle
        self._bounds = np.rint(np.cumsum([0, *mixture.weights]) * self.size).astype(np.int64)
        for part, quota in enumerate(np.diff(self._bounds)):
            if quota == 0 and mixture.weights[part] > 0:
                raise UsageError(
                    f"Part {part} of the Mixture gets no sample in an epoch of {self.size}. "
                    "Raise its weight, or the Mixture's size."
                )

    def at(self, epoch: int, places: Indices) -> Indices:
        # Each part owns a range of slots, and reads on from where the last epoch left it.
        slots = permute(self.key(epoch), self.size, places)
        indices = np.empty_like(slots)
        first = 0
        for part, (start, stop) in enumerate(itertools.pairwise(self._bounds)):
            chosen = (start <= slots) & (slots < stop)
            reads = slots[chosen] - start + epoch * (stop - start)
            size, key = self._sizes[part], derive(ORDER, self.seed, -1, part)
            within = permute_endlessly(key, size, reads) if self._shuffle else reads % size
            indices[chosen] = first + within
            first += size
        return indices

    def describe(self) -> str:
        return f"{self._mixture.describe()}, from parts of {self._sizes}"


class MixedStream:
    """Draws each sample's part by weight. A part that ends starts its next epoch."""

    def __init__(
        self, mixture: Mixture, streams: list[Any], name: str, seed: int, shard: int
    ) -> None:
        self._streams = streams
        self._size = mixture.size
        self._bounds = np.cumsum(mixture.weights)
        self._name = name
        self._seed = seed
        self._shard = shard
        self._cursors: list[Cursor] = []
        self._epoch = self._start = self._count = 0

    def __len__(self) -> int:
        if self._size is None:
            raise TypeError("this mixture has no end")
        return self._size

    def __iter__(self) -> Iterator[Any]:
        self._cursors = self._cursors or self._open()
        self._count, self._start = self._start, 0
        key = derive(ORDER, self._seed, self._epoch, self._shard)
        readers = [self._endless(part) for part in range(len(self._cursors))]
        while (stop := min(self._count + 1024, self._size or math.inf)) > self._count:
            for part in choose(key, np.arange(self._count, int(stop)), self._bounds).tolist():
                self._count += 1
                yield next(readers[part])

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "parts": [asdict(each.bookmark()) for each in self._cursors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state["count"]
        self._cursors = self._cursors or self._open()
        for cursor, saved in zip(self._cursors, state["parts"], strict=True):
            cursor.seek(Bookmark.from_dict(saved), CPU)

    def _open(self) -> list[Cursor]:
        return [
            Cursor(stream, f"part {part} of {self._name}", (self._seed, -1, part), self._shard)
            for part, stream in enumerate(map(set_aside, self._streams))
        ]

    def _endless(self, part: int) -> Iterator[Any]:
        cursor = self._cursors[part]
        while True:
            yield from cursor.read(CPU)
            if cursor.count == 0:
                raise UsageError(f"Part {part} of {self._name} is empty, or cannot be read again.")
            cursor.next_epoch()


class Chained:
    """The parts of a mixture one after another, for evaluation."""

    def __init__(self, streams: list[Any]) -> None:
        self._streams = streams

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._streams)
