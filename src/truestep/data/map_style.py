"""The feed of a data set that has `__len__` and `__getitem__`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from truestep.data.assembly import Assembler, Share, share_of
from truestep.data.batch_sampler import Schedule
from truestep.data.batches import Batch, MicroBatch, Position, map_tensors
from truestep.data.fingerprint import changed, difference, fingerprint
from truestep.data.from_dataloader import Source
from truestep.data.loader import Probe, StepLoader
from truestep.data.reading import Reader, TensorReader, open_reader
from truestep.data.sampler import Indices, Order, Shuffled
from truestep.data.seeding import SAMPLE, fork_rng, seed_generators
from truestep.data.splitting import Rows
from truestep.data.transfer import deliver
from truestep.data.workers import Workers, run_in_worker
from truestep.errors import UsageError
from truestep.utils.messages import say, warn


@dataclass(slots=True)
class Job:
    """One step to read."""

    step: int
    epoch: int
    offset: int
    indices: Indices
    ends_epoch: bool
    limit: int
    """The micro-batch size."""


class Loader:
    """Turns a job into this rank's micro-batches. Each worker has a copy."""

    def __init__(self, reader: Reader, assembler: Assembler, repeats: bool) -> None:
        self.reader = reader
        self.assembler = assembler
        self.lengths: Indices | None = None
        self._repeats = repeats
        self._direct = reader.collates and assembler.collate is None

    def __getitem__(self, job: Job) -> Share:
        assembler, indices = self.assembler, job.indices
        if self._direct:
            split = assembler.split(len(indices), None, job.limit)
            if len(split.pieces[0]) == len(indices):
                rows = split.pieces[0]
                whole = MicroBatch(self.reader.batch(indices), len(rows), not split.real, rows)
                return Share([whole], split.passes)
            return share_of(
                split, [self.reader.batch(_take(indices, rows)) for rows in split.pieces]
            )
        self.reader.set_epoch(assembler.seed, job.epoch)
        if self.reader.batched:
            assembler.seed_batches(job.step)
        if assembler.length is not None and self.lengths is None:
            samples = self._read(job, range(len(indices)))
            split = assembler.split(len(indices), assembler.measure(samples), job.limit)
            groups = [[samples[row] for row in rows] for rows in split.pieces]
        else:
            lengths = None if self.lengths is None else self.lengths[indices].astype(np.int64)
            split = assembler.split(len(indices), lengths, job.limit)
            groups = [self._read(job, rows) for rows in split.pieces]
        if self.reader.batched:
            # Reseeding would make the collate repeat the draws of the fetch.
            return share_of(split, [assembler.collate_group(group) for group in groups])
        return assembler.assemble(split, groups, job.step)

    def measure_all(self, size: int) -> Indices:
        """Every sample's length, by reading them all."""
        blocks = np.array_split(np.arange(size), -(-size // 1024))
        return np.concatenate([self.assembler.measure(self.probe(block)) for block in blocks])

    def probe(self, indices: Indices) -> Any:
        """Samples as they are under fixed seeds, whatever the run's."""
        device = self.assembler.device
        self.reader.set_epoch(0, 0)
        seed_generators(device, SAMPLE)
        return self.reader.samples(indices, 0, 0, indices, device)

    def read_rows(self, job: Job, rows: Rows) -> Any:
        """Samples of a step, under the seeds that the step itself uses."""
        self.reader.set_epoch(self.assembler.seed, job.epoch)
        self.assembler.seed_batches(job.step)
        samples = self._read(job, rows)
        return map_tensors(torch.clone, samples)  # Sending a view would send its whole storage.

    def _read(self, job: Job, rows: Rows) -> Any:
        indices = draws = _take(job.indices, rows)
        if self._repeats:
            # A sample that is drawn twice should not be augmented twice in the same way.
            draws = job.offset + np.asarray(rows)
        assembler = self.assembler
        return self.reader.samples(indices, assembler.seed, job.epoch, draws, assembler.device)


def _take(indices: Indices, rows: Rows) -> Indices:
    return indices[rows.start : rows.stop] if isinstance(rows, range) else indices[rows]


class MapStyleLoader(StepLoader):
    """Its position is a number: resuming seeks, on any layout."""

    def __init__(self, source: Source, *arguments: Any) -> None:
        super().__init__(source, *arguments)
        config, size = self.config, len(source.data)
        self._size = size
        order = source.order if self.training else None
        if order is None:
            order = (Shuffled if config.shuffle else Order)(size, config.seed)
        reader = open_reader(source.data)
        self._loader = Loader(reader, self._assembler, order.repeats)
        # Handing a batch over from a worker costs more than this reader takes to make it.
        in_process = isinstance(reader, TensorReader) and source.collate is None
        self._worker_count = 0 if in_process else config.num_workers
        self._workers: Workers | None = None
        self._prefetched: tuple[int, int, int, int] | None = None
        self._job: Job | None = None
        self._fingerprint = self._identify() if self.training or self.ranks.size > 1 else None
        lengths = self._find_lengths()
        self._schedule = Schedule(
            order, config.batch_size, config.drop_last, config.batch_tokens, lengths
        )
        if next(self._schedule.epoch(0, 0), None) is None:
            raise UsageError(
                f"drop_last leaves nothing of {self.name}: its {order.size} samples do not fill "
                f"one step of batch_size={config.batch_size}. Lower that, or turn drop_last off."
            )
        self.steps_per_epoch = self._schedule.count(0, 0)

    def steps(self, position: Position, step: int) -> Iterator[Batch]:
        if not self.training:
            position, step = Position(), 0
        for job in self._jobs(position.epoch, position.offset, step):
            self._job = job
            yield self._finish(job, self._load(job))
            if job.ends_epoch and not self.training:
                return

    def total_steps(self, max_epochs: int | None, step: int, position: Position) -> int | None:
        if max_epochs is None:
            return None
        return step + self._schedule.count_until(max_epochs, position.epoch, position.offset)

    @property
    def fingerprint(self) -> dict[str, Any]:
        self._fingerprint = self._fingerprint or self._identify()
        return self._fingerprint

    def _state(self, position: Position) -> dict[str, Any]:
        return {
            "order": self._schedule.order.describe(),
            "fingerprint": self.fingerprint,
        }

    def _restore(self, state: dict[str, Any]) -> Position:
        if "fingerprint" not in state:
            raise changed(self.name, "that was a stream, and this has indices")
        if change := difference(state["fingerprint"], self.fingerprint):
            raise changed(self.name, change)
        if state["order"] != (order := self._schedule.order.describe()):
            raise changed(self.name, f"an epoch was {state['order']}, and is now {order}")
        epoch, offset = state["epoch"], state["offset"]
        if next(self._schedule.epoch(epoch, offset), None) is None:
            # Under a new batch_size, drop_last may leave nothing of this epoch.
            return Position(epoch + 1)
        return Position(epoch, offset)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = self._prefetched = None

    def reload(self) -> None:
        self.close()
        self._loader.reader = open_reader(self._data)

    def probe(self, position: Position, step: int, num_samples: int) -> Probe:
        if not self.training:
            position, step = Position(), 0
        job = next(self._jobs(position.epoch, position.offset, step))
        size, loader = min(num_samples, len(job.indices)), self._loader
        if loader._direct:
            return Probe(
                size, lambda rows: loader.reader.batch(job.indices[list(rows)]), self._target
            )
        samples = self._away(loader.read_rows, job, range(size))
        if isinstance(samples, list) and len(samples) == size:
            return self._probe_of(samples)

        # `__getitems__` returned a finished batch, which cannot be taken apart.
        def read_again(rows: Sequence[int]) -> Any:
            return self._assembler.collate_group(self._away(loader.read_rows, job, list(rows)))

        return Probe(size, read_again, self._target)

    def _jobs(self, epoch: int, offset: int, step: int) -> Iterator[Job]:
        """Steps without end. Evaluation repeats its one pass, so workers can read into the next."""
        while True:
            for start, indices, last in self._schedule.epoch(epoch, offset):
                yield Job(step, epoch, start, indices, last, self.micro_batch_size)
                step += 1
            epoch, offset, step = (epoch + 1, 0, step) if self.training else (0, 0, 0)

    def _load(self, job: Job) -> Share:
        if self._worker_count == 0:
            return self._loader[job]
        if self._workers is None:
            self._workers = Workers(
                self._loader, self._data, self._worker_count, self._worker_options
            )
        if self._prefetched != (job.epoch, job.offset, job.step, job.limit):
            self._workers.start(self._jobs(job.epoch, job.offset, job.step))
        self._prefetched = None
        share: Share = self._workers.take()
        if job.ends_epoch and not self.training:
            self._prefetched = (0, 0, 0, job.limit)
        else:
            after = _position_after(job)
            self._prefetched = (after.epoch, after.offset, job.step + 1, job.limit)
        return share

    def _finish(self, job: Job, share: Share) -> Batch:
        deliver(share.micro_batches, share.passes, self._target)
        indices: Any = job.indices
        return Batch(
            share.micro_batches, len(indices), job.ends_epoch, _position_after(job), indices
        )

    def _repeat(self) -> Batch:
        assert self._job is not None
        job = replace(self._job, limit=self.micro_batch_size)
        return self._finish(job, self._load(job))

    def _identify(self) -> dict[str, Any]:
        """The data's fingerprint, which must be the same on every rank."""
        probes = 16 if self._loader.reader.collates else 4  # The user's own reads may be slow.
        own: dict[str, Any] = self._away(fingerprint, self._loader.probe, self._size, probes)
        prints = self.ranks.all_gather_object(own)
        for rank, other in enumerate(prints):
            if change := difference(prints[0], other):
                raise UsageError(
                    f"{self.name} differs between rank 0 and rank {rank}: {change}. Give every "
                    "rank the whole data set, built with the same seed, and truestep will deal it "
                    "out; or wrap each rank's own part in ts.Sharded."
                )
        if self.training and not own["repeatable"]:
            warn(
                f"{self.name} gave two different samples for one index under the same seeds, so "
                "a resumed run will not match an unbroken one. Draw from the global generators of "
                "torch, NumPy or `random`, which are seeded for each sample."
            )
        return prints[0]

    def _find_lengths(self) -> Indices | None:
        """All lengths, where a rank needs those of samples that it does not train on."""
        budgeted = self.config.batch_tokens is not None
        if self._assembler.length is None or not (budgeted or self.ranks.size > 1):
            return None
        lengths = self._loader.lengths = self._loader.reader.lengths(self._assembler.collate)
        if lengths is None and budgeted:
            if self._size > 100_000:
                say(f"Measuring all of {self.name}. A `lengths` attribute on it would save this.")
            lengths = self._away(self._loader.measure_all, self._size)
        return lengths

    def _away(self, work: Any, *arguments: Any) -> Any:
        """Run `work` where samples are read: a file that a data set opens must not be forked."""
        if self._worker_count == 0:
            with fork_rng(self._assembler.device):
                return work(*arguments)
        return run_in_worker(functools.partial(work, *arguments), self._data, self._worker_options)


def _position_after(job: Job) -> Position:
    if job.ends_epoch:
        return Position(job.epoch + 1)
    return Position(job.epoch, job.offset + len(job.indices))
