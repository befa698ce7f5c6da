"""TensorBoard: event files in the run's `tensorboard/` folder."""

import re
import textwrap
import time
from collections.abc import Iterable
from typing import Any

from truestep.errors import require
from truestep.metrics.media import Image, Table, Text, Value
from truestep.metrics.records import to_yaml
from truestep.metrics.trackers.base import Run, Status, Tracker


class TensorBoard(Tracker):
    def __init__(self) -> None:
        self._events = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._files = require("tensorboard.summary.writer.event_file_writer", "tensorboard")

    def start(self, run: Run) -> None:
        self._run = run
        folder = run.folder / "tensorboard"
        # Readers go by the files' names, which tell their order only to the second.
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.1)
        self._writer = self._files.EventFileWriter(str(folder))

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        kept = -1 if self._run.resumed_at is None else self._run.resumed_at
        held = {name: min(step, kept) for name, step in sent.items()}
        first = max(held.values(), default=-1) + 1
        # Readers drop what they hold from this step on, when they meet the start of a session.
        self.time = time.time()
        session = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.add_event(
            self._events.Event(wall_time=self.time, step=first, session_log=session)
        )
        self.log(first, {"config": Text(to_yaml(self._run.config))})
        return held

    def log(self, step: int, values: dict[str, Value]) -> None:
        event = self._events.Event(wall_time=self.time, step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, **_summary(value))
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def finish(self, status: Status) -> None:
        self._writer.close()


def _summary(value: Value) -> dict[str, Any]:
    if isinstance(value, Image):
        width, height = value.size
        return {"image": {"width": width, "height": height, "encoded_image_string": value.png}}
    if isinstance(value, Text | Table):
        return {
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [_markdown(value).encode()]},
        }
    return {"simple_value": value}


def _markdown(value: Text | Table) -> str:
    """TensorBoard reads text as Markdown, so text is a code block and cells are escaped."""
    if isinstance(value, Text):
        return textwrap.indent(value.text, "    ")
    rule = "|" + " --- |" * len(value.columns)
    return "\n".join([_row(value.columns), rule, *map(_row, value.rows)])


def _row(cells: Iterable[object]) -> str:
    texts = (re.sub(r"[^\w ]|_", lambda sign: f"&#{ord(sign[0])};", str(cell)) for cell in cells)
    return f"| {' | '.join(texts)} |"
