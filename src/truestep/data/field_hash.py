"""A hash that can tell floats that were rounded differently from floats that were edited."""

import math
from typing import Any

import numpy as np
import xxhash

from truestep.data.sampler import uniform

BLOCK = 2**16
"""How many values are handled at once."""
_NUM_SUMS = 64
_MAX_SUMMED_FLOATS = 2**28


def _random_weights(key: int, count: int) -> Any:
    """Numbers between 1 and 2, with random signs."""
    draws = 2 * uniform(key, np.arange(count)) - 1
    return draws + np.sign(draws)


_WEIGHTS = _random_weights(0, BLOCK)
_SUM_INDICES = (uniform(1, np.arange(BLOCK)) * _NUM_SUMS).astype(np.int64)


class FieldHash:
    """Hashes one field of the data, such as a column.

    Computed floats, such as normalized features, can round differently on another machine, which
    changes their hash. So each float is also multiplied by a random weight and added to one of 64
    sums. `differs_by_rounding` compares those sums to tell rounding from edits.
    """

    def __init__(self) -> None:
        self.exact = xxhash.xxh3_64()
        """The hash of everything but floats."""
        self._floats = xxhash.xxh3_64()
        self._pending: list[Any] = []
        self._count = self._num_summed = 0
        self._sums = np.zeros(_NUM_SUMS)
        self._eps = 0.0

    def add_floats(self, values: Any) -> None:
        self._floats.update(values)
        self._count += len(values)
        if self._count <= _MAX_SUMMED_FLOATS:
            self._pending.append(values)
            self._eps = max(self._eps, float(np.finfo(values.dtype).eps))
            if self._count - self._num_summed >= BLOCK:
                self._sum_pending()

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"floats": self._floats.hexdigest()}
        if 0 < self._count <= _MAX_SUMMED_FLOATS:
            if self._pending:
                self._sum_pending()
            result |= {"sums": self._sums.tolist(), "count": self._count, "eps": self._eps}
        return result | {"hash": self.exact.hexdigest()}

    def _sum_pending(self) -> None:
        values, self._pending = np.concatenate(self._pending, dtype=np.float64), []
        if not (finite := np.isfinite(values)).all():
            self.exact.update(np.where(finite, 0, np.nan_to_num(values, nan=1)).tobytes())
            values = np.where(finite, values, 0)
        # Sum the logarithms, so that large values do not hide an edit to a small one.
        scale = min(1.0, float(np.abs(values).max())) or 1.0
        logs = np.copysign(np.log1p(np.abs(values) / scale), values)
        indices, weights = np.resize(_SUM_INDICES, len(logs)), np.resize(_WEIGHTS, len(logs))
        sums = np.bincount(indices, logs * weights, _NUM_SUMS) + math.log(scale)
        # Reweight and shuffle each block's sums, so that a given position within the blocks does
        # not always add to the same sum.
        block_weights = _random_weights(self._count, _NUM_SUMS)
        self._sums += (sums * block_weights)[np.argsort(block_weights)]
        self._num_summed = self._count


def differs_by_rounding(was: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether float rounding alone explains the difference between two results of `FieldHash`."""
    if was["hash"] != now["hash"] or "eps" not in was or "eps" not in now:
        return False
    moves, eps = np.abs(np.subtract(was["sums"], now["sums"])), was["eps"]
    # Accept only small shifts that are similar across the sums. Rounding errors add up like a
    # random walk, and shift all sums about equally. Editing a few values shifts a few sums far more
    # than the rest, however large the data is.
    random_walk_limit = 64 * eps * math.sqrt(was["count"] / _NUM_SUMS + 16)
    outlier_limit = 256 * eps + 16 * float(np.median(moves))
    return bool(moves.max() <= min(random_walk_limit, outlier_limit))
