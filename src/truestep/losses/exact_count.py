"""Weights a bare `F.cross_entropy` by its targets, for a step that is split."""

from typing import Any

from torch import Tensor

from truestep.losses.contract import Loss, LossFunction
from truestep.losses.reductions import mean_to_total
from truestep.losses.supervised import Supervised
from truestep.utils.torch_compat import nll_mean_divisor


def with_exact_count(loss_fn: LossFunction) -> LossFunction:
    """A bare scalar counts as a mean over the samples, which the split check tries on one batch.

    Ignored labels may appear only in later batches. But if the scalar comes straight from
    `nll_loss`, as `cross_entropy`'s does, its autograd node knows what it was divided by.
    """
    if isinstance(loss_fn, Supervised):
        return loss_fn

    def counted(model: Any, batch: Any) -> Loss | Tensor:
        result = loss_fn(model, batch)
        count = nll_mean_divisor(result) if isinstance(result, Tensor) else None
        if count is None:
            return result
        assert isinstance(result, Tensor)
        return Loss(mean_to_total(result, count), count)

    return counted
