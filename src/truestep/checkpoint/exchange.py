"""Exchanges between ranks that send as little as they can."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import xxhash

from truestep.distributed.group import Group

T = TypeVar("T")


def together(ranks: Group, work: Callable[[], T]) -> T:
    """Run `work` on every rank. Each keeps its own result, and one's refusal is raised by all."""
    results: list[T] = []
    ranks.run_on_all(lambda: results.append(work()))
    return results[0]


def gather_distinct(ranks: Group, value: T) -> list[tuple[T, list[int]]]:
    """Each distinct value with the ranks that have it, lowest first. Only one of them sends it."""
    if ranks.size == 1:
        return [(value, [0])]
    digest = xxhash.xxh3_128_digest(ascii(value).encode())
    holders = defaultdict(list)
    for rank, theirs in enumerate(ranks.all_gather_object(digest)):
        holders[theirs].append(rank)
    sent = ranks.all_gather_object([value] if holders[digest][0] == ranks.rank else [])
    return [(sent[group[0]][0], group) for group in holders.values()]
