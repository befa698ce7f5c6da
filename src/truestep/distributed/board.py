"""Where the ranks' watchdogs post to each other: the job's key-value store."""

import functools
import json
import threading
import uuid
from dataclasses import asdict

import torch.distributed as dist

from truestep.distributed.group import Group
from truestep.distributed.stalls import Status


class Board:
    """Posts `own` and reads the others, in a thread: over a cut link the store never answers.

    Rank 0 reads every rank and the others read rank 0, so traffic grows linearly with the job.
    """

    def __init__(self, world: Group, period: float) -> None:
        self.own = Status()
        self.heard = {rank: Status() for rank in _watched_by(world)}
        self.notice: str | None = None
        """Why the job is ending, once any rank has said so."""
        self.closed = False
        """The process that held the store has gone."""
        self._rank, self._period = world.rank, period
        session = world.all_gather_object(uuid.uuid4().hex)[0]
        self._store = dist.PrefixStore(f"watchdog/{session}", _connection(world))
        self._farewell: str | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._exchange, name="truestep-board", daemon=True)
        keep_running_in_debugger(self._thread)
        self._thread.start()

    def leave(self, notice: str | None) -> None:
        """Stop posting. With a notice, tell the other ranks that the job cannot go on."""
        self._farewell = notice
        self._leaving.set()
        self._thread.join(2)

    def _exchange(self) -> None:
        keys = [str(rank) for rank in self.heard]
        try:
            while not self._leaving.wait(self._period):
                self._post(self.own)
                if self._store.check(["notice"]):
                    self.notice = self._store.get("notice").decode()
                posted = keys if self._store.check(keys) else self._posted(keys)
                for key, text in zip(posted, self._store.multi_get(posted), strict=True):
                    self.heard[int(key)] = Status(**json.loads(text))
            if self._farewell:
                self._store.compare_set("notice", "", self._farewell)
            self._post(Status(left=True))
        except dist.DistError:
            self.closed = True

    def _post(self, status: Status) -> None:
        self._store.set(str(self._rank), json.dumps(asdict(status)))

    def _posted(self, keys: list[str]) -> list[str]:
        return [key for key in keys if self._store.check([key])]


def keep_running_in_debugger(thread: threading.Thread) -> None:
    """At a breakpoint debugpy pauses all other threads, and the rank would fall silent."""
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)


def _watched_by(world: Group) -> range:
    return range(1, world.size) if world.rank == 0 else range(1)


@functools.cache
def _connection(world: Group) -> dist.Store:
    """One of our own, because the main thread holds the group's while it waits for a key."""
    assert world.cpu_group is not None
    return world.cpu_group.get_group_store().clone()  # type: ignore[attr-defined, no-any-return]
