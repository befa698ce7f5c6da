"""The contract between a loss function and the trainer: a sum, and a count of what was summed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from truestep.errors import UsageError

Number = Tensor | float
Metric = Number | tuple[Number, Number]


@dataclass(slots=True)
class Loss:
    """A micro-batch's loss, summed over its targets.

    A step minimizes sum(`total`) / sum(`count`), with both sums taken over all micro-batches and
    ranks. If every count is 0, the total is not divided, so use `count=0` for a summed loss.

    A metric is a sum over the same targets, or a `(sum, count)` pair. During evaluation,
    `outputs` are passed to the `update` of each metric of the `Validation`.
    """

    total: Tensor
    count: Number
    metrics: Mapping[str, Metric] | None = None
    outputs: tuple[Any, ...] | None = None

    def detached(self) -> "Loss":
        """A copy without the autograd graph and the outputs, so that their memory is freed."""
        metrics = self.metrics and {name: _metric(name, m) for name, m in self.metrics.items()}
        return Loss(self.total.detach(), self.count, metrics)


LossFunction = Callable[[Any, Any], Loss | Tensor]


def without_outputs(function: LossFunction) -> LossFunction:
    """Wrap a loss to drop its `outputs` in training, so that `torch.compile` can skip them."""

    def loss(*arguments: Any) -> Loss | Tensor:
        result = function(*arguments)
        if isinstance(result, Loss) and torch.is_grad_enabled():
            return Loss(result.total, result.count, result.metrics)
        return result

    # Give each wrapper its own code object, since Dynamo's recompile limit is per code object.
    loss.__code__ = loss.__code__.replace()
    loss.perplexity = getattr(function, "perplexity", False)  # type: ignore[attr-defined]
    return loss


def as_loss(result: object, samples: int) -> Loss:
    """Validate a loss function's result. A bare scalar counts as a mean over the samples."""
    if isinstance(result, Loss):
        result.total = _total(result.total)
        result.count = _number("Loss.count", result.count)
        return result
    return Loss(_total(result) * samples, samples)


def _total(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise UsageError(
            "The loss must be a scalar tensor or ts.Loss(total, count), "
            f"not {type(value).__name__}. Return the tensor itself, without .item()."
        )
    if value.ndim:
        value = _squeezed("The loss", value)
    return value if value.dtype in (torch.float32, torch.float64) else value.float()


def _number(what: str, value: Any) -> Number:
    if isinstance(value, Tensor):
        value = _squeezed(what, value) if value.ndim else value
        return value.detach() if value.requires_grad else value  # type: ignore[no-any-return]
    if type(value) is int or isinstance(value, Real):
        return float(value)
    raise UsageError(f"{what} must be a number or a scalar tensor, not {type(value).__name__}.")


def _squeezed(what: str, value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise UsageError(
            f"{what} must be a scalar, but has shape {tuple(value.shape)}. Sum it over the targets."
        )
    return value.reshape(())


def _metric(name: str, value: Metric) -> Metric:
    what = f"The metric {name!r}"
    if name == "loss":
        raise UsageError(f"{what} would hide the loss itself. Give it another name.")
    if isinstance(value, tuple) and len(value) == 2:
        return _number(what, value[0]), _number(what, value[1])
    return _number(what, value)
