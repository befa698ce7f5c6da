"""Loader processes, on torch's DataLoader, that last as long as the feed that uses them."""

import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from truestep.distributed.signals import STOP_SIGNALS

_POLL_SECONDS = 0.1


class _Jobs:
    """A sampler whose jobs can be replaced."""

    jobs: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


class Workers:
    """Processes that compute `loader[job]` for a sequence of jobs, ahead of need and in order."""

    def __init__(self, loader: Any, data: Any, count: int, options: dict[str, Any]) -> None:
        closing = multiprocessing.RawValue(ctypes.c_bool, False)
        # Also runs when this object is collected, and before exit waits for child processes.
        self._announce_close = multiprocessing.util.Finalize(
            self, setattr, (closing, "value", True), exitpriority=0
        )
        prepare = functools.partial(_prepare, closing, data, options.get("worker_init_fn"))
        self._sampler = _Jobs()
        self._results: Any = None
        self._loader = DataLoader(
            loader,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=count,
            persistent_workers=True,
            generator=torch.Generator(),  # It would draw from the global one.
            **{**options, "worker_init_fn": prepare},
        )

    def start(self, jobs: Iterator[Any]) -> None:
        """Work on these jobs, dropping any earlier ones."""
        self._sampler.jobs = jobs
        # New workers inherit the mask, which covers them until they ignore the signals. A fork
        # server would pass it on to every process that it ever starts.
        method = (self._loader.multiprocessing_context or multiprocessing).get_start_method()
        blocked = STOP_SIGNALS if self._results is None and method != "forkserver" else ()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            self._results = iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def take(self) -> Any:
        """The next job's result. A worker's exception is raised here, with its traceback."""
        return next(self._results)

    def close(self) -> None:
        self._announce_close()
        if self._results is not None:
            self._results._shutdown_workers()
            for worker in self._results._workers:  # One that is stuck with the GIL is still there.
                worker.kill()


def run_in_worker(work: Callable[[], Any], data: Any, options: dict[str, Any]) -> Any:
    """The result of one call, made in a process of its own."""
    workers = Workers(_Call(work), data, 1, {**options, "pin_memory": False, "timeout": 0})
    try:
        workers.start(iter([0]))
        return workers.take()
    finally:
        workers.close()


class _Call:
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def __getitem__(self, job: int) -> Any:
        return self._work()


def _unchanged(result: Any) -> Any:
    return result


def _prepare(
    closing: Any, data: Any, users_init: Callable[[int], None] | None, worker: int
) -> None:
    # A terminal or a scheduler signals every process of a job. The training process then
    # finishes its step and saves, which it cannot do if its workers have died.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(), closing), daemon=True).start()
    # The user's code looks for its own data set there, not for our loader.
    object.__setattr__(get_worker_info(), "dataset", data)
    if users_init is not None:
        users_init(worker)


def _exit_with_parent(parent_id: int, closing: Any) -> None:
    """End this worker, even in the middle of a slow read, once it is of no more use."""
    # Either sign can fail: a fork server outlives the parent, and siblings hold the parent's pipe.
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == parent_id and parent.is_alive() and not closing.value:
        time.sleep(_POLL_SECONDS)
    time.sleep(2 * _POLL_SECONDS)  # An orderly exit comes first, if the worker is free to make it.
    os._exit(0)
