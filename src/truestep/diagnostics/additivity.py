"""Tests whether a loss gives the same result on a batch as on that batch's parts."""

import itertools
import math
from collections.abc import Callable

from truestep.diagnostics.op_modes import RoundingNoise
from truestep.diagnostics.trials import Measurement, Rows, Trials

Split = Callable[..., Measurement]
"""`Trials.in_sequence` or `Trials.across_ranks`."""

_MIN_TOLERANCE = 1e-5
# Two sets of this many draws from one distribution fail to overlap once in a million times.
_NOISY_ROUNDS = 12

_RETURN_A_SUM = "Return ts.Loss(total, count), with the summed loss and the number of its targets."
SUM = f"The loss is a sum, but a bare scalar must be a mean over the samples. {_RETURN_A_SUM}"
WEIGHTED_MEAN = (
    "The loss is not a sum over samples, nor a mean over them: it is a mean over tokens or class "
    f"weights, or another ratio of two sums. {_RETURN_A_SUM} For torch's own criteria, "
    "ts.Supervised(criterion) does that."
)
_OTHER = (
    "The loss is not a sum over samples. If it is a mean over tokens or weights, return "
    "ts.Loss(total, count) with the sum. If it compares samples, use ts.all_gather and leave "
    "micro_batch_size unset. If it adds a penalty to `total`, multiply that by `count`. Otherwise "
    "look for padding that reaches the loss."
)


def find_non_additive(trials: Trials, split: Split, rows: Rows) -> str | None:
    """Why the loss on these samples changes when they are split, or None if it does not."""
    whole = trials.whole(rows)
    if trials.returns_class_weighted_mean:  # even if these samples happen to share one class
        return WEIGHTED_MEAN
    if not math.isfinite(whole.mean):
        return None
    for parts in _partitions(rows, equal=trials.uses_collectives):
        joined = split(parts)
        if not _differs(trials, rows, whole, joined):
            continue
        if trials.is_noisy or trials.whole(rows) != whole:  # or it has a generator of its own
            return _find_fault_despite_noise(trials, split, rows)
        if math.isnan(joined.mean):
            return f"The mean over a micro-batch with no targets is NaN. {_RETURN_A_SUM}"
        if not math.isclose(joined.count, whole.count, rel_tol=1e-2):
            return (
                f"The micro-batches' counts add up to {joined.count:g}, but the whole batch counts "
                f"{whole.count:g}. Count the targets themselves, without padding."
            )
        return _find_fault_despite_noise(trials, split, rows) or _OTHER
    return None


def _partitions(rows: Rows, equal: bool) -> list[list[Rows]]:
    """Two ways to split, since the parts of one might hold equal numbers of targets by chance.

    A collective may need `equal` parts on all ranks.
    """
    if len(rows) == 2:
        return [[rows[:1], rows[1:]]]
    cut = len(rows) // 2 if equal else max(2, len(rows) // 3)
    return [[rows[:cut], rows[cut:]], [rows[::2], rows[1::2]]]


def _differs(trials: Trials, rows: Rows, whole: Measurement, other: Measurement) -> bool:
    """Whether two results differ by more than rounding can explain."""
    gap, tolerance = abs(other.mean - whole.mean), _MIN_TOLERANCE * abs(whole.mean)
    if gap <= tolerance:
        return False
    # 16-bit arithmetic, or a small difference of large terms, has a larger rounding error.
    for seed in range(3):
        error = abs(trials.whole(rows, mode=RoundingNoise(seed)).mean - whole.mean)
        if gap <= tolerance + 4 * error:
            return False
    return True


def _find_fault_despite_noise(trials: Trials, split: Split, rows: Rows) -> str | None:
    """A sound loss may mix samples at random, as Mixup does, and then it does not add up.

    So look only for results that no such loss gives. Mixing copies of one sample changes nothing.
    """
    half = [rows[0]] * max(1, len(rows) // 2)
    whole, joined = trials.whole(half * 2), split([half, half])
    if math.isfinite(whole.mean) and _differs(trials, half * 2, whole, joined):
        if math.isclose(whole.mean, 2 * joined.mean, rel_tol=1e-2):
            return SUM if trials.returns_scalar else _OTHER
        return _OTHER if _always_differs(trials, split, half) else None
    if trials.returns_scalar and _is_weighted_mean(trials, rows):
        return WEIGHTED_MEAN
    return None


def _always_differs(trials: Trials, split: Split, half: Rows) -> bool:
    """Whether, with real noise, every result of the whole lies to one side of all of the parts'."""
    wholes, parts = [], []
    for _ in range(_NOISY_ROUNDS):
        wholes.append(trials.whole([*half, *half], fix_noise=False).mean)
        parts.append(split([half, half], fix_noise=False).mean)
        if not (min(wholes) > max(parts) or max(wholes) < min(parts)):
            return False
    return True


def _is_weighted_mean(trials: Trials, rows: Rows) -> bool:
    """Estimate two samples' weights from their joint loss, and test them on another batch."""
    for a, b in itertools.pairwise(rows[:4]):
        loss_a, loss_b, both = (trials.whole(x).mean for x in ([a, a], [b, b], [a, b]))
        if not min(loss_a, loss_b) < both < max(loss_a, loss_b):
            continue
        weight_a = (both - loss_b) / (loss_a - loss_b)
        weight_b = 1 - weight_a
        weighted = (weight_a * loss_a + 2 * weight_b * loss_b) / (weight_a + 2 * weight_b)
        unweighted = (loss_a + 2 * loss_b) / 3
        actual = trials.whole([a, b, b])
        fits = abs(actual.mean - weighted) < 1e-3 * abs(actual.mean - unweighted)
        if fits and _differs(trials, [a, b, b], actual, Measurement(unweighted, 1)):
            return True
    return False
