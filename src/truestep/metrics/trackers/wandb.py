"""Weights & Biases, configured by the `WANDB_*` environment variables."""

import html
import os
import sys
from typing import Any

from truestep.errors import require
from truestep.metrics import records
from truestep.metrics.media import Image, Table, Text, Value
from truestep.metrics.redaction import redact
from truestep.metrics.trackers.base import FOLDER, STALL_SECONDS, Run, Status, Tracker, to_pillow


class WandB(Tracker):
    def __init__(self) -> None:
        self._wandb = require("wandb", "wandb")
        # Use the W&B run that the user's script already opened, if any, as in a sweep.
        self._user_run = self._wandb.run

    def start(self, run: Run) -> None:
        self._run = self._user_run or self._open(run)
        self._run.config.update(run.config, allow_val_change=True)
        # In offline mode, a kill loses the steps that W&B has buffered. To recover them, `resume`
        # writes this job's first step to this file, and `finish` empties the file. If the next job
        # finds a step there, it sends everything again from that step.
        self._resend_from = run.folder / FOLDER / f"WandB-{run.id}.resend"

    def resume(self, sent: dict[str, int]) -> dict[str, int]:
        last_sent = max(sent.values(), default=-1)
        self._next_step = 0 if self._run.disabled else self._run.step
        if self._run.offline:
            noted = self._resend_from.read_bytes() if self._resend_from.exists() else b""
            self._next_step = int(noted or last_sent + 1)
            records.replace(self._resend_from, b"%d" % self._next_step)
        # If `sent` and W&B disagree on the last step, as they may after a kill, trust W&B.
        agrees = last_sent == self._next_step - 1
        self._first_step = last_sent if agrees else self._next_step
        return sent if agrees else {}

    def log(self, step: int, values: dict[str, Value]) -> None:
        if step >= self._first_step:
            # W&B cannot add values to an earlier job's last step, so log those at the next step.
            row = {name: self._convert(value) for name, value in values.items()}
            self._run.log(row, step=max(step, self._next_step))

    def finish(self, status: Status) -> None:
        if self._user_run is None:
            self._run.finish(exit_code=0 if status == "finished" else 1)
        if self._resend_from.exists():
            records.replace(self._resend_from, b"")

    def _open(self, run: Run) -> Any:
        settings = self._wandb.Settings(
            # Never upload the console output, and skip the command line if it holds a secret.
            console="off",
            x_disable_meta=redact(sys.argv) != sys.argv,
            # Set timeouts, since Python waits for W&B's helper process at exit and could hang.
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", 1.5 * STALL_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", 0.75 * STALL_SECONDS)),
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
            return self._wandb.Image(to_pillow(value, "wandb"))
        if isinstance(value, Table):
            return self._wandb.Table(value.columns, value.rows, allow_mixed_types=True)
        return value
