"""The `truestep` command."""

import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from truestep.cli.commands import app
from truestep.errors import TruestepError

_SECONDS_FOR_FIRST_RANK = 10


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """A user's slip is one message and exit code 2. Any other exception keeps its traceback."""
    try:
        app(arguments, prog_name="truestep")
    except TruestepError as error:
        if _should_report(error):
            if error.__cause__ is not None:
                traceback.print_exception(error.__cause__)
            lines = [f"error: {error}", *getattr(error, "__notes__", ())]
            print("\n".join(lines), file=sys.stderr, flush=True)
        sys.exit(2)
    sys.exit(0)


def _should_report(error: TruestepError) -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        from truestep.distributed.failures import first_to_report

        return first_to_report(error)
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # The ranks have not met. If the first has this error too, the launcher ends the wait.
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    return True
