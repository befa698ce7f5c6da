"""Cutting a stream into steps, in the training process or in its one worker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from truestep.data.assembly import Assembler, Share
from truestep.data.batches import map_tensors
from truestep.data.cursor import Bookmark, Cursor
from truestep.data.fingerprint import Sketch, sketch
from truestep.data.seeding import derive


@dataclass(slots=True)
class Chunk:
    """What one rank read for one step."""

    share: Share
    samples: int
    last: bool
    """Whether this rank's stream has nothing more in this epoch."""
    bookmark: Bookmark
    """The place after these samples."""
    witness: Sketch | None
    """A sketch of the samples, now and then, for ranks to compare."""
    raw_samples: list[Any] | None = None
    """A copy of the samples before collation, if that was asked for."""

    def pin_memory(self) -> "Chunk":
        self.share.pin_memory()
        return self


@dataclass(frozen=True)
class Quota:
    """What a rank reads for a step."""

    samples: int
    tokens: int | None
    drop_last: bool
    own: bool
    """Whether the samples are all this rank's, and not the whole step's."""


class Chunker:
    """Reads a step ahead, so that an epoch's last step is known to be the last."""

    def __init__(self, cursor: Cursor, assembler: Assembler, quota: Quota, training: bool) -> None:
        self._cursor = cursor
        self._assembler = assembler
        self._quota = quota
        self._training = training
        self._groups: Iterator[tuple[list[Any], bool, Bookmark]] = iter(())
        self._current: tuple[list[Any], bool, Bookmark] = ([], True, Bookmark())
        self._made = 0

    def __getitem__(self, job: tuple[Bookmark | None, int, bool]) -> Chunk:
        """The next chunk, or the one after a bookmark, in micro-batches of at most a size."""
        mark, limit, keep_samples = job
        if mark is not None:
            self._groups, self._made = self._epochs(mark), 0
        self._current = next(self._groups)
        self._made += 1
        raw_samples = map_tensors(torch.clone, self._current[0]) if keep_samples else None
        chunk = self.again(limit)
        chunk.raw_samples = raw_samples
        return chunk

    def again(self, limit: int) -> Chunk:
        """The latest chunk, in micro-batches of at most `limit` samples."""
        samples, last, mark = self._current
        if not samples:
            return Chunk(Share([], 0), 0, last, mark, None)
        assembler, own = self._assembler, self._quota.own
        compared = assembler.ranks > 1 and not own and (self._made <= 4 or self._made % 100 == 0)
        witness = sketch([samples[0], samples[-1]]) if compared else None
        split = assembler.split(len(samples), assembler.measure(samples), limit, own)
        groups = [[samples[row] for row in rows] for rows in split.pieces]
        # The place stands in for the step's number, which a worker that reads ahead cannot know.
        share = assembler.assemble(split, groups, derive(mark.epoch, mark.count))
        return Chunk(share, len(samples), last, mark, witness)

    def _epochs(self, mark: Bookmark) -> Iterator[tuple[list[Any], bool, Bookmark]]:
        cursor, device = self._cursor, self._assembler.device
        cursor.seek(mark, device)
        while True:
            groups = self._cut()
            samples, mark = next(groups, ([], mark))
            for following, later in groups:
                yield samples, False, mark
                samples, mark = following, later
            cursor.next_epoch()
            yield samples, True, cursor.bookmark()
            if not self._training:
                cursor.seek(Bookmark(), device)

    def _cut(self) -> Iterator[tuple[list[Any], Bookmark]]:
        """The rest of the epoch in groups, each with the place after it."""
        cursor, quota, length = self._cursor, self._quota, self._assembler.length
        group: list[Any] = []
        tokens, mark = 0, Bookmark()
        for sample in cursor.read(self._assembler.device):
            if quota.tokens is not None and length is not None:
                size = length(sample)
                if group and tokens + size > quota.tokens:
                    yield group, mark
                    group, tokens = [], 0
                tokens, mark = tokens + size, cursor.bookmark()
            group.append(sample)
            if len(group) == quota.samples:
                yield group, cursor.bookmark()
                group, tokens = [], 0
        if group and (not quota.drop_last or tokens >= (quota.tokens or tokens + 1)):
            yield group, cursor.bookmark()
