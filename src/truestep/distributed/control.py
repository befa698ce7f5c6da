"""Passes one rank's signal, request, timer or error to all ranks at the same step.

Each such event has a named flag. The flags are summed over the ranks once a step, so a flag that
any rank sets becomes set on all of them.

`STOP` is only for `request_stop`. Each stop signal has its own flag, such as "SIGTERM", and so does
"max_time". These flags also stop the run, but mark it as interrupted and choose its exit code.
"""

import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.distributed as dist

from truestep.cadence import Cadence, Trigger
from truestep.config import Config
from truestep.distributed.failures import PeerFailure
from truestep.distributed.group import Group
from truestep.distributed.init import split
from truestep.distributed.signals import STOP_SIGNALS, StopSignals

if TYPE_CHECKING:
    from truestep.data.batches import Batch

STOP, SAVE, OUT_OF_MEMORY, FAILED = "stop", "save", "out of memory", "failed"
EXIT_CODES = {number.name: 128 + number for number in STOP_SIGNALS}
EXIT_CODES["max_time"] = 75  # EX_TEMPFAIL, which asks a scheduler to try again


class Due(NamedTuple):
    """What is due after a step: logging, validation on the named sets, and saving."""

    log: bool
    validate: list[str]
    save: bool


class ControlFlags:
    """The flags that the ranks exchange at each step.

    Use it as a context manager around `fit`. Entering clears the flags and starts to catch signals.
    """

    def __init__(self, world: Group, config: Config, validations: Mapping[str, Cadence]) -> None:
        self._world, self._config, self._validations = world, config, validations
        self._requests: set[str] = set()
        # Create the control group before any rank can fail, since creating it needs every rank.
        control_group(world)
        self._reset()
        self._names = [STOP, SAVE, OUT_OF_MEMORY, FAILED, *(EXIT_CODES | self._triggers)]

    def _reset(self) -> None:
        self.signals = StopSignals()
        self._agreed: set[str] = set()
        self.should_stop = False
        self.interrupted_by: str | None = None
        """The stop signal's name or `"max_time"`, once all ranks know of it. Otherwise None."""
        self.start_timers()

    def start_timers(self) -> None:
        config = self._config
        self._triggers = {
            "log": Trigger(config.log.every),
            "checkpoint": Trigger(config.checkpoint.every, config.checkpoint.after),
        }
        if config.max_time:
            self._triggers["max_time"] = Trigger(config.max_time)
        for name, every in self._validations.items():
            self._triggers[f"validate {name}"] = Trigger(every, config.valid.after)
        # Only rank 0 checks the timers, since clocks differ between ranks.
        timers = {name: each for name, each in self._triggers.items() if each.timed}
        self._timers = timers if self._world.rank == 0 else {}

    def __enter__(self) -> Self:
        self._reset()
        self.signals.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.signals.__exit__()

    def request(self, flag: str) -> None:
        """Set a flag on this rank. The others learn of it at the next exchange."""
        self._requests.add(flag)

    def local_flags(self) -> tuple[int, ...]:
        """This rank's new flags as ones and zeros, to be summed over the ranks for `update`."""
        flags = self._pop_local()
        return tuple(int(name in flags) for name in self._names)

    def update(self, sums: Iterable[float]) -> None:
        """Set each flag whose sum is not zero. Raises `PeerFailure` if a rank has failed."""
        self._agree({name for name, total in zip(self._names, sums, strict=True) if total})

    def sync(self) -> None:
        """Exchange the flags now, on the CPU, so that the host does not wait for the device."""
        if self._world.size == 1:
            self._agree(self._pop_local())
        else:
            self.update(all_reduce_or_time_out(self._world, self.local_flags()))

    def report_failure(self, timeout: float) -> bool:
        """Tell the others that this rank has failed. False if they do not answer in time."""
        flags = [name == FAILED for name in self._names]
        try:
            all_reduce_or_time_out(self._world, flags, timeout)
        except RuntimeError:
            return False
        return True

    def pop(self, flag: str) -> bool:
        """Return whether an exchange has set this flag on all ranks, and clear the flag."""
        if flag not in self._agreed:
            return False
        self._agreed.remove(flag)
        return True

    def due(self, step: int, batch: "Batch") -> Due:
        if self._world.size == 1:  # With several ranks, the step has already exchanged the flags.
            self.sync()
        log, save = self._is_due("log", step, batch), self._is_due("checkpoint", step, batch)
        sets = [name for name in self._validations if self._is_due(f"validate {name}", step, batch)]
        return Due(log, sets, save)

    def restart_timer(self, name: str) -> None:
        """Restart the timer, and ignore an expiry during the save or validation that just ran."""
        self.pop(name)
        self._triggers[name].restart()

    def _is_due(self, name: str, step: int, batch: "Batch") -> bool:
        return self._triggers[name].is_due(step, batch, timer_expired=self.pop(name))

    def _pop_local(self) -> set[str]:
        flags = set(self._requests)
        # Remove only the copied requests, since another thread may have just added one.
        self._requests -= flags
        if self.signals.received:
            flags.add(signal.Signals(self.signals.received).name)
        now = time.monotonic()
        for name, timer in self._timers.items():
            if timer.pop_expired(now):
                flags.add(name)
        return flags

    def _agree(self, flags: set[str]) -> None:
        if not flags:
            return
        if FAILED in flags:
            raise PeerFailure("another rank failed")
        self._agreed |= flags
        if self.interrupted_by is None:
            self.interrupted_by = next((name for name in EXIT_CODES if name in flags), None)
        if STOP in flags or self.interrupted_by:
            self.should_stop = True


def control_group(world: Group) -> Group:
    """A separate group of all ranks, so that control messages never mix with other collectives."""
    return split(world, [list(range(world.size))], name="control")


def all_reduce_or_time_out(
    world: Group, numbers: Sequence[float], timeout: float | None = None
) -> Sequence[float]:
    """Sum numbers over the ranks on the CPU. Raises `RuntimeError` after `timeout` seconds."""
    if world.size == 1:
        return numbers
    sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    work = dist.all_reduce(sums, group=control_group(world).cpu_group, async_op=True)
    assert work is not None
    if timeout is None:
        work.wait()
    else:
        work.wait(timedelta(seconds=timeout))
    return list(sums.numpy())
