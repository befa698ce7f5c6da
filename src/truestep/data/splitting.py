"""How a step's samples are split over ranks and micro-batches. Any split has the same gradient."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from truestep.data.sampler import Indices

Rows = Sequence[int]

_ATTENTION_WIDTH = 1024
"""The row width at which masked attention costs as much as the rest of a small transformer."""


@dataclass(frozen=True, slots=True)
class Split:
    """One rank's part of a step."""

    pieces: Sequence[Rows]
    """The rows of each micro-batch. A rank with no share has one piece, to make filler from."""
    real: int
    """How many of the pieces count."""
    passes: int
    """How many micro-batches every rank runs."""


def even_parts(rows: range, parts: int) -> list[range]:
    """Consecutive parts whose sizes differ by at most one, the larger first."""
    size, extra = divmod(len(rows), parts)
    bounds = [part * size + min(part, extra) for part in range(parts + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]


@functools.lru_cache(maxsize=256)
def split_evenly(samples: int, rank: int, ranks: int, limit: int, min_passes: int) -> Split:
    """Consecutive shares, in as few micro-batches of at most `limit` samples as will do."""
    shares = even_parts(range(samples), ranks)
    passes = max(min_passes, -(-len(shares[0]) // limit))
    if not shares[rank]:
        return Split(even_parts(shares[0], passes)[:1], 0, passes)
    pieces = [piece for piece in even_parts(shares[rank], passes) if piece]
    return Split(pieces, len(pieces), passes)


def split_by_length(
    lengths: Indices, rank: int, ranks: int, limit: int, min_passes: int, pass_cost: float | None
) -> Split:
    """Balance tokens over ranks, then cut micro-batches that need little padding.

    A further pass is made where it saves more than `pass_cost` tokens of padding. With None,
    micro-batches are packed, not padded, so they are as few as possible and balanced.
    """
    shares = balance(lengths, ranks, -(-len(lengths) // ranks))
    passes = max(min_passes, -(-len(shares[0]) // limit))
    share = shares[rank]
    if pass_cost is None:
        groups = balance(lengths[share], passes, limit)
        pieces = [share[group] for group in groups if len(group)]
    else:
        # Shares are alike, so all ranks take the number of passes that suits the first.
        cuts = _cut(lengths[shares[0]], passes, limit, pass_cost)
        passes = max(passes, len(cuts) - 1)
        if rank > 0:
            cuts = _cut(lengths[share], -(-len(share) // limit), limit, -1, passes)
        pieces = [share[start:stop] for start, stop in pairwise(cuts)]
    if not pieces:
        return Split([shares[0][-1:].tolist()], 0, passes)
    return Split([piece.tolist() for piece in pieces], len(pieces), passes)


def balance(lengths: Indices, groups: int, limit: int) -> list[Indices]:
    """Groups of at most `limit` rows with about equal tokens: fuller groups, longer rows first."""
    longest_first = np.argsort(-lengths, kind="stable")
    if groups == 1:
        return [longest_first]
    members: list[list[int]] = [[] for _ in range(groups)]
    lightest = [(0, 0, group) for group in range(groups)]
    for row, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
        tokens, count, group = heapq.heappop(lightest)
        members[group].append(row)
        if count + 1 < limit:
            heapq.heappush(lightest, (tokens + length, count + 1, group))
    return [np.array(rows, dtype=np.int64) for rows in sorted(members, key=len, reverse=True)]


def pack_rows(lengths: list[int]) -> tuple[list[tuple[int, int]], int, int]:
    """Each sample's row and first column, the number of rows, and their width.

    One row wastes nothing on padding, but attention's cost grows with the square of its width.
    """
    sizes = np.array(lengths, dtype=np.int64)

    def width(rows: list[Indices]) -> int:
        return max(int(sizes[row].sum()) for row in rows)

    # Rows narrower than the longest sample cannot be had, so more than this only adds padding.
    most = -(-sum(lengths) // max(*lengths, 1))
    counts = {max(1, round(most * part)) for part in (1, 0.9, 0.75, 0.5, 0.33, 0.25, 0.12)}
    rows = min(
        (balance(sizes, count, len(lengths)) for count in sorted(counts)),
        key=lambda rows: len(rows) * width(rows) * (_ATTENTION_WIDTH + width(rows)),
    )
    places = [(0, 0)] * len(lengths)
    for number, row in enumerate(rows):
        start = 0
        for sample in sorted(row.tolist()):
            places[sample] = (number, start)
            start += lengths[sample]
    return places, len(rows), width(rows)


def _cut(
    lengths: Indices, pieces: int, limit: int, pass_cost: float, most: int | None = None
) -> list[int]:
    """Bounds that cut falling lengths into `pieces`, and into more while a cut pays for itself."""
    if len(lengths) == 0:
        return []
    parts = [part for part in even_parts(range(len(lengths)), pieces) if part]
    cuts = _settle(lengths, [0, *(part.stop for part in parts)], limit)

    @functools.cache
    def best_cut(start: int, stop: int) -> tuple[int, int]:
        return _best_cut(lengths, start, stop, limit)

    while len(cuts) - 1 < min(most or len(lengths), len(lengths)):
        saving, cut = max(best_cut(*piece) for piece in pairwise(cuts) if piece[1] - piece[0] > 1)
        if saving <= pass_cost:
            break
        cuts = sorted([*cuts, cut])
    return _settle(lengths, cuts, limit)


def _settle(lengths: Indices, cuts: list[int], limit: int) -> list[int]:
    """Move each cut to the best place between its neighbours."""
    for _ in range(2):
        for place in range(1, len(cuts) - 1):
            cuts[place] = _best_cut(lengths, cuts[place - 1], cuts[place + 1], limit)[1]
    return cuts


def _best_cut(lengths: Indices, start: int, stop: int, limit: int) -> tuple[int, int]:
    """The most padding that one cut of this run saves, and where it goes."""
    cuts = np.arange(max(start + 1, stop - limit), min(stop - 1, start + limit) + 1)
    savings = (lengths[start] - lengths[cuts]) * (stop - cuts)
    best = savings.argmax()
    return int(savings[best]), int(cuts[best])
