"""The loss of `(inputs, targets)` batches, counted as torch's own criteria count."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.errors import UsageError
from truestep.losses.contract import Loss, Metric, Number, as_loss


class Supervised:
    """The loss of `(inputs, targets)` batches: `criterion(model(inputs), targets)`.

    torch's own criteria are counted as they count, `ignore_index` and class weights included.
    Any other may return a `Loss`, or a mean over the samples. Each of `metrics` is a function of
    outputs and targets that returns a sum or a `(sum, count)` pair.
    """

    def __init__(
        self,
        criterion: Callable[[Any, Any], Loss | Tensor],
        metrics: Mapping[str, Callable[[Any, Any], Metric]] | None = None,
    ) -> None:
        if isinstance(criterion, type):
            raise UsageError(f"Supervised needs a criterion, not a class: {criterion.__name__}().")
        self._metrics = dict(metrics or {})
        self.criterion: Any = _as_module(criterion)
        self._is_torchs = getattr(type(self.criterion), "forward", None) in _TORCH_FORWARDS
        if self._is_torchs and self.criterion.reduction == "none":
            raise UsageError("The loss must be a scalar, but its reduction is 'none'.")

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        inputs, targets = self.split(batch)
        return self.compare(model(inputs), targets)

    @staticmethod
    def split(batch: Any) -> tuple[Any, Any]:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise UsageError(
                f"Supervised needs (inputs, targets) batches, not a {type(batch).__name__}{size}. "
                "For other batches, write a function loss(model, batch)."
            )
        return batch[0], batch[1]

    def compare(self, outputs: Any, targets: Any) -> Loss:
        criterion = self.criterion
        if not self._is_torchs:
            result = criterion(outputs, targets)
            loss = as_loss(result, 0 if isinstance(result, Loss) else _rows(targets))
        elif isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            total = type(criterion).forward(_WithReduction(criterion, "sum"), outputs, targets)
            loss = Loss(total, self._class_count(targets))
        else:
            each = type(criterion).forward(_WithReduction(criterion, "none"), outputs, targets)
            count = len(each) if criterion.reduction == "batchmean" else each.numel()
            loss = Loss(each.sum(dtype=_wide(each)), count)
        if self._metrics:
            measured = {name: metric(outputs, targets) for name, metric in self._metrics.items()}
            loss.metrics = {**(loss.metrics or {}), **measured}
        if loss.outputs is None:
            loss.outputs = (outputs, targets)
        return loss

    def _class_count(self, targets: Tensor) -> Number:
        if targets.is_floating_point():  # probabilities, which the mean does not weight
            return targets.numel() // targets.shape[min(1, targets.ndim - 1)]
        counted: Tensor = targets != self.criterion.ignore_index
        if self.criterion.weight is None:
            return counted.count_nonzero()
        weights: Tensor = self.criterion.weight[targets * counted] * counted
        return weights.sum()


class _WithReduction:
    """Stands in for a criterion as `self` in its `forward`, so that the user's is not changed."""

    def __init__(self, criterion: nn.Module, reduction: str) -> None:
        self._criterion, self.reduction = criterion, reduction

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criterion, name)


_MODULES: dict[Any, type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.kl_div: nn.KLDivLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.soft_margin_loss: nn.SoftMarginLoss,
    F.multilabel_soft_margin_loss: nn.MultiLabelSoftMarginLoss,
    F.multi_margin_loss: nn.MultiMarginLoss,
}
_TORCH_FORWARDS = {module.forward for module in _MODULES.values()}


def is_criterion(loss: object) -> bool:
    """Whether this takes outputs and targets, where a model and a batch are needed."""
    return isinstance(_as_module(loss), nn.modules.loss._Loss)


def _as_module(criterion: Any) -> Any:
    """The module of one of torch's loss functions, whose settings can be read."""
    function, options = criterion, {}
    if isinstance(criterion, functools.partial) and not criterion.args:
        function, options = criterion.func, criterion.keywords
    for known, module in _MODULES.items():
        if function is known:
            return module(**options)
    return criterion


def _wide(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def _rows(targets: Any) -> int:
    while isinstance(targets, Mapping | tuple | list) and targets:
        first = next(iter(targets.values() if isinstance(targets, Mapping) else targets))
        if not isinstance(first, Tensor | Mapping):
            break
        targets = first
    return len(targets)
