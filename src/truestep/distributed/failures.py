"""How a rank ends: its error is shown once, and it never lingers."""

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

from truestep.errors import TruestepError

_EXIT_SECONDS = 10
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")

_store: dist.Store | None = None


def install(store: dist.Store) -> None:
    """Take over the report of an uncaught exception, in a job whose process group is ours."""
    global _store
    _store = store
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not sys.flags.interactive:
            limit_exit_time()
        if lost_a_peer(error):
            rank = os.environ["RANK"]
            print(f"Rank {rank} stops because another rank has gone.", file=sys.stderr)
        elif not isinstance(error, TruestepError) or first_to_report(error):
            show(kind, error, trace)

    sys.excepthook = hook


def first_to_report(error: BaseException) -> bool:
    """True on just one of the ranks that end with this same error."""
    if _store is not None:
        with contextlib.suppress(dist.DistError):
            return _store.add(f"reported/{error}", 1) == 1
    return True


def lost_a_peer(error: BaseException) -> bool:
    """Whether a collective failed only because another rank has ended."""
    from_backend = isinstance(error, RuntimeError) and re.search("gloo|NCCL", str(error))
    return bool(from_backend and _LOST_PEER.search(str(error)))


def limit_exit_time() -> None:
    """Exit soon, even if a thread or a destructor waits for ranks that will never answer."""
    faulthandler.dump_traceback_later(
        _EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY)
    )


def write_stderr(text: str) -> None:
    """Write without `sys.stderr`'s lock, which a stuck thread may hold. It may be closed."""
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError):
            os.write(2, text.encode())


def exit_now(message: str | None = None) -> NoReturn:
    """End this process and its loader workers from any thread, whatever the main one is doing."""
    limit_exit_time()
    if message:
        write_stderr(f"error: {message}\n")
    with contextlib.suppress(Exception):  # it may be closed, or None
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
    # gloo's threads live on while anything refers to their group. One that still needs the GIL,
    # to free the last collective's tensors, aborts the process once Python has begun to finalise.
    time.sleep(0.1)
