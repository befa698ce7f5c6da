"""Cross-entropy over all entities, without materialising the full score or target matrix.

Softmax and binary cross-entropy both equal `normaliser(scores) - sum(targets * scores)`. The
second term needs only the answers' scores. The first needs no targets, and is computed in blocks.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import truestep as ts
from truestep.recipes.kge.graph import Batch
from truestep.recipes.kge.model import Scores, shares
from truestep.recipes.kge.settings import ModelSettings

# The number of scores in a block. A CPU block fits in cache, and a GPU block keeps the GPU busy.
CPU_BLOCK = 2**18
GPU_BLOCK = 2**26
# Clamp exponents to this minimum, since smaller results are negligible and denormals are slow.
_MIN_EXPONENT = -50.0


class CrossEntropy:
    """The training loss, averaged over queries. The binary loss also averages over candidates."""

    def __init__(self, settings: ModelSettings) -> None:
        self._softmax = settings.loss == "softmax"
        self._smoothing = settings.label_smoothing
        self._negatives = settings.negatives if settings.training == "negsample" else 0

    def __call__(self, model: nn.Module, batch: Batch) -> ts.Loss:
        scores: Scores = model(batch)
        queries, candidates = scores.queries.float(), scores.candidates.float()
        if self._negatives:
            total = self._against_negatives(queries, candidates, batch)
        else:
            total = self._against_all(queries, candidates, batch)
        return ts.Loss(total + scores.penalty, count=len(queries))

    def _against_all(self, queries: Tensor, candidates: Tensor, batch: Batch) -> Tensor:
        # Index with F.embedding, since plain indexing has a non-deterministic backward pass.
        right = (F.embedding(batch.rows, queries) * F.embedding(batch.answers, candidates)).sum(1)
        targeted = (right * shares(batch) if self._softmax else right).sum()
        if self._smoothing:
            uniform = (queries.sum(0) * candidates.mean(0)).sum()
            targeted = targeted.lerp(uniform, self._smoothing)
        total = normaliser(queries, candidates, softmax=self._softmax) - targeted
        return total if self._softmax else total / len(candidates)

    def _against_negatives(self, queries: Tensor, candidates: Tensor, batch: Batch) -> Tensor:
        shape = (len(queries), self._negatives)
        drawn = torch.randint(len(candidates) - 1, shape, device=queries.device)
        answers = batch.answers[:, None]
        negatives = torch.where(drawn >= answers, drawn + 1, drawn)  # Skip over the answer's id.
        chosen = torch.cat([answers, negatives], dim=1)
        scores = (F.embedding(chosen, candidates) * queries[:, None]).sum(2)
        targeted = scores[:, 0].lerp(scores.mean(1), self._smoothing).sum()
        if self._softmax:
            return scores.logsumexp(1).sum() - targeted
        return (F.softplus(scores).sum() - targeted) / scores.shape[1]


def normaliser(queries: Tensor, candidates: Tensor, *, softmax: bool) -> Tensor:
    """With `scores = queries @ candidates.T`, compute `scores.logsumexp(1).sum()` in blocks.

    If `softmax` is False, compute `softplus(scores).sum()` instead.
    """
    return _Normaliser.apply(queries, candidates, softmax)  # type: ignore[no-any-return, no-untyped-call]


def blocks(
    queries: Tensor, candidates: Tensor, *, whole_rows: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the score matrix in blocks of (rows, columns, scores). All blocks reuse one buffer."""
    count, entities = len(queries), len(candidates)
    if queries.device.type != "cpu":
        height, width = max(1, GPU_BLOCK // entities), entities
    elif whole_rows:
        # Give each block enough rows to amortise reading all the candidates.
        height, width = max(32, min(queries.shape[1], 256), CPU_BLOCK // entities), entities
    else:
        height = min(count, 256)
        width = min(entities, max(1, CPU_BLOCK // height))
    memory = queries.new_empty(min(height, count) * width)
    for left in range(0, entities, width):
        for top in range(0, count, height):
            rows, columns = slice(top, top + height), slice(left, left + width)
            some, others = queries[rows], candidates[columns]
            scores = memory[: len(some) * len(others)].view(len(some), len(others))
            yield rows, columns, torch.mm(some, others.T, out=scores)


class _Normaliser(torch.autograd.Function):
    """Computes the gradients during the forward pass, so that no score is kept or recomputed."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, softmax: bool) -> Tensor:
        grad_queries, grad_candidates = torch.zeros_like(queries), torch.zeros_like(candidates)
        totals = []
        for rows, columns, scores in blocks(queries, candidates, whole_rows=softmax):
            totals.append(_to_softmax(scores) if softmax else _to_sigmoid(scores))
            grad_queries[rows].addmm_(scores, candidates[columns])
            grad_candidates[columns].addmm_(scores.T, queries[rows])
        ctx.save_for_backward(grad_queries, grad_candidates)
        return torch.stack(totals).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_queries, grad_candidates = ctx.saved_tensors
        return grad_queries * gradient, grad_candidates * gradient, None


def _to_softmax(scores: Tensor) -> Tensor:
    """Overwrite the scores with their softmax, and return the sum of the rows' logsumexp."""
    largest = scores.amax(1, keepdim=True)
    sums = scores.sub_(largest).clamp_min_(_MIN_EXPONENT).exp_().sum(1, keepdim=True)
    scores.mul_(sums.reciprocal())
    return (largest + sums.log()).sum()


def _to_sigmoid(scores: Tensor) -> Tensor:
    """Overwrite the scores with their sigmoid, and return the sum of their softplus."""
    before = scores.clamp_min(_MIN_EXPONENT)
    torch.sigmoid(before, out=scores)
    # Compute softplus as x - log(sigmoid(x)), which is accurate to 1e-6. torch's softplus kernel
    # would take longer than the block's three matmuls together.
    return before.sub_(scores.log()).sum()
