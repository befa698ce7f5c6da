"""Synchronised BatchNorm that works on any device, and with different batch sizes per rank.

A layer keeps its class and its own `forward`, and only its call of `F.batch_norm` is replaced. So
subclasses work too, and outside the engine's calls the model is unchanged.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.distributed import collectives
from truestep.distributed.order_check import FINISHED, check_order, report_failure
from truestep.errors import UsageError
from truestep.utils.torch_compat import BatchNorm, assert_async, disable_dynamo

_REDUCTIONS = {"sum", "mean", "var", "std", "var_mean", "std_mean", "batch_norm"}
_ADVICE = (
    "BatchNorm shares its statistics, so all ranks must run the same layers in the same order. "
    "Run each for every batch, or set parallel.sync_batch_norm=False."
)
# Run `check_order` only on the first micro-batches: it names the mismatched layer, but doubles a
# layer's cost. Later, the cheaper `_check_same_layer` still raises on a mismatch.
_CHECKED_MICRO_BATCHES = 50
_synchronized: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm)


def uses_batch_statistics(layer: nn.Module) -> bool:
    return layer.training or layer.running_mean is None


def is_synchronized(module: nn.Module) -> bool:
    """Whether the most recently built engine synchronises this layer across ranks."""
    return module in _synchronized


class BatchNormSynchronizer:
    """Synchronises all of a model's BatchNorm layers, or only its `nn.SyncBatchNorm` ones."""

    def __init__(self, model: nn.Module, all_layers: bool) -> None:
        kind = BatchNorm if all_layers else nn.SyncBatchNorm
        layers = {x: name for name, x in model.named_modules() if isinstance(x, kind)}
        self.layers, self._names, self._calls = list(layers), list(layers.values()), 0
        _synchronized.difference_update(model.modules())
        _synchronized.update(layers)
        self._patches: list[Any] = []
        for index, layer in enumerate(layers):
            mode = functools.partial(self._mode, index)
            forward = functools.partial(_forward, layer, mode, vars(layer).get("forward"))
            self._patches.append(patch.object(layer, "forward", forward))
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
            # Bypass `nn.SyncBatchNorm.forward`, which needs a GPU, counts padding samples, and
            # ignores the data-parallel group.
            self._patches.append(patch.object(nn.SyncBatchNorm, "forward", BatchNorm.forward))

    def enable(self) -> None:
        for each in self._patches:
            each.start()

    def disable(self) -> None:
        for each in self._patches:
            each.stop()

    def call(self, fn: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
        """`fn(model, batch)`, and then a check that no other rank has a layer left to run."""
        if not any(map(uses_batch_statistics, self.layers)):
            return fn(model, batch)
        self._calls += 1
        if self._calls > _CHECKED_MICRO_BATCHES:
            return fn(model, batch)
        try:
            result = fn(model, batch)
            check_order(collectives.batch_group(), FINISHED, _ADVICE)
        except Exception:
            report_failure(collectives.batch_group())
            raise
        return result

    def _mode(self, index: int) -> "_ReplaceBatchNorm":
        return _ReplaceBatchNorm(index, self._names[index], self._calls <= _CHECKED_MICRO_BATCHES)


def _forward(
    layer: Any, make_mode: Any, forward: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    forward = forward or functools.partial(type(layer).forward, layer)
    if uses_batch_statistics(layer):
        return _forward_on_all_ranks(layer, make_mode, forward, args, kwargs)
    return forward(*args, **kwargs)


@disable_dynamo
def _forward_on_all_ranks(
    layer: nn.Module, make_mode: Any, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if collectives.batch_group().size == 1:
        return forward(*args, **kwargs)
    with make_mode() as mode:
        output = forward(*args, **kwargs)
    if mode.saw_reduction and not mode.saw_batch_norm:
        raise UsageError(
            f"{type(layer).__name__} computes its statistics without F.batch_norm, so they cannot "
            "be taken over all ranks. Call F.batch_norm, or set parallel.sync_batch_norm=False."
        )
    return output


class _ReplaceBatchNorm(TorchFunctionMode):
    def __init__(self, index: int, name: str, checks_order: bool) -> None:
        super().__init__()
        self._index, self._name, self._checks_order = index, name, checks_order
        self.saw_batch_norm = self.saw_reduction = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm:
            self.saw_batch_norm = True
            if kwargs["training"]:
                if self._checks_order:
                    check_order(collectives.batch_group(), f"runs {self._name}", _ADVICE)
                return _batch_norm(self._index, *args, **kwargs)
        elif func.__name__ in _REDUCTIONS:
            self.saw_reduction = True
        return func(*args, **kwargs)


def _batch_norm(
    layer_index: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` in training mode, with the statistics of all ranks' samples."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, variance = _statistics(values, layer_index)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            # Skip the update with fewer than two values, since the variance is then undefined.
            rate = torch.where(count > 1, momentum, count.new_zeros(()))
            unbiased = variance * count / (count - 1).clamp(min=1)
            running_mean += rate * (mean - running_mean)
            running_var += rate * (unbiased - running_var)

    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    by_channel = (-1, *[1] * (input.dim() - 2))
    return torch.addcmul(shift.view(by_channel), input, scale.view(by_channel)).to(input.dtype)


def _statistics(values: Tensor, layer_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """The number of values in a channel, and each channel's mean and biased variance."""
    group, other_dims = collectives.batch_group(), [0, *range(2, values.dim())]
    local_count = values.numel() // values.shape[1]
    if local_count:
        variance, mean = torch.var_mean(values, other_dims, correction=0)
    else:
        variance = mean = values.sum(other_dims)  # zeros that keep this rank in the backward pass
    count = torch.full_like(mean, 0 if collectives.is_padding() else local_count)
    row = torch.stack([count, mean, variance, torch.full_like(mean, layer_index)])[None]
    rows = collectives.gather_rows(row, [1] * group.size, group)
    counts, means, variances, layer_indices = rows.unbind(1)
    _check_same_layer((layer_indices == layer_index).all())

    counts = counts.detach()
    total = counts.sum(0)
    # If every rank has only padding, weight the ranks equally so that the activations stay finite.
    shares = torch.where(total > 0, counts / total, 1 / group.size)
    mean = (shares * means).sum(0)
    return total[0], mean, (shares * (variances + (means - mean) ** 2)).sum(0)


def _check_same_layer(is_same: Tensor) -> None:
    message = f"The ranks ran different layers, but {_ADVICE}"
    if not is_same.is_cpu:
        assert_async(is_same, message)  # avoids a device sync at every layer
    elif not is_same:
        raise UsageError(message)
