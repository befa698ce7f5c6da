"""Computes filtered ranking metrics for evaluation, and the top-k answers for prediction."""

import math

import torch
from torch import Tensor, nn

import truestep as ts
from truestep.recipes.kge.graph import Batch
from truestep.recipes.kge.losses import blocks

HITS = (1, 3, 10)


def ranking_loss(model: nn.Module, batch: Batch) -> ts.Loss:
    """Compute MRR, Hits@k and softmax cross-entropy, ignoring each query's other known answers."""
    queries, candidates, _ = model(batch)
    ranks, losses = [], []
    for rows, _, scores in blocks(queries.float(), candidates.float(), whole_rows=True):
        here = (batch.rows >= rows.start) & (batch.rows < rows.stop)
        known = (batch.rows[here] - rows.start, batch.answers[here])
        right = scores.gather(1, batch.targets[rows, None])
        scores[known] = -math.inf
        ranks.append(_ranks(scores, right, known[0].bincount(minlength=len(scores))))
        losses.append(_cross_entropy(scores, right))
    rank = torch.cat(ranks)
    metrics = {"mrr": rank.reciprocal().sum()} | {f"hits_at_{k}": (rank <= k).sum() for k in HITS}
    return ts.Loss(torch.cat(losses).sum(), count=len(rank), metrics=metrics)


def best_answers(model: nn.Module, batch: Batch, top: int) -> dict[str, Tensor]:
    """The `top` entities of each query, their scores, and the score of the query's target."""
    queries, candidates, _ = model(batch)
    targets = batch.targets.clamp_min(0)[:, None]
    parts = [
        (*scores.topk(min(top, len(candidates))), scores.gather(1, targets[rows])[:, 0])
        for rows, _, scores in blocks(queries.float(), candidates.float(), whole_rows=True)
    ]
    scores, entities, targeted = map(torch.cat, zip(*parts, strict=True))
    return {"scores": scores, "entities": entities, "target": targeted}


def _ranks(scores: Tensor, right: Tensor, left_out: Tensor) -> Tensor:
    """Each correct answer's rank. A tied rival adds 0.5, and a rival with a NaN score adds 1."""
    rivals = scores.shape[1] - left_out
    # Count +1 for each entity that scores higher and -1 for each that scores lower. Filtered
    # entities score -inf and so count -1, which adding `left_out` cancels.
    balance = (scores - right).nan_to_num_(nan=1.0).sign_().sum(1) + left_out
    ahead = torch.where(right[:, 0].isfinite(), (rivals + balance) / 2, rivals)
    return 1 + ahead


def _cross_entropy(rivals: Tensor, right: Tensor) -> Tensor:
    return torch.logaddexp(rivals.logsumexp(1), right[:, 0]) - right[:, 0]
