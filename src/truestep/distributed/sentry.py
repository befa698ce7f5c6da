"""A small process that ends a rank whose interpreter has frozen.

C code that hangs while it holds the GIL stops the watchdog's thread too. Python's own timer for
this, `faulthandler.dump_traceback_later`, would also end a job that was merely suspended.
This file runs as a script, so it imports nothing but the standard library.
"""

import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

_SHOW_STACK = signal.SIGVTALRM


class Sentry:
    """Shows this process's stacks and kills it if `reassure` is not called for `timeout`."""

    def __init__(self, rank: int, timeout: float) -> None:
        faulthandler.register(_SHOW_STACK, file=2)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(rank), str(timeout)]
        # The child inherits the mask, and so sits out signals to the whole job.
        stops = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def reassure(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b".")

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()
        faulthandler.unregister(_SHOW_STACK)


def _suspended(process: int) -> bool:
    stat = Path(f"/proc/{process}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] in "Tt"


def _stand_guard(process: int, rank: int, timeout: float) -> None:
    # Time is counted in polls, so that time spent suspended does not count.
    poll, silent = min(1.0, timeout / 8), 0.0
    while silent < timeout:
        heard, _, _ = select.select([0], [], [], poll)
        if (heard and not os.read(0, 4096)) or os.getppid() != process:
            return
        silent = 0.0 if heard or _suspended(process) else silent + poll
    print(
        f"error: Rank {rank} has been stuck for {timeout:g} seconds in a call that holds Python's "
        "interpreter lock. If a call can rightly take this long, raise guard.stall.",
        file=sys.stderr,
        flush=True,
    )
    os.kill(process, _SHOW_STACK)
    time.sleep(0.5)
    os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    _stand_guard(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
