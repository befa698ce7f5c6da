"""Decides which rank writes which shard. Every rank computes the same plan.

Most ranks hold the same tensor names, and most tensors share a few shapes. Each distinct name list
and shape is sent and processed only once, so the cost is O(tensors + ranks), not their product.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import xxhash

from truestep.checkpoint.manifest import Layout, SavedShard
from truestep.checkpoint.tensor_file import DTYPES
from truestep.distributed.group import Group
from truestep.distributed.shards import Offset
from truestep.errors import CheckpointError

T = TypeVar("T")
FileKind = Literal["frozen", "weights", "state"]
Region = tuple[Offset, Offset]
"""A shard's offset and size."""

BYTES_PER_TURN = 32 << 20
"""Ranks take turns writing replicated tensors, this many bytes each. Small models need one turn."""


class TensorSpec(NamedTuple):
    kind: FileKind
    dtype: str
    shape: tuple[int, ...]
    replicated: bool
    """Whether all copies of a shard are equal. If not, the lowest rank that holds it writes it."""


class Sharding(NamedTuple):
    """The shards that one rank holds of a tensor with this dtype and shape."""

    dtype: str
    shape: tuple[int, ...]
    regions: tuple[Region, ...]


class LocalTensors(NamedTuple):
    """Describes the tensors and shards that one rank holds."""

    specs: dict[str, TensorSpec]
    sharding_of: dict[str, int]
    """Maps a tensor's name to an index into `shardings`, if this rank holds any part of it."""
    shardings: list[Sharding]


@dataclass
class Plan:
    layouts: list[Layout] = field(default_factory=list)
    tensors: dict[str, tuple[str, int]] = field(default_factory=dict)
    """As in the manifest: each tensor's dtype, and the index of its layout."""
    to_write: dict[FileKind, list[tuple[str, Region]]] = field(default_factory=dict)
    """The shards that this rank writes into each of its files."""


def file_key(kind: FileKind, rank: int) -> str:
    return f"{kind}-{rank:05d}"


def gather_distinct(ranks: Group, value: T) -> list[tuple[T, list[int]]]:
    """All-gather `value` as (distinct value, ranks that have it) pairs, sending each just once."""
    if ranks.size == 1:
        return [(value, [0])]
    digest = xxhash.xxh3_128_digest(ascii(value).encode())
    holders = defaultdict(list)
    for rank, their_digest in enumerate(ranks.all_gather_object(digest)):
        holders[their_digest].append(rank)
    sent = ranks.all_gather_object([value] if holders[digest][0] == ranks.rank else [])
    return [(sent[group[0]][0], group) for group in holders.values()]


def agree_on_plan(ranks: Group, local: LocalTensors) -> Plan:
    specs = [specs for specs, _ in gather_distinct(ranks, local.specs)]
    groups = gather_distinct(ranks, local.sharding_of)
    return make_plan(ranks.rank, specs, groups, ranks.all_gather_object(local.shardings))


def make_plan(
    rank: int,
    specs: Iterable[dict[str, TensorSpec]],
    groups: list[tuple[dict[str, int], list[int]]],
    shardings: list[list[Sharding]],
) -> Plan:
    """Assign each shard to the rank that will write it, and return the plan for `rank`.

    `groups` pairs each distinct `sharding_of` with its ranks. `shardings` is indexed by rank.
    """
    # For each tensor: the groups that hold a part of it, with that part's index in `shardings`.
    sources = defaultdict(list)
    for group, (sharding_of, _) in enumerate(groups):
        for name, index in sharding_of.items():
            sources[name].append((group, index))

    plan = Plan()
    planned_bytes: Counter[FileKind] = Counter()
    # Tensors with the same spec and sources are sharded alike, so work out each layout only once.
    holders_cache: dict[object, tuple[dict[Region, list[int]], int]] = {}
    layout_cache: dict[object, tuple[int, list[Region]]] = {}
    for name, spec in _merge_specs(specs).items():
        key = (spec, *sources[name])
        if key not in holders_cache:
            by_rank = {r: shardings[r][i] for group, i in sources[name] for r in groups[group][1]}
            holders = _find_holders(name, spec, by_rank)
            holders_cache[key] = holders, max(map(len, holders.values()), default=1)
        holders, replicas = holders_cache[key]
        # `turn` says which of the ranks that hold a region writes it.
        turn = planned_bytes[spec.kind] // BYTES_PER_TURN % replicas if spec.replicated else 0
        planned_bytes[spec.kind] += math.prod(spec.shape) * DTYPES[spec.dtype].itemsize
        if (key, turn) not in layout_cache:
            writers = {region: ranks[turn % len(ranks)] for region, ranks in holders.items()}
            own = [region for region, writer in writers.items() if writer == rank]
            layout_cache[key, turn] = len(plan.layouts), own
            shards = [SavedShard(file_key(spec.kind, r), *region) for region, r in writers.items()]
            plan.layouts.append(Layout(spec.shape, shards))
        layout, own = layout_cache[key, turn]
        plan.tensors[name] = spec.dtype, layout
        for region in own:
            plan.to_write.setdefault(spec.kind, []).append((name, region))
    return plan


def _merge_specs(specs_of_ranks: Iterable[dict[str, TensorSpec]]) -> dict[str, TensorSpec]:
    """Use the lowest rank's spec for each tensor, but mark it frozen only if all ranks agree."""
    merged: dict[str, TensorSpec] = {}
    for specs in specs_of_ranks:
        for name, spec in specs.items():
            first = merged.setdefault(name, spec)
            if first.kind == "frozen" and spec.kind != "frozen":
                merged[name] = first._replace(kind=spec.kind)
    return merged


def _find_holders(
    name: str, spec: TensorSpec, by_rank: dict[int, Sharding]
) -> dict[Region, list[int]]:
    """The regions that make up a tensor, each with the ranks that hold it."""
    holders: dict[Region, list[int]] = {}
    for rank, sharding in sorted(by_rank.items()):
        if (sharding.dtype, sharding.shape) == (spec.dtype, spec.shape):
            for region in sharding.regions:
                holders.setdefault(region, []).append(rank)
    whole = (0,) * len(spec.shape), spec.shape
    if whole in holders:
        return {whole: holders[whole]}
    if not Layout(spec.shape, [SavedShard("", *region) for region in holders]).is_complete():
        raise CheckpointError(
            f"Cannot save {name}: the ranks' parts do not hold each of its elements once."
        )
    return holders
