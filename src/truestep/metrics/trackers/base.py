"""The base class of experiment trackers."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from truestep.config import LogConfig
from truestep.errors import require
from truestep.metrics.media import Image, Value

Status = Literal["finished", "stopped", "failed"]

FOLDER = "trackers"
STALL_SECONDS = 20.0
"""How many seconds to wait, at the end of a run, for a tracker that makes no progress."""


@dataclass(frozen=True)
class Run:
    """The run that a tracker records."""

    id: str
    """The run's unique id, which stays the same after every resume."""
    name: str
    project: str
    folder: Path
    """A local folder that is kept with the run."""
    config: dict[str, Any]
    """Every setting, as plain values with no credential."""
    resumed_at: int | None
    """The step of the checkpoint that this job resumed from, or None in a new run."""

    def project_or(self, variable: str) -> str:
        """Return `project`. If it is the default, prefer the environment variable `variable`."""
        if self.project == LogConfig().project:
            return os.environ.get(variable) or self.project
        return self.project


class Tracker:
    """Subclass this, override what you need, and put an instance in `log.trackers`.

    Its methods run on rank 0, in a thread of its own. If one raises or hangs, training goes on.
    """

    time: float = 0.0
    """The Unix time at which the line now being passed to `log` was written."""

    def start(self, run: Run) -> None:
        """Open a tracker run, or continue the one with this `run.id`. Retried if it raises."""

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        """Return the last step that the tracker holds for each metric. `log` gets only later steps.

        Called after `start`. `sent` maps each metric to the last step that earlier jobs delivered.
        Override this if the tracker can query its server, or can delete steps after
        `run.resumed_at`.
        """
        return sent

    def log(self, step: int, values: dict[str, Value]) -> None:
        """Receive a line of the log: floats, `ts.Text`, `ts.Image` and `ts.Table`."""

    def flush(self) -> None:
        """Send the lines received so far. Called after each batch, and retried if it raises."""

    def finish(self, status: Status) -> None:
        """Close the run."""


def to_pillow(image: Image, extra: str) -> Any:
    return require("PIL.Image", extra).open(io.BytesIO(image.png))
