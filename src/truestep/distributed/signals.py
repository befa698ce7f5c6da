"""Turns the signals that ask a job to end into a flag that the loop reads."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from truestep.utils.messages import is_main_process

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

# One Ctrl-C can arrive twice: from the terminal, and again from a launcher that forwards it.
ECHO_SECONDS = 0.5


class StopSignals:
    """While entered, SIGTERM, SIGUSR1 and the first Ctrl-C only set `received`.

    Python lets only the main thread handle signals. In any other, this does nothing.
    """

    def __init__(self) -> None:
        self.received = 0
        self._process = os.getpid()
        self._first_interrupt: float | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def release(self) -> None:
        """Put the earlier handlers back now, and pass them a signal that nobody has acted on."""
        self.__exit__()
        if self.received:
            signal.raise_signal(self.received)

    def _note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:
            self._in_forked_child(number)
            return
        self.received = self.received or number
        if number != signal.SIGINT:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
            if is_main_process() and os.isatty(2):
                # Not through sys.stderr, whose lock the interrupted code may hold.
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit at once.\n")
        elif time.monotonic() - self._first_interrupt > ECHO_SECONDS:
            raise KeyboardInterrupt

    @staticmethod
    def _in_forked_child(number: int) -> None:
        """A child inherits the handlers, but `Process.terminate` must still end it."""
        if number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
