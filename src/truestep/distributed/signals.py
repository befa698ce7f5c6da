"""Turns the signals that ask a job to end into a flag that the training loop reads."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from truestep.distributed.failures import write_stderr
from truestep.utils.messages import is_main_process

_ALWAYS_HANDLED = ("SIGTERM", "SIGUSR1", "SIGINT")
# Catch these signals only if the program neither handles nor ignores them (`nohup` ignores SIGHUP).
_HANDLED_IF_FREE = ("SIGHUP", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = tuple(
    signal.Signals[name] for name in _ALWAYS_HANDLED + _HANDLED_IF_FREE if hasattr(signal, name)
)

# A second SIGINT within this time counts as the same Ctrl-C, since one can arrive twice: from the
# terminal, and again from a launcher that forwards it.
ECHO_SECONDS = 0.5

_LIBC = ctypes.CDLL(None) if os.name == "posix" else None


@contextmanager
def handling(number: int, handler: Callable[[int, Any], None], if_free: bool) -> Iterator[None]:
    """Install a signal handler for this block. With `if_free`, replace only the default action."""
    # `signal.signal` cannot see or restore a handler that C code has set, such as
    # `faulthandler.register`'s. So the earlier handler is saved and restored through libc.
    action = (ctypes.c_void_p * 32)()  # room for a `struct sigaction`, whose handler comes first
    if _LIBC:
        _LIBC.sigaction(number, None, action)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or (if_free and action[0]):
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous or signal.SIG_DFL)
        if _LIBC:
            _LIBC.sigaction(number, action, None)


def handling_stop_signals(handler: Callable[[int, Any], None]) -> ExitStack:
    """Handle the stop signals until the returned stack is closed. Works only in the main thread."""
    handlers = ExitStack()
    for number in STOP_SIGNALS:
        handlers.enter_context(handling(number, handler, if_free=number.name in _HANDLED_IF_FREE))
    return handlers


class StopSignals:
    """A context manager in which a stop signal only stores its number in `received`.

    A second Ctrl-C raises `KeyboardInterrupt`.
    """

    def __init__(self) -> None:
        self.received = 0
        self._pid = os.getpid()
        self._first_interrupt: float | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        self._handlers = handling_stop_signals(self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def release(self) -> None:
        """Restore the earlier handlers now, and pass them any signal that has been received."""
        self._handlers.close()
        if self.received:
            signal.raise_signal(self.received)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:
            # This is a forked child. Let SIGTERM kill it, so that `Process.terminate` still works.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        self.received = self.received or number
        if number != signal.SIGINT:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
            if is_main_process() and os.isatty(2):
                write_stderr("\nSaving after this step. Press Ctrl-C again to quit at once.\n")
        elif time.monotonic() - self._first_interrupt > ECHO_SECONDS:
            raise KeyboardInterrupt
