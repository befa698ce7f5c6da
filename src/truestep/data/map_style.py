"""The loader of a map-style data set: one that has `__len__` and `__getitem__`."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from truestep.data.batch_sampler import BatchSampler
from truestep.data.batches import Batch, MicroBatch, Position, map_tensors
from truestep.data.fingerprint import Fingerprint, data_changed, hash_samples
from truestep.data.loader import Probe, StepLoader
from truestep.data.micro_batcher import LocalBatch, MicroBatcher, local_batch
from truestep.data.mixture import Mixture, MixtureSampler
from truestep.data.readers import TensorReader, open_reader
from truestep.data.sampler import Indices, RandomSampler, SequentialSampler
from truestep.data.seeding import SAMPLE, fork_rng, seed_generators
from truestep.data.splitting import Rows
from truestep.data.transfer import move_and_pad
from truestep.data.workers import Workers, run_in_worker
from truestep.distributed.heartbeat import heartbeat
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
    micro_batch_size: int


class StepReader:
    """Reads this rank's micro-batches of a step. Each worker has a copy."""

    def __init__(self, data: Any, batcher: MicroBatcher, repeats: bool) -> None:
        self.reader = open_reader(data)
        self.reads_batches = self.reader.collates and batcher.collate_fn is None
        self.lengths: Indices | None = None
        self._batcher = batcher
        self._repeats = repeats

    def read_step(self, job: Job) -> LocalBatch:
        batcher, indices, limit = self._batcher, job.indices, job.micro_batch_size
        if self.reads_batches:
            split = batcher.split(len(indices), None, limit)
            if len(split.rows[0]) == len(indices):  # The usual case, kept short for small models.
                rows, batch = split.rows[0], self.reader.batch(indices)
                whole = MicroBatch(batch, len(rows), split.is_padding, rows)
                return LocalBatch([whole], split.num_micro_batches)
            return local_batch(split, [self.reader.batch(_take(indices, r)) for r in split.rows])
        self._begin(job)
        if batcher.length is not None and self.lengths is None:
            # The split depends on all lengths in the step, so this rank reads all of its samples.
            samples = self._read(job, range(len(indices)))
            split = batcher.split(len(indices), batcher.lengths_of(samples), limit)
            groups = [[samples[row] for row in rows] for rows in split.rows]
        else:
            lengths = None if self.lengths is None else self.lengths[indices].astype(np.int64)
            split = batcher.split(len(indices), lengths, limit)
            groups = [self._read(job, rows) for rows in split.rows]
        # After a batched read, reseeding would give the collate the same draws as that read.
        if batcher.collate_fn is not None and not self.reader.batched:
            batcher.seed_step(job.step)
        return local_batch(split, [batcher.collate(group) for group in groups])

    def read_rows(self, job: Job, rows: Rows) -> Any:
        """Some samples of a step, not collated."""
        self._begin(job)
        # Cloned, since a worker that sends a view sends the whole tensor behind it.
        return map_tensors(torch.clone, self._read(job, rows))

    def read_lengths(self, indices: Indices) -> Indices:
        """The lengths of these samples, found by reading them."""
        lengths: list[Any] = []
        for block in np.array_split(indices, math.ceil(len(indices) / 1024)):
            lengths.append(self._batcher.lengths_of(self.read_with_fixed_seeds(block)))
            heartbeat()
        return np.concatenate(lengths)

    def read_with_fixed_seeds(self, indices: Sequence[int] | Indices | int) -> Any:
        """Samples that depend on neither the run's seed nor its epoch."""
        indices, device = np.atleast_1d(indices), self._batcher.device
        self.reader.set_epoch(0, 0)
        seed_generators(device, SAMPLE)
        return self.reader.samples(indices, 0, 0, indices, device)

    def _begin(self, job: Job) -> None:
        self.reader.set_epoch(self._batcher.seed, job.epoch)
        if self.reader.batched:
            self._batcher.seed_step(job.step)

    def _read(self, job: Job, rows: Rows) -> Any:
        indices = _take(job.indices, rows)
        # Seeded by its position in the epoch, a sample that comes twice is augmented differently.
        keys = job.offset + np.asarray(rows) if self._repeats else indices
        batcher = self._batcher
        return self.reader.samples(indices, batcher.seed, job.epoch, keys, batcher.device)


