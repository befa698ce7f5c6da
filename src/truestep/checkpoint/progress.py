"""Tells the watchdog that saving or loading is making progress."""

import threading
from collections.abc import Iterator

from truestep.distributed.heartbeat import heartbeat

CHUNK = 16 << 20


class BackgroundThread(threading.Thread):
    """A thread whose progress reaches the watchdog only while the training thread joins it.

    Otherwise a checkpoint that is being written would hide a training step that hangs.
    """

    awaited = False

    def join(self, timeout: float | None = None) -> None:
        self.awaited = True
        try:
            super().join(timeout)
        finally:
            self.awaited = False


def report_progress() -> None:
    thread = threading.current_thread()
    if not isinstance(thread, BackgroundThread) or thread.awaited:
        heartbeat()


def chunks(data: bytes | memoryview) -> Iterator[memoryview]:
    """Split a buffer, and report progress each time the caller has finished with a chunk."""
    for start in range(0, len(data), CHUNK):
        yield memoryview(data)[start : start + CHUNK]
        report_progress()
