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
from torch.utils.data import DataLoader

# A terminal or a scheduler sends these to every process of a job. The training process then
# finishes its step and saves, which it cannot do if its workers have died.
_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
_POLL_SECONDS = 0.1


class _Jobs:
    """A sampler whose jobs can be replaced."""

    jobs: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


class Workers:
    """Processes that compute `loader[job]` for a sequence of jobs, ahead of need and in order."""

    def __init__(self, loader: Any, count: int, options: dict[str, Any]) -> None:
        closing = multiprocessing.RawValue(ctypes.c_bool, False)
        # Also runs when this object is collected, and before exit waits for child processes.
        self._announce_close = multiprocessing.util.Finalize(
            self, setattr, (closing, "value", True), exitpriority=0
        )
        prepare = functools.partial(_prepare, closing, options.get("worker_init_fn"))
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
        if self._results is not None or not hasattr(signal, "pthread_sigmask"):
            self._results = iter(self._loader)
            return
        # New processes inherit the mask, which covers them until they ignore the signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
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


def run_in_worker(work: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """The result of one call, made in a process of its own."""
    workers = Workers(_Call(work), 1, {**options, "pin_memory": False, "timeout": 0})
    try:
        workers.start(iter([arguments]))
        return workers.take()
    finally:
        workers.close()


class _Call:
    def __init__(self, work: Callable[..., Any]) -> None:
        self._work = work

    def __getitem__(self, arguments: Any) -> Any:
        return self._work(*arguments)


def _unchanged(result: Any) -> Any:
    return result


def _prepare(closing: Any, users_init: Callable[[int], None] | None, worker: int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(), closing), daemon=True).start()
    if users_init is not None:
        users_init(worker)


def _exit_with_parent(parent: int, closing: Any) -> None:
    """End this worker, even in the middle of a slow read, once it is of no more use."""
    while os.getppid() == parent and not closing.value:
        time.sleep(_POLL_SECONDS)
    time.sleep(2 * _POLL_SECONDS)  # An orderly exit comes first, if the worker is free to make it.
    os._exit(0)
