"""A linear head and its cross-entropy in one operation, which never holds all the logits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits in one chunk: enough rows to keep the matrix products efficient.
_CHUNK_ON_CPU = 2**25
_CHUNK_ON_ACCELERATOR = 2**28
# The fast 16-bit matrix kernels need such sizes, which a vocabulary of 50,257 is not.
_ALIGNMENT = 64


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="sum")`, in chunks.

    `hidden` has a row for each target. Leave out the rows that have none beforehand.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        total: Tensor = _LinearCrossEntropy.apply(  # type: ignore[no-untyped-call]
            hidden, weight, bias, targets, dtype, torch.is_grad_enabled()
        )
    return total


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        learning: bool,
    ) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(tensor, dtype=wide) if learning and needed and tensor is not None
            else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )  # fmt: skip
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias, classes = None if bias is None else bias.to(dtype), len(weight)
        if dtype != wide and (extra := -classes % _ALIGNMENT):
            bias = F.pad(
                weight.new_zeros(classes) if bias is None else bias, (0, extra), value=-math.inf
            )
            weight = F.pad(weight, (0, 0, 0, extra))
        total = hidden.new_zeros((), dtype=wide)
        rows = max(1, (_CHUNK_ON_CPU if hidden.is_cpu else _CHUNK_ON_ACCELERATOR) // len(weight))
        for start in range(0, len(hidden), rows):
            inputs, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            logits = F.linear(inputs, weight, bias)
            reused = logits if dtype == wide else None
            scores = torch.log_softmax(logits, 1, wide, out=reused)
            picked = scores.gather(1, wanted)
            total -= picked.sum()
            if not learning:
                continue
            slope = torch.exp(scores, out=logits).scatter_(1, wanted, picked.expm1().to(dtype))
            if of_hidden is not None:
                of_hidden[start : start + rows] = slope @ weight
            if of_weight is not None and dtype == wide:
                of_weight.addmm_(slope.T, inputs)
            elif of_weight is not None:
                of_weight += (slope.T @ inputs)[:classes]
            if of_bias is not None:
                of_bias += slope.sum(0, dtype=wide)[:classes]
        ctx.gradients = (of_hidden, of_weight, of_bias)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # so that autograd can keep them without a copy
        return *(None if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None
