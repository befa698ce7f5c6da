"""What the trainer asks of its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truestep.config import Config
from truestep.data.assembly import Assembler
from truestep.data.batches import Batch, MicroBatch, Position, map_tensors
from truestep.data.from_dataloader import Source
from truestep.data.transfer import deliver
from truestep.distributed.group import Group
from truestep.errors import UsageError


@dataclass(frozen=True)
class Probe:
    """The first samples of a step, which can be collated in any grouping."""

    size: int
    collate_on_host: Callable[[Sequence[int]], Any]
    device: torch.device | None

    def __len__(self) -> int:
        return self.size

    def collate(self, rows: Sequence[int]) -> Any:
        """A new batch of these rows on the device. The collate draws from the global generators."""
        batch = map_tensors(torch.clone, self.collate_on_host(rows))
        micro_batch = MicroBatch(batch, len(rows), False, rows)
        deliver([micro_batch], 1, self.device)
        return micro_batch.batch


class StepLoader(ABC):
    """A data set as a sequence of steps, each split into this rank's micro-batches."""

    steps_per_epoch: int | None = None
    """Unknown for a stream with no length. Under `batch_tokens`, that of the first epoch."""

    def __init__(
        self,
        source: Source,
        config: Config,
        ranks: Group,
        device: torch.device,
        training: bool,
        name: str,
        min_micro_batches: int,
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.training = training
        self.name = name
        limit = config.micro_batch_size
        self.micro_batch_size = (
            limit if isinstance(limit, int) else -(-config.batch_size // ranks.size)
        )
        """The most samples in a forward pass."""
        self._halved: int | None = None
        self._data = source.data
        self._target = None if device.type == "cpu" else device
        self._worker_options = {**source.worker_options, "pin_memory": device.type == "cuda"}
        self._assembler = Assembler(
            source.collate, config.seed, ranks.rank, ranks.size, min_micro_batches, device
        )
        if config.batch_tokens is not None and self._assembler.length is None:
            raise UsageError(
                "batch_tokens is set, but the collate cannot tell a sample's length. Use "
                "ts.TokenCollator, or give your collate a `length(sample)` method."
            )

    @abstractmethod
    def steps(self, position: Position, step: int) -> Iterator[Batch]:
        """Training steps from `position` without end, or one evaluation pass from the start.

        `step` counts the steps already finished.
        """

    @abstractmethod
    def total_steps(self, max_epochs: int | None, step: int, position: Position) -> int | None:
        """The step at which `max_epochs` epochs are done, if that can be known."""

    @abstractmethod
    def close(self) -> None:
        """End the workers. A later `steps` starts new ones."""

    @abstractmethod
    def reload(self) -> None:
        """Drop all that was read ahead, so that the next step sees the data set as it is now."""

    @abstractmethod
    def probe(self, position: Position, step: int, num_samples: int) -> Probe:
        """Up to `num_samples` samples of the step at `position`, without changing what follows."""

    def _probe_of(self, samples: list[Any]) -> Probe:
        def collate(rows: Sequence[int]) -> Any:
            # A collate may change its samples in place, so it gets copies.
            copies = [map_tensors(torch.clone, samples[row]) for row in rows]
            return self._assembler.collate_group(copies)

        return Probe(len(samples), collate, self._target)

    @property
    def fingerprint(self) -> dict[str, Any] | None:
        """What tells this data from other data, where that can be known without a pass over it."""
        return None

    def state_dict(self, position: Position) -> dict[str, Any]:
        """What to save with a checkpoint. Collective, and the same on every rank."""
        place = {"epoch": position.epoch, "offset": position.offset}
        return {**place, "ranks": self.ranks.size, "halved": self._halved, **self._state(position)}

    def load_state_dict(self, state: dict[str, Any]) -> Position:
        """The position to continue from. Data that cannot continue the run is refused."""
        automatic = self.config.micro_batch_size == "auto"
        if automatic and state["halved"] and state["ranks"] == self.ranks.size:
            self.micro_batch_size = self._halved = state["halved"]
        return self._restore(state)

    state = state_dict
    restore = load_state_dict

    def halve(self, data: Batch) -> Batch | None:
        """The latest step again, and all later ones, in micro-batches half the size. Collective."""
        largest = max(self.ranks.all_gather_object(max(micro.size for micro in data.micro_batches)))
        if largest == 1:
            return None
        self.micro_batch_size = self._halved = -(-largest // 2)
        return self._repeat()

    @abstractmethod
    def _state(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> Position: ...

    @abstractmethod
    def _repeat(self) -> Batch:
        """The latest step, split anew."""
