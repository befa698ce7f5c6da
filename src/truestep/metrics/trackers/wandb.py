"""Weights & Biases, as the `WANDB_*` environment variables set it up."""

import html
import io
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.errors import require
from truestep.metrics.media import Image, Table, Text, Value
from truestep.metrics.trackers.base import PATIENCE, Run, Status, Tracker
from truestep.utils.credentials import is_secret, scrub


class WandB(Tracker):
    def __init__(self) -> None:
        self._wandb = require("wandb", "wandb")
        self._protocol = require("wandb.proto.wandb_internal_pb2", "wandb")
        # The script may have opened a run itself, as a sweep does.
        self._own_run = self._wandb.run

    def start(self, run: Run) -> None:
        self._run = self._own_run or self._open(run)
        self._run.config.update(run.config, allow_val_change=True)
        self._next = self._first = 0 if self._run.disabled else self._run.step
        files = list(run.folder.glob(f"wandb/*/run-{run.id}.wandb"))
        # Offline with this job's file alone, as when the earlier ones are in an object store.
        self._blind = self._run.offline and len(files) <= 1
        if self._run.offline:
            self._next = self._first = 1 + max(map(self._last_step, files), default=-1)

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        if not self._blind and max(sent.values(), default=-1) != self._next - 1:
            return {}  # a kill came between; W&B's own count decides
        self._first = self._next - 1
        return sent

    def log(self, step: int, values: dict[str, Value]) -> None:
        if step >= self._first:
            # A closed step takes nothing more, so a validation that a stop put off joins the next.
            row = {name: self._convert(value) for name, value in values.items()}
            self._run.log(row, step=max(step, self._next))

    def finish(self, status: Status) -> None:
        if self._own_run is None:
            self._run.finish(exit_code=0 if status == "finished" else 1)

    def _open(self, run: Run) -> Any:
        settings = self._wandb.Settings(
            # Neither the terminal's output nor the command line has been cleared of credentials.
            console="off",
            x_disable_meta=any(scrub(word) != word or _names_secret(word) for word in sys.argv),
            # Python's exit waits for W&B's own process, so that must give up by itself.
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", 1.5 * PATIENCE)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", 0.75 * PATIENCE)),
            quiet=True,
            symlink=False,
        )
        offline = self._wandb.setup().settings.mode in ("offline", "dryrun")
        return self._wandb.init(
            id=run.id,
            name=run.name,
            project=run.project_or("WANDB_PROJECT"),
            dir=run.folder,
            config=run.config,
            allow_val_change=True,
            resume=None if offline else "allow",
            settings=settings,
        )

    def _convert(self, value: Value) -> Any:
        if isinstance(value, Text):
            return self._wandb.Html(f"<pre>{html.escape(value.text)}</pre>", inject=False)
        if isinstance(value, Image):
            return self._wandb.Image(require("PIL.Image", "wandb").open(io.BytesIO(value.png)))
        if isinstance(value, Table):
            return self._wandb.Table(value.columns, value.rows, allow_mixed_types=True)
        return value

    def _last_step(self, file: Path) -> int:
        """Offline there is no server to ask, and the client holds data back for a while."""
        rows = (self._protocol.Record.FromString(record) for record in transactions(file))
        return max((row.history.step.num for row in rows if row.HasField("history")), default=-1)


def transactions(file: Path) -> Iterator[bytes]:
    """The whole records of a `.wandb` file: a 7-byte header, then LevelDB's log format."""
    block, header, ends_record = 32768, struct.Struct("<IHB"), (1, 4)
    with file.open("rb") as log:
        log.seek(7)
        record = b""
        while True:
            if (room := block - log.tell() % block) < header.size:
                log.read(room)
            if len(head := log.read(header.size)) < header.size:
                return
            _, length, kind = header.unpack(head)
            if len(part := log.read(length)) < length:
                return
            record += part
            if kind in ends_record:
                yield record
                record = b""


def _names_secret(word: str) -> bool:
    return is_secret(word.partition("=")[0])
