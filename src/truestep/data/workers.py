"""Worker processes that read steps ahead of training. They run on torch's DataLoader."""

import atexit
import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from truestep.distributed.heartbeat import heartbeat, heartbeat_count
from truestep.distributed.signals import STOP_SIGNALS
from truestep.utils.torch_compat import shut_down_workers

_POLL_SECONDS = 0.1


class _Shared(ctypes.Structure):
    """Memory that the training process shares with its workers."""

    _fields_ = (("closed", ctypes.c_bool), ("heartbeats", ctypes.c_int64))


class _Jobs(Dataset[Any]):
    """The DataLoader's sampler and data set in one: it yields jobs, and `self[job]` runs one."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work
        self.jobs: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.jobs

    def __getitem__(self, job: Any) -> Any:
        return self.work(job)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle without the jobs: they cannot be pickled, and a spawned worker does not need them.
        return _Jobs, (self.work,)


class Workers:
    """Processes that compute `work(job)` for a sequence of jobs, ahead of time and in order."""

    def __init__(
        self, work: Callable[[Any], Any], data: Any, count: int, options: dict[str, Any]
    ) -> None:
        shared, closed = multiprocessing.RawValue(_Shared), threading.Event()
        # Use Finalize, so that the workers are also told to stop when this object is collected, and
        # at exit before Python joins child processes.
        self._mark_closed = multiprocessing.util.Finalize(
            self, _mark_closed, (shared, closed), exitpriority=0
        )
        threading.Thread(target=_relay_heartbeats, args=(shared, closed), daemon=True).start()
        init_worker = functools.partial(_init_worker, shared, data, options.get("worker_init_fn"))
        self._jobs = _Jobs(work)
        self._results: Any = None
        self._loader: Any = DataLoader(
            self._jobs,
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_identity,
            num_workers=count,
            persistent_workers=True,
            # Give the DataLoader its own generator, or it would advance the global one.
            generator=torch.Generator(),
            **{**options, "worker_init_fn": init_worker},
        )

    def start(self, jobs: Iterator[Any]) -> Iterator[Any]:
        """Drop any earlier jobs, and return the results of these."""
        self._jobs.jobs = jobs
        with ExitStack() as undo:
            if multiprocessing.get_start_method(allow_none=True) is None:
                # Unset the start method afterwards: starting a process locks it in, and the user
                # may still want to set it.
                undo.callback(multiprocessing.set_start_method, None, force=True)
            # Block the stop signals while workers start. They inherit the mask, which protects them
            # until `_init_worker` runs. Skip this on Windows, which has no mask, and for a fork
            # server, which would pass the mask on to every later process.
            method = (self._loader.multiprocessing_context or multiprocessing).get_start_method()
            if method != "forkserver" and hasattr(signal, "pthread_sigmask"):
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._results = iter(self._loader)
        return self._results  # type: ignore[no-any-return]

    def close(self) -> None:
        self._mark_closed()
        if self._results is not None:
            for worker in shut_down_workers(self._results):
                worker.kill()  # A worker that is stuck holding the GIL cannot exit by itself.


def run_in_worker(work: Callable[[Any], Any], job: Any, data: Any, options: dict[str, Any]) -> Any:
    """The result of `work(job)`, computed in a new worker process."""
    options = {**options, "pin_memory": False, "timeout": 0}
    with closing(Workers(work, data, 1, options)) as workers:
        return next(workers.start(iter([job])))


def _identity(result: Any) -> Any:
    return result


def _mark_closed(shared: _Shared, closed: threading.Event) -> None:
    shared.closed = True
    closed.set()


def _relay_heartbeats(shared: _Shared, closed: threading.Event) -> None:
    """Tell this process's watchdog about progress in its workers, such as a long replay."""
    seen = 0
    while not closed.wait(5 * _POLL_SECONDS):
        if shared.heartbeats != seen:
            seen = shared.heartbeats
            heartbeat()


def _init_worker(
    shared: _Shared, data: Any, worker_init_fn: Callable[[int], None] | None, worker_id: int
) -> None:
    # Ignore stop signals, which a terminal or scheduler sends to every process of a job. The
    # training process needs its workers alive to finish its step and save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_watch_parent, args=(os.getppid(), shared), daemon=True).start()
    # Skip Python's normal shutdown, as a forked worker does. A spawned worker would abort if its
    # queue were still sending a tensor during shutdown.
    atexit.register(os._exit, 0)
    # User code expects `get_worker_info().dataset` to be the user's own data set.
    object.__setattr__(get_worker_info(), "dataset", data)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _watch_parent(parent_pid: int, shared: _Shared) -> None:
    """Report heartbeats, and exit, even in mid-read, once the parent dies or closes the workers."""
    parent: Any = multiprocessing.parent_process()
    reported = heartbeat_count()
    # Check the parent in two ways. `getppid` misses its death under a fork server, and `is_alive`
    # misses it while other forked workers hold the parent's end of a pipe.
    while os.getppid() == parent_pid and parent.is_alive() and not shared.closed:
        time.sleep(_POLL_SECONDS)
        if heartbeat_count() != reported:
            reported = heartbeat_count()
            shared.heartbeats += 1
    time.sleep(2 * _POLL_SECONDS)  # Give the DataLoader's normal shutdown a chance first.
    os._exit(0)
