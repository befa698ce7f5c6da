"""Tests whether a forward pass changes state that the next pass's loss depends on."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from truestep.diagnostics.trials import Rows, TrialError, Trials
from truestep.utils.snapshot import GENERATORS, Snapshot

# Past any warm-up, and a multiple of 1 to 16, 100, 128, 1000 and most other periods.
_LATE_COUNT = 720_720_000


def find_moving_state(trials: Trials, rows: Rows, in_sequence: bool) -> list[object]:
    """That state, or an empty list. If it is all on other pipeline stages, this rank lists None."""
    with trials.undoing():
        trials.run([rows])
        changed = trials.changed_state()
        first = _integers(changed)
        trials.run([rows])
        counters = [key for key, now in _integers(changed).items() if now > first.get(key, now)]
    # A module's own generator is only noise, so every pass gets the same draws from it.
    generators = Snapshot(each for each in changed if isinstance(each, GENERATORS))

    def run() -> float:
        generators.restore()
        return trials.run([rows]).mean

    def two_passes() -> list[float]:
        return [run(), run()]

    def passes_late_in_the_run() -> list[float]:
        now = run()
        for index, name in counters:
            changed[index][name] = changed[index][name] * 0 + (_LATE_COUNT - 1)
        return [now, run(), run(), run()]

    moving = _if_losses_differ(trials, two_passes, changed)
    if not moving and in_sequence and trials.on_any_rank(bool(counters)):
        with suppress(TrialError):  # a counter may be an index
            with trials.undoing():
                passes_late_in_the_run()
                changed_late = trials.changed_state()
            moving = _if_losses_differ(trials, passes_late_in_the_run, changed_late)
    return moving


def _integers(changed: list[Any]) -> dict[tuple[int, Any], int]:
    """The whole numbers among these attributes and buffers, by their index in the list and key."""
    found: dict[tuple[int, Any], int] = {}
    for index, each in enumerate(changed):
        if isinstance(each, dict):
            found |= {(index, key): x for key, x in each.items() if type(x) is int}
        elif isinstance(each, Tensor) and each.numel() == 1 and not each.is_floating_point():
            found[index, ...] = int(each)
    return found


def _if_losses_differ(
    trials: Trials, passes: Callable[[], list[float]], changed: list[Any]
) -> list[object]:
    # A teacher that equals its student does not move, so it is pushed away first.
    tensors = [x for x in changed if isinstance(x, Tensor) and x.is_floating_point()]
    results = []
    for _ in range(2):
        with trials.undoing():
            trials.perturb(tensors)
            results.append(passes())
        first, *later = results[0]
        if not any(abs(first - each) > 2e-6 * abs(first) for each in later):
            return []
    if results[0] != results[1]:  # the loss has noise that cannot be held fixed
        return []
    return [each for each in changed if not isinstance(each, GENERATORS)] or [None]
