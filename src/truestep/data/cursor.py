"""Reading a stream so that any place in it can be found again."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from truestep.data.fingerprint import Sketch, alike, changed, sketch
from truestep.data.sampler import Order
from truestep.data.seeding import STREAM, seed_generators
from truestep.errors import UsageError
from truestep.utils.messages import say, warn

_WITNESSES = 4
"""Samples that show whether a stream was reopened at the right place."""
_REST = 50
"""A stream's state is taken again only after this many times what the last taking cost."""


@dataclass(frozen=True)
class Landmark:
    """A place at which a stream can be reopened: an epoch's start, or a saved state."""

    epoch: int
    count: int = 0
    state: Any = None
    witnesses: list[Sketch | None] = field(default_factory=list)
    """Sketches of the samples that came next."""


@dataclass(frozen=True)
class Bookmark:
    """A place in a stream, with the landmarks from which to read on to it."""

    epoch: int = 0
    count: int = 0
    opening: Landmark | None = None
    latest: Landmark | None = None

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Bookmark":
        landmarks = [saved[key] and Landmark(**saved[key]) for key in ("opening", "latest")]
        return cls(saved["epoch"], saved["count"], *landmarks)


class Cursor:
    """A stream's samples, each read under generators seeded for its place.

    A stream's own `state_dict` is checked, not trusted: a shuffle buffer, for one, is usually
    left out of it. Where it does not bring back the same samples, the epoch is replayed.
    """

    def __init__(self, stream: Any, name: str, keys: tuple[int, ...], shard: int = 0) -> None:
        self.epoch = 0
        self.count = 0
        self._stream = stream
        self._name = name
        self._keys = keys
        self._shard = shard
        self._stateful = _has_state(stream)
        self._unread = set_aside(stream)
        self._opened = False
        self._samples: Iterator[Any] | None = None
        self._opening: Landmark | None = None
        self._latest: Landmark | None = None
        self._pending: Landmark | None = None
        self._state_due = 0.0

    def read(self, device: torch.device) -> Iterator[Any]:
        """The rest of the current epoch."""
        if self._samples is None:
            self._open(Landmark(self.epoch), device)
            self._opening = Landmark(self.epoch)
        assert self._samples is not None
        for sample in self._samples:
            self._note(sample)
            yield sample

    def next_epoch(self) -> None:
        self.epoch, self.count = self.epoch + 1, 0
        self._samples = self._pending = None

    def bookmark(self) -> Bookmark:
        """The place after the last sample that was read."""
        return Bookmark(self.epoch, self.count, self._opening, self._latest)

    def seek(self, mark: Bookmark, device: torch.device) -> None:
        self._samples = self._pending = None
        start = self._reopen(mark, device)
        self._opening, self._latest = mark.opening, mark.latest
        if start is None or (start.state is None and start.epoch < mark.epoch):
            self._rewind()
            self.epoch, self.count, self._samples = mark.epoch, 0, None
        # A stream with state may carry some from one epoch into the next, so none is skipped.
        while self.epoch < mark.epoch:
            for _ in self.read(device):
                pass
            self.next_epoch()
        if mark.count - self.count > 100_000:
            say(f"Replaying {mark.count - self.count:,} samples of {self._name} to find its place.")
        samples = self.read(device)
        while self.count < mark.count:
            if next(samples, self) is self:
                fault = f"it ends after {self.count} samples, and the run had read {mark.count}"
                raise changed(self._name, fault)

    def _reopen(self, mark: Bookmark, device: torch.device) -> Landmark | None:
        """Open the stream at the nearest landmark whose samples are still the same."""
        if mark.opening is None:
            return None
        for landmark in filter(None, (mark.latest, mark.opening)):
            seen = self._look(landmark, device)
            if _agree(seen, landmark.witnesses):
                return landmark
        if self._stateful or not isinstance(self._stream, Iterator):
            if _agree(seen, self._look(landmark, device)):
                raise changed(self._name, "its samples are different")
            landmark = mark.latest or landmark
            self._look(landmark, device)
        warn(
            f"{self._name} does not repeat its samples, so this run will not match an unbroken "
            "one. Draw from the global generators, and take the epoch from a `set_epoch` method.",
            any_rank=self._shard > 0,
        )
        return landmark

    def _look(self, landmark: Landmark, device: torch.device) -> list[Sketch | None]:
        self._rewind()
        self._open(landmark, device)
        pairs = zip(landmark.witnesses, self._samples or (), strict=False)
        return [sketch(sample) for _, sample in pairs]

    def _rewind(self) -> None:
        """Forget what was read or loaded: a stream with state may go on from there."""
        if self._opened:
            self._stream = set_aside(self._unread)

    def _open(self, landmark: Landmark, device: torch.device) -> None:
        if self._opened and is_one_shot(self._stream):
            raise used_up(self._name)
        self._opened = True
        self.epoch, self.count = landmark.epoch, landmark.count
        self._samples = self._seeded(landmark.state, device)

    def _seeded(self, state: Any, device: torch.device) -> Iterator[Any]:
        # A stream sets itself up, and may shuffle, on its way to the first sample. Those draws
        # are the same on every rank, and wherever in the epoch the stream is opened.
        seed_generators(device, STREAM, *self._keys, self.epoch)
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(self.epoch)
        if state is not None:
            self._stream.load_state_dict(copy.deepcopy(state))
        for sample in self._stream:
            self.count += 1
            yield sample
            seed_generators(device, STREAM, *self._keys, self.epoch, self.count, self._shard)

    def _note(self, sample: Any) -> None:
        """Keep landmarks up to date, at a small share of the time between samples."""
        opening = self._opening
        if self.count <= _WITNESSES and opening and len(opening.witnesses) == self.count - 1:
            self._opening = replace(opening, witnesses=[*opening.witnesses, sketch(sample)])
        if not self._stateful:
            return
        start = time.perf_counter()
        if self._pending is not None:
            witnesses = self._pending.witnesses
            # After reopening, the first sample is read under the set-up's seeds, and may differ.
            witnesses.append(sketch(sample) if witnesses else None)
            if len(witnesses) > _WITNESSES:
                self._latest, self._pending = self._pending, None
        elif start >= self._state_due:
            state = copy.deepcopy(self._stream.state_dict())
            self._pending = Landmark(self.epoch, self.count, state)
        else:
            return
        self._state_due = max(self._state_due, start) + _REST * (time.perf_counter() - start)


