"""Carries a call's result or exception from a rank to the process that asked for it."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from truestep.distributed.failures import lost_a_peer


@dataclass(frozen=True)
class Outcome:
    pickled: bytes
    """The pickled result or exception. Tensors are copied, not put in shared memory."""
    trace: str | None = None
    """The traceback if the call raised an exception, or else None."""
    lost_a_peer: bool = False
    """Whether the exception is only a consequence of another rank's failure."""

    @classmethod
    def returned(cls, result: Any) -> Self:
        return cls(cloudpickle.dumps(result))

    @classmethod
    def raised(cls, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error))
        with contextlib.suppress(Exception):
            return cls(cloudpickle.dumps(error), trace, lost_a_peer(error))
        return cls(b"", trace)

    def unwrap(self, rank: int) -> Any:
        """Return what the rank returned, or raise what it raised."""
        if self.trace is None:
            return pickle.loads(self.pickled)
        error: BaseException = RuntimeError("A rank raised an exception that cannot be pickled.")
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled)
        error.add_note(f"On rank {rank}:\n{self.trace}")
        raise error
