"""Messages to the person who runs the job, through the `truestep` logger."""

import functools
import logging
import os
import sys

from truestep.utils.credentials import scrub


class _Stderr(logging.Handler):
    """Shows messages unless the program has set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            label = "warning: " if record.levelno >= logging.WARNING else ""
            # Looked up each time: the progress bar redirects the stream while it is shown.
            print(label + record.getMessage(), file=sys.stderr, flush=True)


@functools.cache
def _logger() -> logging.Logger:
    logger = logging.getLogger("truestep")
    logger.addHandler(_Stderr())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger


def is_main_process() -> bool:
    """Whether this is rank 0, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Show a message once, however many ranks call this."""
    if is_main_process():
        _logger().info(scrub(message))


def warn(message: str, *, any_rank: bool = False) -> None:
    """Show a warning once, or with `any_rank` from whichever rank has it."""
    if any_rank or is_main_process():
        _logger().warning(scrub(message))
