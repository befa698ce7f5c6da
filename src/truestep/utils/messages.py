"""Messages to the user, and stdout and stderr wrappers that tolerate a closed pipe."""

import errno
import functools
import io
import logging
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from truestep.utils.credentials import scrub

# Errors that mean the reader is gone: closed pipe, closed socket, lost terminal, Windows pipe.
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EINVAL)
# Matches control characters except tab and newline, and Unicode text-direction overrides.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(message: str) -> None:
    """Show a message on rank 0 only, so that it appears once."""
    if is_main_process():
        _logger().info(printable(scrub(message)))


def warn(message: str, *, any_rank: bool = False) -> None:
    """Show a warning on rank 0 only. With `any_rank`, every rank that calls this shows it."""
    if any_rank or is_main_process():
        _logger().warning(printable(scrub(message)))


def is_main_process() -> bool:
    """Whether this is rank 0, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escape control characters as JSON does, so that the text cannot send terminal commands."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class SafeStream:
    """Wraps stdout or stderr. Once the reader has gone, as after `| head`, output is dropped."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.reader_gone = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call(self._stream.write, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._call(self._stream.writelines, lines)

    def flush(self) -> None:
        if not getattr(self._stream, "closed", False):
            self._call(self._stream.flush)

    def _call(self, method: Callable[..., object], *arguments: object) -> None:
        try:
            method(*arguments)
        except OSError as error:
            # Ignore only a closed pipe or terminal. An error on a regular file means lost output.
            if error.errno not in _READER_GONE or stat.S_ISREG(os.fstat(self.fileno()).st_mode):
                raise
            # Redirect the stream to devnull, or Python's flush at exit would fail with code 120.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self.fileno())
            os.close(null)
            self.reader_gone = True


@contextmanager
def ignore_closed_output() -> Iterator[None]:
    """Inside this block, no `print` fails because the reader of stdout or stderr has gone."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if isinstance(stream, io.TextIOWrapper):  # This skips a notebook's stream, and None.
                safe: Any = SafeStream(stream)
                stack.enter_context(redirect(safe))
                stack.callback(safe.flush)
        yield


class _StderrHandler(logging.Handler):
    """Prints log messages to stderr, unless the user's program has configured logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers or sys.stderr is None:
            return
        label = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            # sys.stderr is looked up each time, because the progress bar replaces it.
            print(label + record.getMessage(), file=SafeStream(sys.stderr), flush=True)
        except (OSError, ValueError):  # For example, stderr goes to a file on a full disk.
            self.handleError(record)


@functools.cache
def _logger() -> logging.Logger:
    logger = logging.getLogger("truestep")
    logger.addHandler(_StderrHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger
