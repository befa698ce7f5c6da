"""Cuts a stream into steps, in the training process or in its one worker."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from truestep.data.batches import map_tensors
from truestep.data.fingerprint import SampleHash, sample_hash
from truestep.data.micro_batcher import LocalBatch, MicroBatcher, local_batch
from truestep.data.resumable import ResumableIterator, StreamState
from truestep.data.seeding import derive
from truestep.data.workers import hide_worker_info

_Step = tuple[list[Any], bool, StreamState]
"""A step's samples, whether it ends the epoch, and the position after it."""


@dataclass(slots=True)
class StreamJob:
    """A request for one step."""

    micro_batch_size: int
    seek_to: StreamState | None = None
    strict: bool = True
    keep_samples: bool = False


@dataclass(slots=True)
class StreamBatch(LocalBatch):
    """What one rank read for one step."""

    size: int
    ends_epoch: bool
    state: StreamState
    """The position after these samples."""
    sample_hash: SampleHash | None = None
    """Set on some steps, for the ranks to check that they read the same stream."""
    samples: list[Any] | None = None
    """A copy of the samples before collation, if the job asked for it."""


@dataclass
class StreamReader:
    """Reads one step ahead, so that it can tell which step ends the epoch."""

    iterator: ResumableIterator
    batcher: MicroBatcher
    batch_size: int
    batch_tokens: int | None
    drop_last: bool
    sharded: bool
    training: bool
    hides_worker: bool = True
    """Some streams, such as Hugging Face's, change their order if they see a worker."""

    def read_step(self, job: StreamJob) -> StreamBatch:
        if job.seek_to is not None:
            self._steps, self._num_read = self._steps_from(job.seek_to, job.strict), 0
        try:
            with hide_worker_info() if self.hides_worker else nullcontext():
                self._current = next(self._steps)
        except (AttributeError, AssertionError):
            if (
                job.seek_to is None
                or not self.hides_worker
                or not torch.utils.data.get_worker_info()
            ):
                raise
            # This stream may be written for workers alone, and need `get_worker_info()`.
            self.hides_worker = False
            return self.read_step(job)
        self._num_read += 1
        return self.collate_current(job)

    def collate_current(self, job: StreamJob) -> StreamBatch:
        """Split and collate the step that was read last."""
        (originals, ends_epoch, state), batcher = self._current, self.batcher
        # A collate may change its samples in place, so it gets copies if they are to be kept.
        samples = map_tensors(torch.clone, originals) if job.keep_samples else originals
        if not samples:
            return StreamBatch([], 0, 0, ends_epoch, state)
        ends_hash = None
        if batcher.num_ranks > 1 and (self._num_read <= 4 or self._num_read % 100 == 0):
            ends_hash = sample_hash([samples[0], samples[-1]])
        lengths = batcher.lengths_of(samples)
        split = batcher.split(len(samples), lengths, job.micro_batch_size, self.sharded)
        if batcher.collate_fn is not None:
            # A worker that reads ahead does not know the step's number, so the position seeds.
            batcher.seed_step(derive(state.epoch, state.count))
        batches = [batcher.collate([samples[row] for row in rows]) for rows in split.rows]
        micro_batches = local_batch(split, batches).micro_batches
        kept = map_tensors(torch.clone, originals) if job.keep_samples else None
        count = split.num_micro_batches
        return StreamBatch(micro_batches, count, len(samples), ends_epoch, state, ends_hash, kept)

    def _steps_from(self, start: StreamState, strict: bool) -> Iterator[_Step]:
        self.iterator.seek(start, self.batcher.device, strict)
        while True:
            steps = self._rest_of_epoch()
            samples, state = next(steps, ([], start))
            for following in steps:
                yield samples, False, state
                samples, state = following
            self.iterator.next_epoch()
            yield samples, True, self.iterator.state()
            if not self.training:
                self.iterator.seek(StreamState(), self.batcher.device, strict)

    def _rest_of_epoch(self) -> Iterator[tuple[list[Any], StreamState]]:
        """Each step's samples, and the position after them."""
        iterator, budget, length = self.iterator, self.batch_tokens, self.batcher.length
        samples: list[Any] = []
        tokens, previous_state = 0, StreamState()
        for sample in iterator.read(self.batcher.device):
            if budget is not None and length is not None:
                size = length(sample)
                if samples and tokens + size > budget:
                    yield samples, previous_state
                    samples, tokens = [], 0
                tokens, previous_state = tokens + size, iterator.state()
            samples.append(sample)
            if len(samples) == self.batch_size:
                yield samples, iterator.state()
                samples, tokens = [], 0
        fills_budget = budget is not None and tokens >= budget
        if samples and (fills_budget or not self.drop_last):
            yield samples, iterator.state()
