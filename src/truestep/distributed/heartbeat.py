"""A count of this process's progress, which the watchdog reads."""

import threading

_count = 0


def heartbeat() -> None:
    """Tell the watchdog that work is moving on. Any thread may call this, at any time."""
    global _count
    _count += 1


def heartbeat_count() -> int:
    return _count


class BackgroundThread(threading.Thread):
    """A thread whose `report_progress` counts only while the training thread waits in `join`.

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
    """`heartbeat`, for code that may also run on a `BackgroundThread`."""
    thread = threading.current_thread()
    if not isinstance(thread, BackgroundThread) or thread.awaited:
        heartbeat()
