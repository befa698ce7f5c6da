"""TensorBoard: event files in the run's `tensorboard/` folder."""

import re
import textwrap
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from truestep.errors import require
from truestep.metrics.media import Image, Table, Text, Value
from truestep.metrics.records import to_yaml
from truestep.metrics.trackers.base import Run, Status, Tracker, to_pillow


class TensorBoard(Tracker):
    def __init__(self) -> None:
        require("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._open_writer = SummaryWriter
        self._writer: Any = None

    def start(self, run: Run) -> None:
        self._run = run

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        last_kept = -1 if self._run.resumed_at is None else self._run.resumed_at
        kept = {name: min(step, last_kept) for name, step in sent.items()}
        first = max(kept.values(), default=-1) + 1
        folder = self._run.folder / "tensorboard"
        # Wait until no event file has the current second in its name, since TensorBoard orders the
        # files by that timestamp.
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.1)
        self._writer = self._open_writer(str(folder), purge_step=first)
        self.time = time.time()
        self.log(first, {"config": Text(to_yaml(self._run.config))})
        return kept

    def log(self, step: int, values: dict[str, Value]) -> None:
        for name, value in values.items():
            if isinstance(value, Image):
                pixels = np.asarray(to_pillow(value, "tensorboard").convert("RGBA"))
                self._writer.add_image(name, pixels, step, self.time, dataformats="HWC")
            elif isinstance(value, Text | Table):
                self._writer.add_text(name, _markdown(value), step, self.time)
            else:
                self._writer.add_scalar(name, value, step, self.time)

    def flush(self) -> None:
        self._writer.flush()

    def finish(self, status: Status) -> None:
        if self._writer is not None:
            self._writer.close()


def _markdown(value: Text | Table) -> str:
    """TensorBoard renders text as Markdown, so text becomes a code block and cells are escaped."""
    if isinstance(value, Text):
        return textwrap.indent(value.text, "    ")
    rule = "|" + " --- |" * len(value.columns)
    return "\n".join([_row(value.columns), rule, *map(_row, value.rows)])


def _row(cells: Iterable[object]) -> str:
    texts = (re.sub(r"[^\w ]|_", lambda sign: f"&#{ord(sign[0])};", str(cell)) for cell in cells)
    return f"| {' | '.join(texts)} |"
