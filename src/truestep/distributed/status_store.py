"""How the ranks' watchdogs talk to each other, through the job's key-value store."""

import json
import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from truestep.distributed.group import Group
from truestep.distributed.stalls import Status


class StatusStore:
    """Publishes this rank's status and failures, and reads those of the other ranks.

    Requests run in a background thread, since they block forever if the network is down.
    """

    def __init__(self, world: Group) -> None:
        self.lost = False  # True once the process that hosts the store has gone
        self._rank = world.rank
        self._published: Status | None = None
        self._failures: dict[str, str] = {}
        # Open a separate connection, since the main thread blocks the group's while it waits for a
        # key. Use a unique key prefix, since the store may outlive a restart of the ranks.
        group: Any = world.cpu_group
        prefix = f"watchdog/{world.broadcast(uuid.uuid4().hex)}"
        self._store = dist.PrefixStore(prefix, group.get_group_store().clone())
        self._requests: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        start_daemon(self._serve, "truestep-status-store")
        self.publish(Status(in_call=False))

    def publish(self, status: Status, wait: bool = False) -> None:
        if status != self._published:
            self._published = status
            self._request(lambda: self._store.set(str(self._rank), json.dumps(asdict(status))))
            if wait:
                self.flush()

    def read_statuses_into(self, statuses: dict[int, Status]) -> None:
        def read() -> None:
            texts = self._store.multi_get([str(rank) for rank in statuses])
            for rank, text in zip(list(statuses), texts, strict=True):
                statuses[rank] = Status(**json.loads(text))

        self._request(read)

    def announce_failure(self, call: str, reason: str) -> bool:
        """Publish why this trainer call failed. Returns False if another rank did so first."""

        def announce() -> None:
            self._failures[call] = self._store.compare_set(f"failed/{call}", "", reason).decode()

        self._request(announce)
        self.flush()
        return self._failures.get(call, reason) == reason

    def poll_failure(self, call: str) -> str | None:
        """Queue a check for a failure of this call. Returns the reason if one is already known."""

        def poll() -> None:
            if self._store.check([f"failed/{call}"]):
                self._failures[call] = self._store.get(f"failed/{call}").decode()

        self._request(poll)
        return self._failures.get(call)

    def flush(self) -> None:
        """Wait up to 2 seconds for the queued requests to finish."""
        done = threading.Event()
        if self._request(done.set):
            done.wait(2)

    def _request(self, request: Callable[[], object]) -> bool:
        if not self.lost:
            self._requests.put(request)
        return not self.lost

    def _serve(self) -> None:
        try:
            while True:
                self._requests.get()()
        except dist.DistError:
            self.lost = True


def start_daemon(target: Callable[[], None], name: str) -> None:
    thread = threading.Thread(target=target, name=name, daemon=True)
    # Stop debugpy from pausing this thread at a breakpoint, which would make the rank look frozen.
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()
