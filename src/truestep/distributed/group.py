"""A process group, with collectives for Python objects that also work in a single process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from truestep.errors import TruestepError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """A group's size, and this process's rank in it.

    In a single process, `process_group` and `cpu_group` are None.
    """

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    """For tensors on the training device."""
    cpu_group: dist.ProcessGroup | None = None
    """For Python objects. It uses gloo, so that its collectives never wait for the GPU."""

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, group=self.cpu_group, group_src=source)
        return box[0]

    def all_reduce_ints(self, numbers: list[int]) -> list[int]:
        """The sum of each number over the ranks."""
        if self.size == 1:
            return numbers
        sums = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(sums, group=self.cpu_group)
        return [int(total) for total in sums.numpy()]

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Gather `work()` from all ranks. If one raises TruestepError, all do."""
        if self.size == 1:
            return [work()]
        outcome: T | TruestepError
        try:
            outcome = work()
        except TruestepError as error:
            outcome = error
        results = []
        for result in self.all_gather_object(outcome):
            if isinstance(result, TruestepError):
                raise result
            results.append(result)
        return results

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give all ranks its result or its TruestepError."""
        result: Any = self.run_on_all(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]