def _take(indices: Indices, rows: Rows) -> Indices:
    return indices[rows.start : rows.stop] if isinstance(rows, range) else indices[rows]


class MapStyleLoader(StepLoader):
    """A position is just an epoch and an offset, so resuming reads no earlier sample."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._job: Job | None = None
        self._open()
        if self.training and not self._monitor.fingerprint(wait=False)["repeatable"]:
            warn(
                f"{self.name} gave two different samples for one index under the same seeds, so "
                "a resumed run will not match an unbroken one. Draw from the global generators of "
                "torch, NumPy or `random`, which are seeded for each sample."
            )
        if self.training or self.ranks.size > 1:
            self._monitor.gather(wait=False)
        self._plan_steps()
        self._monitor.edits.ignore_changes()

    def total_steps(self, max_epochs: int | None, step: int, position: Position) -> int | None:
        if max_epochs is None:
            return None
        return step + self._batch_sampler.count_until(max_epochs, position.epoch, position.offset)

    def probe(self, position: Position, step: int, num_samples: int) -> Probe:
        job = next(self._jobs(position, step) if self.training else self._jobs(Position(), 0))
        size, reader = min(num_samples, len(job.indices)), self._reader

        def read(rows: Sequence[int]) -> Any:
            if reader.reads_batches:
                return reader.reader.batch(job.indices[list(rows)])
            samples = self._run_where_samples_are_read(reader.read_rows, job, list(rows))
            self._monitor.edits.ignore_changes()
            return samples

        if reader.reads_batches:
            return Probe(size, read, self._device)
        samples = read(range(size))
        if isinstance(samples, list) and len(samples) == size:
            return self._probe_of(samples)
        # `__getitems__` returned a collated batch, so each grouping needs a read of its own.
        return Probe(size, lambda rows: self._batcher.collate(read(rows)), self._device)

    def _reopen(self) -> None:
        size = self._size
        self._open()
        if not self.training:
            if self._size != size:
                self._plan_steps()
            return
        if self._size != size:
            change = f"from {size} samples to {self._size}"
        elif self._sampler.describe() != self._order:
            change = f"from {self._order} to {self._sampler.describe()}"
        elif self._lengths_changed():
            change = "in the lengths of its samples, which batch_tokens counts"
        else:
            return
        raise UsageError(
            f"{self.name} has changed during the run, {change}. The steps of all epochs are fixed "
            "at the start. Use a stream, or train in stages with init_from."
        )

    def _lengths_changed(self) -> bool:
        planned, now = self._batch_sampler.lengths, self._reader.lengths
        if planned is None:
            return False
        if now is None:  # Reading every sample again would take too long.
            indices = np.linspace(0, self._size - 1, 64, dtype=np.int64)
            planned = planned[indices]
            now = self._run_where_samples_are_read(self._reader.read_lengths, indices)
        return not np.array_equal(planned, now)

    def _open(self) -> None:
        source, config = self._source, self.config
        mixture = source.data if isinstance(source.data, Mixture) else None
        self._data = ConcatDataset(mixture.parts) if mixture else source.data
        self._sampler: SequentialSampler
        if self.training and mixture:
            self._sampler = MixtureSampler(mixture, config.seed, config.shuffle)
        elif self.training and source.make_sampler:
            self._sampler = source.make_sampler()
        else:
            kind = RandomSampler if config.shuffle else SequentialSampler
            self._sampler = kind(len(self._data), config.seed)
        self._size = len(self._data)
        self._reader = StepReader(self._data, self._batcher, self._sampler.repeats)
        self._runs_user_code = not self._reader.reader.collates
        # With the lengths known, a rank need not read the samples that it does not train on.
        if self._batcher.length is not None and (config.batch_tokens or self.ranks.size > 1):
            self._reader.lengths = self._reader.reader.lengths(self._batcher.collate_fn)
        # Indexing a tensor costs less than receiving the result from a worker.
        in_process = isinstance(self._reader.reader, TensorReader) and source.collate is None
        self._num_workers = 0 if in_process else config.num_workers

    def _plan_steps(self) -> None:
        config, lengths = self.config, self._reader.lengths
        if lengths is None and config.batch_tokens is not None:
            if self._size > 100_000:
                say(f"Measuring all of {self.name}. A `lengths` attribute on it would save this.")
            indices = np.arange(self._size)
            lengths = self._run_where_samples_are_read(self._reader.read_lengths, indices)
        self._order = self._sampler.describe()
        self._batch_sampler = BatchSampler(
            self._sampler, config.batch_size, config.drop_last, config.batch_tokens, lengths
        )
        if next(self._batch_sampler.steps(0, 0), None) is None:
            raise UsageError(
                f"drop_last leaves nothing of {self.name}: its {self._sampler.size} samples do not "
                f"fill one step of batch_size={config.batch_size}. Lower that, or turn drop_last "
                "off."
            )
        self.steps_per_epoch = self._batch_sampler.count(0, 0)

    def _steps(self, position: Position, step: int) -> Iterator[Batch]:
        return map(self._load, self._jobs(position, step))

    def _jobs(self, position: Position, step: int) -> Iterator[Job]:
        """Steps without end. Evaluation repeats epoch 0, so workers can prefetch the next pass."""
        epoch, offset = position.epoch, position.offset
        while True:
            for start, indices, is_last in self._batch_sampler.steps(epoch, offset):
                yield Job(step, epoch, start, indices, is_last, self.micro_batch_size)
                step += 1
            epoch, offset, step = (epoch + 1, 0, step) if self.training else (0, 0, 0)

    def _load(self, job: Job) -> Batch:
        self._job = job
        size = len(job.indices)
        after = (
            Position(job.epoch + 1) if job.ends_epoch else Position(job.epoch, job.offset + size)
        )
        local = self._from_workers(job, after) if self._num_workers else self._reader.read_step(job)
        move_and_pad(local.micro_batches, local.num_micro_batches, self._device)
        indices: Any = job.indices
        return Batch(local.micro_batches, size, job.ends_epoch, after, indices)

    def _from_workers(self, job: Job, after: Position) -> LocalBatch:
        if self._workers is None:
            work, options = self._reader.read_step, self._worker_options
            self._workers = Workers(work, self._data, self._num_workers, options)
        prefetched, self._next_read = self._next_read, None  # It stays None if the read fails.
        if prefetched != (job.epoch, job.offset, job.step, job.micro_batch_size):
            self._workers.start(self._jobs(Position(job.epoch, job.offset), job.step))
        local: LocalBatch = self._workers.next_result()
        if job.ends_epoch and not self.training:
            self._next_read = (0, 0, 0, job.micro_batch_size)
        else:
            self._next_read = (after.epoch, after.offset, job.step + 1, job.micro_batch_size)
        return local

    def _repeat_step(self) -> Batch:
        assert self._job is not None
        return self._load(replace(self._job, micro_batch_size=self.micro_batch_size))

    def _state_dict(self, position: Position, prints: list[Fingerprint]) -> dict[str, Any]:
        return {"order": self._order, "fingerprint": prints[0]}

    def _load_state_dict(self, state: dict[str, Any]) -> tuple[Position, Fingerprint]:
        if "bookmarks" in state:
            raise data_changed(self.name, "that was a stream, and this has indices")
        if state["order"] != self._order:
            raise data_changed(
                self.name, f"an epoch was {state['order']}, and is now {self._order}"
            )
        position = Position(state["epoch"], state["offset"])
        if next(self._batch_sampler.steps(position.epoch, position.offset), None) is None:
            # With a larger batch_size, drop_last may leave nothing of this epoch.
            position = Position(position.epoch + 1)
        return position, state["fingerprint"]

    def _hash_samples(self, quick_hash: Callable[[], Any] | None) -> Fingerprint:
        count = 4 if self._runs_user_code else 16  # The user's own reads may be slow.
        indices = sorted({(self._size - 1) * number // (count - 1) for number in range(count)})
        read = self._reader.read_with_fixed_seeds
        hashes = self._run_where_samples_are_read(hash_samples, read, indices, quick_hash)
        return {"size": self._size, **hashes}

    def _run_where_samples_are_read(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """With workers, this process never reads: they would inherit the files that it opens."""
        if self._num_workers == 0:
            with fork_rng(self._device):
                return work(*arguments)
        return run_in_worker(functools.partial(work, *arguments), self._data, self._worker_options)
