"""Where a run has got to: a bar in a terminal or a notebook, and plain lines anywhere else."""

import os
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from truestep.metrics.formatting import amount, duration, printable
from truestep.metrics.media import Value
from truestep.utils.messages import say


class Progress:
    """Shows nothing. The training thread only stores `step` and `status`, and calls `show`."""

    def __init__(self, step: int, total: int | None) -> None:
        self.step = step
        self.total = total
        self.status: str | None = None

    def show(self, step: int, values: Mapping[str, Value]) -> None:
        """Take note of a line of the log."""

    def close(self) -> None:
        """Leave the last state on the screen."""


class _Display(Progress):
    """Knows what there is to tell. Subclasses draw it, at most once in `period` seconds."""

    period: float

    def __init__(self, step: int, total: int | None) -> None:
        super().__init__(step, total)
        self._latest: Mapping[str, Any] = {}
        self._marks = deque([(time.monotonic(), step)], maxlen=600)
        self._first_step = step
        self._next_draw = 0.0

    def show(self, step: int, values: Mapping[str, Value]) -> None:
        self.step = step
        if "train/loss" in values:
            self._latest = values
            if (now := time.monotonic()) >= self._next_draw or step == self.total:
                self._next_draw = now + self.period
                self._mark(now)
                self._draw()
        if scores := _scores(values):
            say(f"step {step:,}  {scores}")

    def _draw(self) -> None:
        raise NotImplementedError

    def _mark(self, now: float) -> None:
        # The first steps pay for compiling and starting workers, and say little of the rest.
        if len(self._marks) == 2 and self._marks[0][1] == self._first_step:
            self._marks.popleft()
        self._marks.append((now, self.step))

    def _count(self) -> str:
        return f"step {self.step:,}" + (f"/{self.total:,}" if self.total else "")

    def _facts(self) -> list[str]:
        """The most important first: a narrow terminal drops the last."""
        latest, facts = self._latest, []
        if "train/loss" in latest:
            facts.append(f"loss {latest['train/loss']:.4g}")
        if self.status:
            facts.append(printable(self.status))
        elif (left := self._seconds_left()) is not None:
            facts.append(f"{duration(left)} left")
        samples = latest.get("perf/samples_per_second")
        targets = latest.get("perf/targets_per_second")
        if samples:
            facts.append(f"{amount(samples)} samples/s")
        if targets and targets != samples:
            facts.append(f"{amount(targets)} targets/s")
        if "perf/mfu" in latest:
            facts.append(f"MFU {latest['perf/mfu']:.0%}")
        return facts

    def _seconds_left(self) -> float | None:
        then, step_then = self._marks[0]
        if not self.total or not step_then < self.step < self.total:
            return None
        return (time.monotonic() - then) / (self.step - step_then) * (self.total - self.step)


class _Lines(_Display):
    period = 10.0

    def _draw(self) -> None:
        say("  ".join([self._count(), *self._facts()]))


class _Bar(_Display):
    period = 1.0

    def __init__(self, step: int, total: int | None) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(step, total)
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._live.start(refresh=True)

    def _draw(self) -> None:
        """rich's own thread redraws the bar."""

    def _render(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        count, facts = self._count(), self._facts()
        width = self._console.width - 1
        while facts and len("  ".join([count, *facts])) > width:
            facts.pop()
        text = "  ".join(facts)
        room = min(40, width - len(count) - len(text) - 4)
        cells: list[Any] = [Text(count, "bold", no_wrap=True), Text(text, no_wrap=True)]
        if self.total and room >= 8:
            cells.insert(1, ProgressBar(self.total, self.step, room, complete_style="cyan"))
        row = Table.grid(padding=(0, 2))
        row.add_row(*cells)
        return row

    def close(self) -> None:
        self.status = None
        self._live.stop()


class _Notebook(_Display):
    """One output that is updated in place. rich would need ipywidgets for that."""

    period = 0.5

    def __init__(self, step: int, total: int | None) -> None:
        super().__init__(step, total)
        display = sys.modules["IPython.display"].display
        self._output = display(self._bundle(), raw=True, display_id=True)

    def _draw(self) -> None:
        self._output.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        from html import escape

        text = "  ".join([self._count(), *self._facts()])
        bar = f'<progress value="{self.step}" max="{self.total}"></progress> ' if self.total else ""
        page = f'{bar}<span style="font-family: monospace; white-space: pre-wrap">{escape(text)}'
        return {"text/plain": text, "text/html": f"{page}</span>"}

    def close(self) -> None:
        self.status = None
        self._draw()


def open_progress(step: int, total: int | None) -> Progress:
    if type(sys.stderr).__module__.startswith("ipykernel") and "IPython.display" in sys.modules:
        return _Notebook(step, total)
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        return _Bar(step, total)
    return _Lines(step, total)


def _scores(values: Mapping[str, Value]) -> str:
    """The results of the evaluations in a line. Each has a `<set>/loss`."""
    sets = tuple(key[:-4] for key in values if key[-5:] == "/loss" and key != "train/loss")
    if not sets:
        return ""
    return "  ".join(
        f"{printable(key)} {value:.5g}"
        for key, value in values.items()
        if key.startswith(sets) and isinstance(value, int | float)
    )
