"""How one rank's signal, request or clock becomes a decision of all, at the same step."""

import signal
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.cadence import Trigger
from truestep.distributed.group import Group
from truestep.distributed.signals import STOP_SIGNALS, StopSignals

OUT_OF_TIME = 75
"""The exit code for the time limit: EX_TEMPFAIL, which asks for another try."""
STOP, SAVE, TIME_LIMIT = "stop", "save", "max_time"
EXIT_CODES = {number.name: 128 + number for number in STOP_SIGNALS}
EXIT_CODES[TIME_LIMIT] = OUT_OF_TIME


class Ballot:
    """Votes ride in the collective that a step makes anyway. One vote carries a question.

    On a GPU they are counted a step later, so that the host never waits for the step in flight.
    """

    def __init__(
        self, world: Group, signals: StopSignals, requests: set[str], alarms: Mapping[str, Trigger]
    ) -> None:
        self._world = world
        self._signals = signals
        self._questions = [STOP, SAVE, *dict.fromkeys([*EXIT_CODES, *alarms])]
        timed = {name: alarm for name, alarm in alarms.items() if alarm.timed}
        self._alarms = timed if world.rank == 0 else {}
        self._requests = requests
        self._carried: set[str] = set()
        self._in_flight: list[tuple[Tensor, Any]] = []
        self._landed: list[tuple[Tensor, Any]] = []
        self.cause: str | None = None
        """The signal or the time limit, once all ranks know of it."""
        self.exit_code = 0
        self.stop = False
        """Set once all ranks know of any reason to stop."""

    def cast(self) -> tuple[int, ...]:
        """This rank's votes, to be summed over the ranks and given to `receive`."""
        proposed = self._take_proposals()
        return tuple(int(question in proposed) for question in self._questions)

    def receive(self, votes: Tensor) -> None:
        if votes.is_cpu:
            self._landed.append((votes, None))
            return
        votes, copied = votes.to("cpu", non_blocking=True), torch.Event(votes.device)
        copied.record()
        self._in_flight.append((votes, copied))

    def count(self) -> None:
        """Take note of what has been decided. Call it after each step."""
        if self._world.size == 1:
            self._carry(self._take_proposals())
            return
        for votes, copied in self._landed:
            if copied is not None:
                copied.synchronize()
            self._carry({self._questions[index] for index in votes.numpy().nonzero()[0]})
        self._landed, self._in_flight = self._in_flight, []

    def poll(self) -> None:
        """Ask all ranks now, on the host, without waiting for the next step."""
        votes = self._world.all_reduce_ints(list(self.cast()))
        self._carry({name for name, vote in zip(self._questions, votes, strict=True) if vote})

    def carried(self, question: str) -> bool:
        """Whether this was decided since it was last asked about."""
        if question not in self._carried:
            return False
        self._carried.remove(question)
        return True

    def _take_proposals(self) -> set[str]:
        proposed = set(self._requests)
        self._requests -= proposed  # another thread may add one meanwhile
        if self._signals.received:
            proposed.add(signal.Signals(self._signals.received).name)
        now = time.monotonic()
        for name, alarm in self._alarms.items():
            if alarm.rings(now):
                proposed.add(name)
        return proposed

    def _carry(self, questions: set[str]) -> None:
        if questions:
            self._carried |= questions
            self.cause = self.cause or next((x for x in EXIT_CODES if x in questions), None)
            self.exit_code = EXIT_CODES.get(self.cause or "", 0)
            self.stop = self.stop or STOP in questions or bool(self.exit_code)
