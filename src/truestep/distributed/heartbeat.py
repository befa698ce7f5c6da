"""A count of this process's progress, which the watchdog reads."""

_count = 0


def heartbeat() -> None:
    """Tell the watchdog that work is moving on. Any thread may call this, at any time."""
    global _count
    _count += 1


def heartbeat_count() -> int:
    return _count
