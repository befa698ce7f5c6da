"""How a rank exits: an error is printed once for the job, and the exit itself cannot hang."""

import atexit
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import re
import sys
import time
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from truestep.errors import TrainingError, TruestepError

_EXIT_SECONDS = 10
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")

_store: dist.Store | None = None


class PeerFailure(TrainingError):
    """Raised on the other ranks when one fails. The message gives its rank and error, if known."""


def install_excepthook(store: dist.Store) -> None:
    """Print a traceback only for the error that caused the failure, and one line on other ranks."""
    global _store
    _store = store
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not sys.flags.interactive:
            limit_exit_time()
        if isinstance(error, PeerFailure):
            time.sleep(1)  # lets the failed rank print its traceback first
            write_stderr(f"Rank {os.environ['RANK']} stops because {error}\n")
        elif lost_a_peer(error):
            write_stderr(f"Rank {os.environ['RANK']} stops because another rank has gone.\n")
        elif not isinstance(error, TruestepError) or first_to_report(error):
            show(kind, error, trace)

    sys.excepthook = hook


def first_to_report(error: BaseException) -> bool:
    """Whether this rank is the first to report this error message, and so should print it."""
    if _store is not None:
        with contextlib.suppress(dist.DistError):
            return _store.add(f"reported/{error}", 1) == 1
    return True


def lost_a_peer(error: BaseException) -> bool:
    """Whether this error is only the consequence of another rank's failure or exit."""
    if isinstance(error, PeerFailure):
        return True
    if error.__context__ is not None and not lost_a_peer(error.__context__):
        return False  # this rank had already failed by itself
    # Match on the message, since gloo raises a plain RuntimeError for a lost connection.
    from_backend = isinstance(error, RuntimeError) and re.search("gloo|NCCL", str(error))
    return bool(from_backend and _LOST_PEER.search(str(error)))


def limit_exit_time() -> None:
    """Force an exit after `_EXIT_SECONDS`, in case a thread or destructor waits for a dead rank."""
    faulthandler.dump_traceback_later(
        _EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY)
    )


def write_stderr(text: str) -> None:
    """Write to stderr, if it is open, bypassing the lock that a stuck thread may hold."""
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError):
            os.write(2, text.encode())


def exit_now(message: str | None = None) -> NoReturn:
    """Kill this process and its DataLoader workers. Works even if the main thread is stuck."""
    limit_exit_time()
    if message:
        write_stderr(f"error: {message}\n")
    with contextlib.suppress(Exception):  # stdout may be closed, or None
        sys.stdout.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)


@functools.cache
def destroy_groups_at_exit() -> None:
    atexit.register(_destroy_groups, os.getpid())


def _destroy_groups(owner: int) -> None:
    if os.getpid() != owner:
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    # Give gloo's threads time to free the last collective's tensors. That needs the GIL, and
    # taking it after Python has begun to shut down aborts the process.
    time.sleep(0.1)
