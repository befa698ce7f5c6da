"""Gathers for a loss that looks at other ranks' samples, such as a contrastive one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from truestep.distributed.group import Group
from truestep.errors import UsageError

T = TypeVar("T")


@dataclass
class Context:
    """What the engine tells the gathers about the micro-batch that is running."""

    ranks: Group = field(default_factory=Group)
    """The data-parallel group."""
    is_padding: bool = False
    """Whether it only keeps this rank in step with the others, and must not count."""


context = Context()
_local_only = False


def set_batch_group(group: Group) -> None:
    context.ranks, context.is_padding = Group() if _local_only else group, False


@contextmanager
def use_batch_group(group: Group) -> Iterator[None]:
    set_batch_group(group)
    yield


@contextmanager
def local_only() -> Iterator[None]:
    """Gathers and BatchNorm see this rank's samples alone."""
    global _local_only
    group, _local_only = context.ranks, True
    set_batch_group(group)
    try:
        yield
    finally:
        _local_only = False
        set_batch_group(group)


@overload
def all_gather(tensor: Tensor, *, return_offset: Literal[False] = False) -> Tensor: ...
@overload
def all_gather(tensor: Tensor, *, return_offset: Literal[True]) -> tuple[Tensor, int]: ...
@_disable_dynamo
def all_gather(tensor: Tensor, *, return_offset: bool = False) -> Tensor | tuple[Tensor, int]:
    """Every rank's rows, joined in rank order. Gradients flow back to the rank that made them.

    Ranks may hold different numbers of rows. With `return_offset`, also returns the place of this
    rank's first row in the result. Every rank must call this in each micro-batch.
    """
    ranks, rows = context.ranks, torch.atleast_1d(tensor)
    gathered, offset = rows, 0
    if ranks.size > 1:
        shared = rows[:0] if context.is_padding else rows
        counts = _row_counts(shared, ranks)
        gathered, offset = gather_rows(shared, counts, ranks), sum(counts[: ranks.rank])
        if context.is_padding:
            gathered = torch.cat([gathered[:offset], rows, gathered[offset:]])
    return (gathered, offset) if return_offset else gathered


@_disable_dynamo
def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order. Every rank must call this in each micro-batch."""
    ranks = context.ranks
    return [
        value
        for rank, (value, is_padding) in enumerate(
            ranks.all_gather_object((value, context.is_padding))
        )
        if rank == ranks.rank or not is_padding
    ]


def _row_counts(rows: Tensor, ranks: Group) -> list[int]:
    table = [0] * (2 * ranks.size)
    table[ranks.rank] = len(rows)
    table[ranks.size + ranks.rank] = math.prod(rows.shape[1:]) * rows.element_size()
    table = ranks.all_reduce_ints(table)
    if len(set(table[ranks.size :])) > 1:
        found = ranks.all_gather_object(f"{tuple(rows.shape)} {rows.dtype}")
        raise UsageError(
            "all_gather needs tensors that differ only in their first dimension, but the ranks "
            f"have {', '.join(found)}. Pad them to one shape."
        )
    return table[: ranks.size]


def gather_rows(rows: Tensor, counts: list[int], ranks: Group) -> Tensor:
    """The differentiable gather itself, where each rank's number of rows is known."""
    gathered: Tensor = _GatherRows.apply(rows, counts, ranks)  # type: ignore[no-untyped-call]
    return gathered


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], ranks: Group) -> Tensor:
        ctx.counts, ctx.ranks = counts, ranks
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=ranks.process_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # The step's loss is a sum over ranks, so a row's gradient is too.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.ranks.process_group)
        return total.split(ctx.counts)[ctx.ranks.rank], None, None
