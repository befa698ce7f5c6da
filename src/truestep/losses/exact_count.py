"""Weights a bare `F.cross_entropy` by its targets, for a step that is split."""

from typing import Any

from torch import Tensor

from truestep.losses.contract import Loss, LossFunction
from truestep.losses.reductions import mean_to_total
from truestep.losses.supervised import Supervised

_MEAN = 1  # torch's code for reduction="mean"


def with_exact_count(loss_fn: LossFunction) -> LossFunction:
    """A bare scalar counts as a mean over the samples, which the split check tries on one batch.

    Ignored labels may appear only in later batches. But if the scalar comes straight from
    `nll_loss`, as `cross_entropy`'s does, its autograd node knows what it was divided by.
    """
    if isinstance(loss_fn, Supervised):
        return loss_fn

    def counted(model: Any, batch: Any) -> Loss | Tensor:
        result = loss_fn(model, batch)
        node: Any = getattr(result, "grad_fn", None)
        if getattr(node, "_saved_reduction", None) != _MEAN or not hasattr(
            node, "_saved_total_weight"
        ):
            return result
        assert isinstance(result, Tensor)
        count = node._saved_total_weight.detach().float()
        return Loss(mean_to_total(result, count), count)

    return counted
