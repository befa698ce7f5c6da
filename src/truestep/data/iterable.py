"""The feed of a stream: data that can be iterated, but not indexed."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from truestep.data.assembly import Share
from truestep.data.batches import Batch, MicroBatch, Position
from truestep.data.chunks import Chunk, Chunker, Quota
from truestep.data.cursor import Bookmark, Cursor, is_one_shot, used_up
from truestep.data.fingerprint import alike, changed
from truestep.data.from_dataloader import Source
from truestep.data.loader import Probe, StepLoader
from truestep.data.seeding import fork_rng
from truestep.data.splitting import even_parts
from truestep.data.transfer import deliver
from truestep.data.workers import Workers
from truestep.errors import UsageError
from truestep.utils.messages import say


class Sharded(IterableDataset[Any]):
    """Says that each rank already holds its own part of the data, so none is dealt out.

    The parts may differ in length. A run on sharded data resumes only on as many ranks.
    """

    def __init__(self, stream: Any) -> None:
        if isinstance(stream, DataLoader):
            raise UsageError(
                "ts.Sharded wraps a data set, not a DataLoader. "
                "Write DataLoader(ts.Sharded(stream), ...)."
            )
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        yield from self.stream


class IterableLoader(StepLoader):
    """Every rank reads a whole stream and keeps its share, or reads its own if that is sharded."""

    def __init__(self, source: Source, sharded: bool, layout: str, *arguments: Any) -> None:
        super().__init__(source, *arguments)
        config, ranks, stream = self.config, self.ranks, source.data
        self._own = sharded and ranks.size > 1
        self._shards = ranks.size if sharded else None
        self._layout = layout
        self._quota = self._divide()
        many_epochs = config.max_steps is None and (config.max_epochs or 1) > 1
        if self.training and many_epochs and is_one_shot(stream):
            raise used_up(self.name)
        cursor = Cursor(stream, self.name, (config.seed,), ranks.rank if self._own else 0)
        self._chunker = Chunker(cursor, self._assembler, self._quota, self.training)
        self._in_worker = config.num_workers > 0 and not is_one_shot(stream)
        if self._in_worker and config.num_workers > 1 and self.training:
            say(f"{self.name} is a stream, so one worker reads it: more would change its order.")
        self._workers: Workers | None = None
        self._ready: tuple[Bookmark, int] | None = None
        """The place and micro-batch size at which reading would go on."""
        self._before = Position()
        self._has_read = False
        self._peeked: tuple[Bookmark, int, Chunk] | None = None
        self._first: tuple[Bookmark, list[Any]] | None = None
        self._size = None if config.batch_tokens else _length(stream)
        self.steps_per_epoch = self._steps_after(0)

    def steps(self, position: Position, step: int) -> Iterator[Batch]:
        if not self.training:
            position = Position()
        while True:
            self._before = position
            data = self._finish(self._read())
            position = data.position
            yield data
            if data.ends_epoch and not self.training:
                return

    def total_steps(self, max_epochs: int | None, step: int, position: Position) -> int | None:
        if max_epochs is None or self.steps_per_epoch is None:
            return None
        if position.epoch >= max_epochs:
            return step
        mark = _bookmark(position)
        left = self._steps_after(mark.count if mark.epoch == position.epoch else self._size or 0)
        return step + (left or 0) + (max_epochs - position.epoch - 1) * self.steps_per_epoch

    def _state(self, position: Position) -> dict[str, Any]:
        mark = asdict(_bookmark(position))
        return {
            "order": self._layout,
            "shards": self._shards,
            "bookmarks": self.ranks.all_gather_object(mark)
            if self._own
            else [self.ranks.broadcast(mark)],
        }

    def _restore(self, state: dict[str, Any]) -> Position:
        if "bookmarks" not in state:
            raise changed(self.name, "that had indices, and this is a stream")
        if state["order"] != self._layout:
            raise changed(self.name, f"that was {state['order']}, and this is {self._layout}")
        if (state["shards"] is None) != (self._shards is None):
            raise changed(self.name, "only one of them is ts.Sharded")
        if state["shards"] != self._shards:
            raise UsageError(
                f"{self.name} is ts.Sharded over {self._shards} ranks, but the run was saved with "
                f"{state['shards']}, so its place in each part is lost. Resume on "
                f"{state['shards']}, or start a new run_dir with init_from set to this run."
            )
        mark = Bookmark.from_dict(state["bookmarks"][self.ranks.rank if self._own else 0])
        return Position(state["epoch"], state["offset"], mark)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = self._ready = self._peeked = None

    def reload(self) -> None:
        self.close()

    def probe(self, position: Position, step: int, num_samples: int) -> Probe:
        position = position if self.training else Position()
        mark = _bookmark(position)
        if self._first is None or not _same_place(self._first[0], mark):
            before, self._before = self._before, position
            with fork_rng(self._assembler.device):
                self._peeked = (mark, self.micro_batch_size, self._read(keep_samples=True))
            self._before = before
        return self._probe_of(self._first[1][:num_samples] if self._first else [])

    def _divide(self) -> Quota:
        config, ranks = self.config, self.ranks
        if not self._own:
            return Quota(config.batch_size, config.batch_tokens, config.drop_last, own=False)
        if self.training and config.batch_size < ranks.size:
            raise UsageError(
                f"batch_size={config.batch_size} leaves some of the {ranks.size} ranks no sample "
                f"of their part of {self.name}. With ts.Sharded, make it {ranks.size} or more."
            )
        samples = len(even_parts(range(config.batch_size), ranks.size)[ranks.rank])
        tokens = config.batch_tokens and max(config.batch_tokens // ranks.size, 1)
        return Quota(max(samples, 1), tokens, config.drop_last, own=True)

    def _steps_after(self, count: int) -> int | None:
        """The steps left in an epoch once this rank has read `count` samples, if known."""
        steps = None
        if self._size is not None:
            whole, rest = divmod(max(self._size - count, 0), self._quota.samples)
            steps = whole + (rest > 0 and not self._quota.drop_last)
        counts = self.ranks.all_gather_object(steps) if self._own else [steps]
        return None if None in counts else max(count or 0 for count in counts)

    def _read(self, again: bool = False, keep_samples: bool = False) -> Chunk:
        mark, limit = _bookmark(self._before), self.micro_batch_size
        if mark.epoch > self._before.epoch:  # This rank's part has ended, and another's has not.
            return Chunk(Share([], 0), 0, True, mark, None)
        peeked, self._peeked = self._peeked, None
        if peeked is not None and _same_place(peeked[0], mark):
            if peeked[1] == limit:
                return peeked[2]
            again = True
        ready, self._ready = self._ready, None
        if not self._in_worker:
            in_place = ready is not None and _same_place(ready[0], mark)
            job = (None if in_place else mark, limit, keep_samples or not self._has_read)
            chunk = self._chunker.again(limit) if again else self._chunker[job]
        else:
            if self._workers is None:
                self._workers = Workers(self._chunker, self._data, 1, self._worker_options)
            if (
                keep_samples
                or ready is None
                or not _same_place(ready[0], mark)
                or ready[1] != limit
            ):
                later = itertools.repeat((None, limit, False))
                self._workers.start(itertools.chain([(mark, limit, keep_samples)], later))
            chunk = self._workers.take()
        self._first = None if chunk.raw_samples is None else (mark, chunk.raw_samples)
        self._ready = (Bookmark() if chunk.last and not self.training else chunk.bookmark, limit)
        return chunk

    def _repeat(self) -> Batch:
        return self._finish(self._read(again=True))

    def _finish(self, chunk: Chunk) -> Batch:
        """Agree with the other ranks on what the step holds."""
        before, micro_batches = self._before, chunk.share.micro_batches
        counts, passes, lasts = self._exchange(chunk.samples, len(micro_batches), chunk.last)
        samples = sum(counts) if self._own else chunk.samples
        if not self._own:
            self._check_same(chunk, counts, lasts)
        if samples == 0:
            raise self._nothing()
        if self._own:
            first = sum(counts[: self.ranks.rank])
            for micro in micro_batches:
                micro.rows = [first + row for row in micro.rows]
            micro_batches = self._lend(micro_batches, passes)
        wanted = max(*passes, self._assembler.min_passes) if self._own else chunk.share.passes
        deliver(micro_batches, wanted, self._target)
        self._has_read = True
        end = before.offset + samples
        place = (before.epoch + 1, 0) if all(lasts) else (before.epoch, end)
        after = Position(*place, chunk.bookmark)
        return Batch(micro_batches, samples, all(lasts), after, range(before.offset, end))

    def _exchange(self, *numbers: int) -> list[list[int]]:
        """For each number, every rank's."""
        rank, size = self.ranks.rank, self.ranks.size
        spread = [0] * (size * len(numbers))
        spread[rank::size] = map(int, numbers)
        sums = self.ranks.all_reduce_ints(spread)
        return [sums[start : start + size] for start in range(0, len(sums), size)]

    def _check_same(self, chunk: Chunk, counts: list[int], lasts: list[int]) -> None:
        same = len(set(counts)) == len(set(lasts)) == 1
        if same and chunk.witness is not None:
            witnesses = self.ranks.all_gather_object(chunk.witness)
            same = all(alike(witnesses[0], witness) for witness in witnesses)
        if not same:
            raise UsageError(
                f"{self.name} differs between ranks, but a stream is taken to be the whole data "
                "set and dealt out. If each rank reads its own part, wrap it in ts.Sharded; if "
                "not, make every rank read the same samples in the same order."
            )

    def _lend(self, own: list[MicroBatch], passes: list[int]) -> list[MicroBatch]:
        """Give rank 0 the most real micro-batches, and a rank with none one to make filler of."""
        most, rank = max(passes), self.ranks.rank
        if passes[0] == most and min(passes) > 0:
            return own
        fullest = passes.index(most)
        lent = self.ranks.broadcast(own[min(passes[0], most - 1) :], fullest)
        if passes[0] < most:
            if rank == 0:
                own = own + lent
            elif rank == fullest:
                own = own[: passes[0]]
        return own or [MicroBatch(lent[0].batch, lent[0].size, True, lent[0].rows)]

    def _nothing(self) -> UsageError:
        if self._before.offset > 0:
            return changed(self.name, f"it has no step left after {self._before.offset} samples")
        if self._has_read:
            return used_up(self.name)
        if self.config.drop_last:
            return UsageError(
                f"drop_last leaves nothing of {self.name}: it does not fill one step of "
                f"batch_size={self.config.batch_size}. Lower that, or turn drop_last off."
            )
        return UsageError(f"{self.name} is empty.")


def _bookmark(position: Position) -> Bookmark:
    mark: Bookmark = position.bookmark or Bookmark(position.epoch, position.offset)
    return mark


def _same_place(one: Bookmark, other: Bookmark) -> bool:
    return (one.epoch, one.count) == (other.epoch, other.count)


def _length(stream: Iterable[Any]) -> int | None:
    try:
        return len(stream)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None
