"""A counter that goes up whenever this process makes progress. The watchdog reads it."""

import threading

_count = 0


def heartbeat() -> None:
    """Tell the watchdog that work is progressing. Any thread may call this, at any time."""
    global _count
    _count += 1


def heartbeat_count() -> int:
    return _count


class BackgroundThread(threading.Thread):
    """A thread whose `report_progress` counts only while the training thread waits in `join`.

    If it always counted, progress in writing a checkpoint would hide a training step that hangs.
    """

    awaited = False

    def join(self, timeout: float | None = None) -> None:
        self.awaited = True
        try:
            super().join(timeout)
        finally:
            self.awaited = False


def report_progress() -> None:
    """Call `heartbeat`, unless this is a `BackgroundThread` that no thread is waiting for."""
    thread = threading.current_thread()
    if not isinstance(thread, BackgroundThread) or thread.awaited:
        heartbeat()
