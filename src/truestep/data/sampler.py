"""Which sample comes at each place of an epoch.

Stored runs resume by these functions, so they use integer arithmetic of their own, and no
library's generator, whose draws may change between versions.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from truestep.data.seeding import ORDER, derive

Indices = NDArray[np.int64]

_SORTED_UP_TO = 1024
_ROUNDS = 8


def random_bits(key: int, counters: Indices) -> NDArray[np.uint64]:
    """64 random bits for each counter: the SplitMix64 sequence that starts at `key`."""
    bits: NDArray[np.uint64] = counters.astype(np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    ) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(key: int, counters: Indices) -> NDArray[np.float64]:
    """A number in [0, 1) for each counter."""
    return (random_bits(key, counters) >> np.uint64(11)) * 2.0**-53


def choose(key: int, counters: Indices, bounds: NDArray[np.float64]) -> Indices:
    """A weighted choice for each counter. `bounds` are the running sums of the weights."""
    chosen: Indices = bounds.searchsorted(uniform(key, counters) * bounds[-1], "right")
    return chosen


def permute(key: int, size: int, places: Indices) -> Indices:
    """The values at `places` of the permutation of `range(size)` that `key` selects."""
    if size <= _SORTED_UP_TO:
        # A Feistel network mixes a few bits poorly; sorting random keys is exactly uniform.
        return np.argsort(random_bits(key, np.arange(size)))[places]
    values = _feistel(key, size, places)
    # The network permutes up to the next power of two. Values past the end go round again.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = again = _feistel(key, size, values[outside])
        outside = outside[again >= size]
    return values


def _feistel(key: int, size: int, values: Indices) -> Indices:
    low_bits, tables = _round_tables(key, size)
    high, low = values >> low_bits, values & ((1 << low_bits) - 1)
    for to_high, to_low in tables:
        high ^= to_high.take(low)
        low ^= to_low.take(high)
    return (high << low_bits) | low


@functools.lru_cache(maxsize=16)
def _round_tables(key: int, size: int) -> tuple[int, Indices]:
    """The round functions as tables of about sqrt(size) entries: a look-up beats a hash."""
    bits = (size - 1).bit_length()
    high_bits = bits // 2
    low_bits = bits - high_bits
    noise = random_bits(key, np.arange(_ROUNDS << low_bits)).reshape(_ROUNDS // 2, 2, -1)
    widths = np.array([[64 - high_bits], [64 - low_bits]], dtype=np.uint64)
    return low_bits, (noise >> widths).astype(np.int64)


def permute_endlessly(key: int, size: int, places: Indices) -> Indices:
    """Like `permute`, with a new permutation after every `size` places."""
    laps, places = np.divmod(places, size)
    # A shift between two fixed permutations, so that any number of laps costs the same.
    shifts = (uniform(derive(key, 0), laps) * size).astype(np.int64)
    return permute(key, size, (permute(derive(key, 1), size, places) + shifts) % size)


class Order:
    """The data's own order, and the base of the others."""

    repeats = False
    """Whether a sample can come more than once in an epoch."""

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        """Samples in an epoch."""
        self.seed = seed

    def at(self, epoch: int, places: Indices) -> Indices:
        """The indices of the samples at these places of an epoch."""
        return places

    def describe(self) -> str:
        """Equal for two orders if one can continue the other, the seed aside."""
        return "each sample once"

    def key(self, epoch: int) -> int:
        return derive(ORDER, self.seed, epoch)


class Shuffled(Order):
    """Each sample once, in a new order every epoch."""

    def at(self, epoch: int, places: Indices) -> Indices:
        return permute(self.key(epoch), self.size, places)


class Drawn(Order):
    """`size` draws an epoch from `population` samples, as torch's random samplers make them."""

    repeats = True

    def __init__(
        self, size: int, seed: int, population: int, replace: bool, weights: Any = None
    ) -> None:
        super().__init__(size, seed)
        self._population = population
        self._replace = replace
        self._weights = None if weights is None else np.asarray(weights, dtype=np.float64)
        self._bounds: NDArray[np.float64] | None = None if weights is None else np.cumsum(weights)
        self._ranking: tuple[int, Indices] | None = None

    def at(self, epoch: int, places: Indices) -> Indices:
        key = self.key(epoch)
        if self._bounds is None:
            if self._replace:
                return (uniform(key, places) * self._population).astype(np.int64)
            return permute_endlessly(key, self._population, places)
        if self._replace:
            return choose(key, places, self._bounds)
        if self._ranking is None or self._ranking[0] != epoch:
            # Exponential clocks that run at the weights' rates ring in the order of the draws.
            with np.errstate(divide="ignore"):
                rings = -np.log1p(-uniform(key, np.arange(self._population))) / self._weights
            self._ranking = epoch, np.argsort(rings, kind="stable")
        return self._ranking[1][places]

    def describe(self) -> str:
        text = f"{self.size} draws {'with' if self._replace else 'without'} replacement"
        if self._weights is None:
            return text
        # Half precision, so that weights computed on another machine give the same name.
        shares = (self._weights / self._weights.max()).astype(np.float16)
        return f"{text}, by weights {xxh3_64_hexdigest(shares.tobytes())[:8]}"
