"""`truestep inspect`."""

from rich.filesize import decimal

from truestep.checkpoint.inspection import Row, inspect_run


def show_checkpoints(run: str) -> bool:
    """Print a line for each checkpoint. Returns whether all that are still in use are sound."""
    rows = inspect_run(run)
    if not rows:
        print("The run has no checkpoint yet.")
        return True
    print(_line("step", "holds", "size", "score", "state"))
    for row in rows:
        step = "?" if row.step is None else f"{row.step:,}"
        size = "?" if row.size is None else decimal(row.size)
        score = "" if row.score is None else f"{row.score:.5g}"
        print(_line(step, row.kind or "?", size, score, _state(row)))
    return all(row.sound or row.set_aside for row in rows)


def _line(step: str, kind: str, size: str, score: str, state: str) -> str:
    return f"{step:>11}  {kind:<7}  {size:>9}  {score:>10}  {state}"


def _state(row: Row) -> str:
    state = "sound" if row.sound else f"DAMAGED: {row.damage}"
    return f"set aside in {row.path}, {state}" if row.set_aside else state
