"""What a tracker is."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from truestep.config import LogConfig
from truestep.metrics.media import Value

Status = Literal["finished", "stopped", "failed"]

PATIENCE = 20.0
"""Seconds that the end of a run waits for a tracker that is getting nowhere."""


@dataclass(frozen=True)
class Run:
    """The run that a tracker records."""

    id: str
    """The same after every resume."""
    name: str
    project: str
    folder: Path
    """A local folder that is kept with the run."""
    config: dict[str, Any]
    """Every setting, as plain values with no credential."""
    resumed_at: int | None
    """The step of the checkpoint that this job began from."""

    def project_or(self, variable: str) -> str:
        """The project, or where it was left at its default, the one in an environment variable."""
        default = self.project == LogConfig().project
        return (default and os.environ.get(variable)) or self.project


class Tracker:
    """Subclass this, override what you need, and put an instance in `log.trackers`.

    Its methods run on rank 0, in a thread of its own. If one raises or hangs, training goes on.
    """

    time: float = 0.0
    """When the values that `log` is being given were logged, in seconds since 1970."""

    def start(self, run: Run) -> None:
        """Open the run, or continue the one that has this `run.id`. Called again if it raises."""

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        """Return the last step of each name that the tracker holds. It is given only later ones.

        Called after `start`, with what earlier jobs delivered: nothing, in a new run. Override it
        if the tracker knows better, or can forget the steps after `run.resumed_at`.
        """
        return sent

    def log(self, step: int, values: dict[str, Value]) -> None:
        """Take a line of the log: floats, `ts.Text`, `ts.Image` and `ts.Table`."""

    def flush(self) -> None:
        """Deliver the lines taken so far. Called after each batch, and again if it raises."""

    def finish(self, status: Status) -> None:
        """Close the run."""
