"""BatchNorm over the samples of all data-parallel ranks, on any device and with uneven shares."""

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules.batchnorm import _BatchNorm

from truestep.distributed.collectives import context, gather_rows
from truestep.errors import UsageError


def convert_sync_batchnorm(model: nn.Module) -> None:
    """Make each BatchNorm layer a synchronised one, in place, with the same parameters."""
    plain = (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, _BatchNorm)}
    for name, layer in layers.items():
        if type(layer).forward not in plain:
            raise UsageError(
                f"sync_batch_norm cannot convert {name!r}: {type(layer).__name__} has a forward "
                "of its own. Build it around a plain BatchNorm layer."
            )
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise UsageError(
                f"sync_batch_norm cannot convert {name!r} while it is lazy. "
                "Run one batch through the model first."
            )
    for layer in layers.values():
        layer.__class__ = SyncBatchNorm


def is_synchronized(module: nn.Module) -> bool:
    return isinstance(module, SyncBatchNorm)


class SyncBatchNorm(_BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        if context.ranks.size == 1 or not (self.training or self.running_mean is None):
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(values)
        if self.training and self.track_running_stats:
            self._track(count, mean, variance)

        by_channel = (-1, *[1] * (input.dim() - 2))
        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        output = (values - mean.view(by_channel)) * scale.view(by_channel)
        if self.bias is not None:
            output = output + self.bias.view(by_channel)
        return output.to(input.dtype)

    @torch.no_grad()
    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        # Kept on the device. A variance needs two values, and fillers alone have none.
        counts = count > 1
        self.num_batches_tracked += counts
        momentum = (
            1 / self.num_batches_tracked.clamp(min=1) if self.momentum is None else self.momentum
        )
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, seen in ((self.running_mean, mean), (self.running_var, unbiased)):
            running += counts * momentum * (seen - running)


@_disable_dynamo
def _statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and biased variance over all ranks."""
    ranks, others = context.ranks, [0, *range(2, values.dim())]
    own = values.numel() // values.shape[1]
    if own:
        variance, mean = torch.var_mean(values, others, correction=0)
    else:
        variance = mean = values.sum(others)  # zeros that keep this rank in the backward pass
    count = torch.full_like(mean, 0 if context.is_padding else own)
    row = torch.stack([count, mean, variance])[None]
    counts, means, variances = gather_rows(row, [1] * ranks.size, ranks).unbind(1)

    total = counts.detach().sum(0)
    shares = counts.detach() / total.clamp(min=1)
    mean = (shares * means).sum(0)
    return total[0], mean, (shares * (variances + (means - mean) ** 2)).sum(0)
