"""TensorBoard: event files in the run's `tensorboard/` folder."""

import re
import textwrap
import time
from typing import Any

import yaml

from truestep.errors import require
from truestep.metrics.media import Image, Table, Text, Value
from truestep.metrics.trackers.base import Run, Status, Tracker


class TensorBoard(Tracker):
    def __init__(self) -> None:
        self._events = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._files = require("tensorboard.summary.writer.event_file_writer", "tensorboard")

    def start(self, run: Run) -> None:
        self._run = run
        self._writer = self._files.EventFileWriter(str(run.folder / "tensorboard"))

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
        settings = yaml.safe_dump(self._run.config, sort_keys=False, allow_unicode=True)
        self.log(first, {"config": Text(settings)})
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
    rows = [
        [re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", str(cell)) for cell in row]
        for row in (value.columns, *value.rows)
    ]
    rows.insert(1, ["---"] * len(value.columns))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
