"""The `truestep` command."""

import io
import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from truestep.cli.commands import app
from truestep.errors import TrainingError, TruestepError
from truestep.utils.credentials import scrub
from truestep.utils.messages import SafeStream, ignore_closed_output, printable


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. A `TruestepError` is shown as one message, with no traceback."""
    sys.excepthook = lambda _, error, __: _show(traceback.format_exception(error))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Write UTF-8 everywhere. On Windows, a pipe would default to a legacy code page.
        sys.stdout.reconfigure(encoding="utf-8")
    with ignore_closed_output():
        try:
            app(arguments, prog_name="truestep")
        except TruestepError as error:
            if _should_report(error):
                cause = traceback.format_exception(error.__cause__) if error.__cause__ else []
                message = "\n".join([str(error), *getattr(error, "__notes__", ())])
                _show([*cause, f"error: {message}"])
            # Exit with 1 for a training failure such as a stall, which --max-restarts retries.
            # Exit with 2 for any other error, which is not retried.
            sys.exit(1 if isinstance(error, TrainingError) else 2)
    sys.exit(0)


def _show(parts: list[str]) -> None:
    print(printable(scrub("".join(parts).rstrip())), file=SafeStream(sys.stderr), flush=True)


def _should_report(error: TruestepError) -> bool:
    """Whether this rank should print the error. An error that ranks share is printed only once."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        from truestep.distributed.failures import first_to_report, lost_a_peer

        if lost_a_peer(error):
            # Leave this error to the excepthook, which lets the rank that failed report first.
            raise error
        return first_to_report(error)
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # With no process group to coordinate through, wait so that rank 0 can report first.
        # If rank 0 has failed too, the launcher stops this rank before it prints a duplicate.
        time.sleep(10)
    return True
