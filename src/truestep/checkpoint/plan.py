"""Which rank writes which box. Every rank works out the same plan from what all of them hold.

Ranks mostly hold the same names, and a model repeats a few shapes. Each is sent and handled once,
so the work grows with tensors plus ranks, and not with their product.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from truestep.checkpoint.exchange import gather_distinct
from truestep.checkpoint.manifest import Box, Layout
from truestep.checkpoint.tensor_file import DTYPES
from truestep.distributed.group import Group
from truestep.distributed.shards import Offset
from truestep.errors import CheckpointError

FileKind = Literal["frozen", "weights", "state"]
Span = tuple[Offset, Offset]
"""A box's offset and size."""

TURN = 32 << 20
"""Replicas take turns of this many bytes, so that a small model stays in one file."""


class Spec(NamedTuple):
    group: FileKind
    dtype: str
    shape: tuple[int, ...]
    spread: bool
    """Whether any holder's copy will do. If not, the lowest holder's is written."""


class Form(NamedTuple):
    """The boxes that one rank holds, of any tensor of this type and shape."""

    dtype: str
    shape: tuple[int, ...]
    spans: tuple[Span, ...]


class Holdings(NamedTuple):
    """What one rank holds."""

    specs: dict[str, Spec]
    form_of: dict[str, int]
    """An index into `forms`, for each tensor of which the rank has any element."""
    forms: list[Form]


@dataclass
class Plan:
    layouts: list[Layout] = field(default_factory=list)
    tensors: dict[str, tuple[str, int]] = field(default_factory=dict)
    share: dict[FileKind, list[tuple[str, Span]]] = field(default_factory=dict)
    """The boxes that this rank writes, for each of its files."""


def file_key(group: FileKind, rank: int) -> str:
    return f"{group}-{rank:05d}"


def agree(ranks: Group, mine: Holdings) -> Plan:
    specs = [specs for specs, _ in gather_distinct(ranks, mine.specs)]
    return make_plan(
        ranks.rank, specs, gather_distinct(ranks, mine.form_of), ranks.all_gather_object(mine.forms)
    )


def make_plan(
    rank: int,
    specs: Iterable[dict[str, Spec]],
    kinds: list[tuple[dict[str, int], list[int]]],
    forms: list[list[Form]],
) -> Plan:
    """`kinds` pairs each distinct `form_of` with its ranks, and `forms` has an item a rank."""
    sources = defaultdict(list)
    for kind, (form_of, _) in enumerate(kinds):
        for name, form in form_of.items():
            sources[name].append((kind, form))

    plan = Plan()
    written: Counter[FileKind] = Counter()
    holders_of: dict[object, tuple[dict[Span, list[int]], int]] = {}
    layout_of: dict[object, tuple[int, list[Span]]] = {}
    for name, spec in _merge_specs(specs).items():
        held = (spec, *sources[name])
        if held not in holders_of:
            found = ((r, forms[r][form]) for kind, form in sources[name] for r in kinds[kind][1])
            holders = _find_holders(name, spec, found)
            holders_of[held] = holders, max(map(len, holders.values()), default=1)
        holders, replicas = holders_of[held]
        turn = written[spec.group] // TURN % replicas if spec.spread else 0
        written[spec.group] += math.prod(spec.shape) * DTYPES[spec.dtype].itemsize
        if (held, turn) not in layout_of:
            writers = {span: ranks[turn % len(ranks)] for span, ranks in holders.items()}
            layout_of[held, turn] = len(plan.layouts), [s for s in writers if writers[s] == rank]
            boxes = [Box(file_key(spec.group, writer), *span) for span, writer in writers.items()]
            plan.layouts.append(Layout(spec.shape, boxes))
        index, spans = layout_of[held, turn]
        plan.tensors[name] = spec.dtype, index
        for span in spans:
            plan.share.setdefault(spec.group, []).append((name, span))
    return plan


def _merge_specs(every_ranks: Iterable[dict[str, Spec]]) -> dict[str, Spec]:
    merged: dict[str, Spec] = {}
    for specs in every_ranks:
        for name, spec in specs.items():
            first = merged.setdefault(name, spec)
            if first.group == "frozen" and spec.group != "frozen":
                merged[name] = first._replace(group=spec.group)
    return merged


def _find_holders(
    name: str, spec: Spec, forms: Iterable[tuple[int, Form]]
) -> dict[Span, list[int]]:
    holders: dict[Span, list[int]] = {}
    for rank, form in sorted(forms):
        if (form.dtype, form.shape) == (spec.dtype, spec.shape):
            for span in form.spans:
                holders.setdefault(span, []).append(rank)
    whole = (0,) * len(spec.shape), spec.shape
    if whole in holders:
        return {whole: holders[whole]}
    if not Layout(spec.shape, [Box("", *span) for span in holders]).is_complete():
        raise CheckpointError(
            f"Cannot save {name}: the ranks' parts do not hold each of its elements once."
        )
    return holders
