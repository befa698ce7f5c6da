"""`truestep inspect`."""

from rich.filesize import decimal

from truestep.checkpoint.inspection import inspect_run
from truestep.utils.credentials import scrub
from truestep.utils.messages import printable

_LINE = "{:>11}  {:<7}  {:>9}  {:>10}  {}"


def show_checkpoints(run: str) -> bool:
    """Print a line per checkpoint. Returns False if any is damaged and not yet quarantined."""
    rows = inspect_run(run)
    if not rows:
        print("The run has no checkpoint yet.")
        return True
    print(_LINE.format("step", "holds", "size", "score", "state"))
    for row in rows:
        step = "?" if row.step is None else f"{row.step:,}"
        size = "?" if row.size is None else decimal(row.size)
        score = "" if row.score is None else f"{row.score:.5g}"
        state = "valid" if row.valid else f"DAMAGED: {row.damage}"
        if row.quarantined:
            state = f"quarantined in {row.path}, {state}"
        print(printable(scrub(_LINE.format(step, row.kind or "?", size, score, state))))
    return all(row.valid or row.quarantined for row in rows)
