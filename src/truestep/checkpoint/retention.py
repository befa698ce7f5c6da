"""Which checkpoints a run keeps: a function of their steps and scores alone."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from truestep.checkpoint.manifest import Mode

if TYPE_CHECKING:
    from truestep.config import CheckpointConfig


class Record(NamedTuple):
    step: int
    score: float | None
    mode: Mode
    resumable: bool = True


def ranked(records: Iterable[Record], mode: Mode) -> list[int]:
    """The steps that have a score, best first. The earlier of two equals is the better."""
    sign = 1 if mode == "min" else -1
    scored = [(sign * r.score, r.step) for r in records if r.score is not None and r.mode == mode]
    return [step for _, step in sorted(scored)]


def best_count(settings: "CheckpointConfig") -> int:
    return max(settings.keep_best, settings.only_improved)


def choose(records: Iterable[Record], settings: "CheckpointConfig") -> tuple[set[int], set[int]]:
    """The steps to keep as they are, and those to keep as weights alone."""
    history = sorted(records)
    newest = history[-1]
    ranking = ranked(history, newest.mode)
    if settings.only_improved:
        improved = _improvements(ranking)
        history = [record for record in history if record.step in improved]
    last = [record.step for record in history if record.resumable][-settings.keep_last :]
    whole = {newest.step, *last, *ranking[: best_count(settings)]}
    older = [record.step for record in reversed(history) if record.step not in whole]
    return whole, set(older[: settings.keep_weights])


def _improvements(ranking: list[int]) -> set[int]:
    """A step improved on all before it if every better one came later."""
    steps: list[int] = []
    for step in ranking:
        if not steps or step < steps[-1]:
            steps.append(step)
    return set(steps)
