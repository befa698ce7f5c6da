"""truestep's exceptions. The command line shows each as one message, without a traceback."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from types import ModuleType

from truestep.utils.credentials import scrub


class TruestepError(Exception):
    """The base class of truestep's errors. The message says what went wrong and how to fix it."""

    def __str__(self) -> str:
        return scrub(super().__str__())


class UsageError(TruestepError, ValueError):
    """A setting, a data set or a function that cannot work as given."""


class CheckpointError(TruestepError, RuntimeError):
    """A run's folder cannot be read or written, or its contents cannot be trusted."""


class TrainingError(TruestepError, RuntimeError):
    """A run that cannot go on."""


class Interrupted(SystemExit):
    """Raised when a signal or the time limit has stopped a run, after the run was saved.

    The exit code is not zero, so a job scheduler does not take the run for finished. Being a
    `SystemExit`, it also keeps the rest of the script from running.
    """

    def __init__(self, code: int, step: int) -> None:
        super().__init__(code)
        self.step = step

    def __reduce__(self) -> tuple[type, tuple[object, int]]:
        return type(self), (self.code, self.step)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to `name`, or else lists all known names."""
    known = list(known)
    if close := get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def check_signature(function: Callable[..., object], name: str, *arguments: str) -> None:
    """Refuse a user's function that cannot be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:
        return  # a built-in, whose signature is unknown
    except TypeError as error:
        call = f"{name}({', '.join(arguments)})"
        raise UsageError(f"{name} is called as {call}, which does not fit it: {error}.") from None


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UsageError(
            f"{error.name} is not installed. Run: pip install 'truestep[{extra}]'"
        ) from None
