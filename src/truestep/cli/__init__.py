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
        sys.stdout.reconfigure(encoding="utf-8")  # On Windows, a pipe's default is a code page.
    with ignore_closed_output():
        try:
            app(arguments, prog_name="truestep")
        except TruestepError as error:
            if _should_report(error):
                cause = traceback.format_exception(error.__cause__) if error.__cause__ else []
                message = "\n".join([str(error), *getattr(error, "__notes__", ())])
                _show([*cause, f"error: {message}"])
            # --max-restarts tries again after 1, such as after a stall, but not after 2.
            sys.exit(1 if isinstance(error, TrainingError) else 2)
    sys.exit(0)


def _show(parts: list[str]) -> None:
    print(printable(scrub("".join(parts).rstrip())), file=SafeStream(sys.stderr), flush=True)


def _should_report(error: TruestepError) -> bool:
    """When several ranks have the same error, only one of them prints it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        from truestep.distributed.failures import first_to_report, lost_a_peer

        if lost_a_peer(error):
            raise error  # The ranks' excepthook reports it, after the rank at fault.
        return first_to_report(error)
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # No process group yet. If rank 0 fails too, the launcher ends this rank during the wait.
        time.sleep(10)
    return True
