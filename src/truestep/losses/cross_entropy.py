"""A linear head and its cross-entropy in one operation, which never holds all the logits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The number of logits in a chunk. It is large enough to keep the matrix products efficient.
_CHUNK_ON_CPU = 2**25
_CHUNK_ON_ACCELERATOR = 2**28
# The fast 16-bit matrix kernels need the vocabulary to be padded to a multiple of this.
_ALIGNMENT = 64


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="sum")`, in chunks.

    `hidden` must have one row per target. Remove ignored positions first: there is no
    `ignore_index`.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        total: Tensor = _LinearCrossEntropy.apply(  # type: ignore[no-untyped-call]
            hidden, weight, bias, targets, dtype, torch.is_grad_enabled()
        )
    return total


def _overflow_scale(inputs: Tensor) -> Tensor:
    """A power-of-two scale for each column, so that sums over the rows cannot overflow fp16.

    The weight's gradient is such a sum, and it is computed before any loss scale is applied.
    """
    largest_sum = inputs.abs().sum(0, dtype=torch.float32)
    return torch.exp2(torch.log2(2**15 / largest_sum).floor().clamp(max=0))


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients during the forward pass, so that no logits are kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        needs_grad: bool,
    ) -> Tensor:
        sum_dtype = torch.promote_types(weight.dtype, torch.float32)
        grad_hidden = grad_weight = grad_bias = None
        if needs_grad and ctx.needs_input_grad[0]:
            grad_hidden = torch.zeros_like(hidden, dtype=sum_dtype)
        if needs_grad and ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=sum_dtype)
        if needs_grad and bias is not None and ctx.needs_input_grad[2]:
            grad_bias = torch.zeros_like(bias, dtype=sum_dtype)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        classes = len(weight)
        if dtype != sum_dtype and (extra := -classes % _ALIGNMENT):
            bias = weight.new_zeros(classes) if bias is None else bias
            # A bias of -inf gives the padding classes zero probability.
            bias = F.pad(bias, (0, extra), value=-math.inf)
            weight = F.pad(weight, (0, 0, 0, extra))
        total = hidden.new_zeros((), dtype=sum_dtype)
        rows = max(1, (_CHUNK_ON_CPU if hidden.is_cpu else _CHUNK_ON_ACCELERATOR) // len(weight))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs, chunk_targets = hidden[chunk], targets[chunk, None]
            logits = F.linear(inputs, weight, bias)
            reused = logits if dtype == sum_dtype else None
            log_probs = torch.log_softmax(logits, 1, sum_dtype, out=reused)
            target_log_probs = log_probs.gather(1, chunk_targets)
            total -= target_log_probs.sum()
            if not needs_grad:
                continue
            # The gradient is softmax - one_hot. Write it over the logits to save memory.
            grad_logits = torch.exp(log_probs, out=logits)
            grad_logits.scatter_(1, chunk_targets, target_log_probs.expm1().to(dtype))
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None and dtype == sum_dtype:
                grad_weight.addmm_(grad_logits.T, inputs)
            elif grad_weight is not None and dtype == torch.float16:
                scale = _overflow_scale(inputs)
                grad_weight.addcdiv_((grad_logits.T @ (inputs * scale).half())[:classes], scale)
            elif grad_weight is not None:
                grad_weight += (grad_logits.T @ inputs)[:classes]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=sum_dtype)[:classes]
        ctx.gradients = (grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        # Drop this reference, so that autograd can take over the gradients without copying them.
        del ctx.gradients
        return *(None if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None