class IndexedStream:
    """An indexed data set in the part of a stream."""

    def __init__(self, data: Any, order: Order) -> None:
        self._data = data
        self._order = order
        self._epoch = self._start = self._count = 0

    def __len__(self) -> int:
        return self._order.size

    def __iter__(self) -> Iterator[Any]:
        self._count, self._start = self._start, 0
        while self._count < len(self):
            places = np.arange(self._count, min(self._count + 4096, len(self)))
            for index in self._order.at(self._epoch, places).tolist():
                self._count += 1
                yield self._data[index]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._data, "set_epoch"):
            self._data.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return {"count": self._count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._start = state["count"]


def _has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def set_aside(stream: Any) -> Any:
    """A stream with state, copied so that reading one does not move the other."""
    if not _has_state(stream):
        return stream
    clone = copy.copy(stream)
    if hasattr(clone, "__dict__"):  # A `__setstate__` may have adopted the original's.
        clone.__dict__ = dict(vars(clone))
    return clone


def _agree(seen: list[Sketch | None], known: list[Sketch | None]) -> bool:
    return len(seen) == len(known) and all(map(alike, seen, known))


def is_one_shot(stream: Any) -> bool:
    """Whether this is an iterator that is known not to start again, such as a generator."""
    return isinstance(stream, Iterator) and type(stream).__module__ in ("builtins", "itertools")


def used_up(name: str) -> UsageError:
    return UsageError(
        f"{name} can be read only once, and another pass needs it. Give an object whose "
        "`__iter__` starts again, such as an IterableDataset, in place of an iterator."
    )
