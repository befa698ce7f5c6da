"""Keci: embeddings in the Clifford algebra Cl(p, q). DistMult is Cl(0, 0), and ComplEx Cl(0, 1).

An embedding has `1 + p + q` parts of equal width: a scalar part, then one for each generator
(basis vector). A triple's score is the Clifford product of head and relation, dotted with the tail.
That product also has bivector parts (products of two generators), where the tail is taken to be 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from truestep.recipes.kge.graph import Batch
from truestep.recipes.kge.settings import ModelSettings


class Scores(NamedTuple):
    """The score matrix `queries @ candidates.T`, kept as two factors since it is too large."""

    queries: Tensor
    candidates: Tensor
    penalty: Tensor | float


class Keci(nn.Module):
    def __init__(self, settings: ModelSettings, entities: int, relations: int) -> None:
        super().__init__()
        self.settings = settings
        self.relation_count = relations
        self.p, self.q = settings.signature
        self.entities = nn.Embedding(entities, settings.dim)
        self.relations = nn.Embedding(relations * (2 if settings.reciprocal else 1), settings.dim)
        for weight in self.parameters():
            nn.init.normal_(weight, std=settings.init_std)

    def forward(self, batch: Batch) -> Scores:
        settings = self.settings
        entities = self.entities(batch.entities)
        relations = self.relations(batch.relations % self.relations.num_embeddings)
        penalty = self._n3(entities, relations, batch) if self.training and settings.n3 else 0.0

        entities = self._parts(F.dropout(entities, settings.entity_dropout, self.training))
        relations = self._parts(F.dropout(relations, settings.relation_dropout, self.training))
        queries = self._for_tails(entities, relations)
        if not settings.reciprocal:
            inverse = batch.relations[:, None] >= self.relation_count
            queries = torch.where(inverse, self._for_heads(entities, relations), queries)

        candidates = F.dropout(self.entities.weight, settings.entity_dropout, self.training)
        if self._has_bivectors:
            candidates = F.pad(candidates, (0, 1), value=1.0)
        return Scores(queries, candidates, penalty)

    @property
    def _has_bivectors(self) -> bool:
        return self.p + self.q > 1

    def _parts(self, embeddings: Tensor) -> Tensor:
        return embeddings.view(len(embeddings), 1 + self.p + self.q, -1)

    def _for_tails(self, h: Tensor, r: Tensor) -> Tensor:
        """The Clifford product `h r`. Any bivector parts are summed into one extra last column."""
        scalar = h[:, 0] * r[:, 0] + (h[:, 1:] * self._signed(r[:, 1:])).sum(1)
        vector = h[:, :1] * r[:, 1:] + h[:, 1:] * r[:, :1]
        columns = [scalar, vector.flatten(1)]
        if self._has_bivectors:
            columns.append((h[:, 1:] * _wedge(r[:, 1:])).sum((1, 2))[:, None])
        return torch.cat(columns, dim=1)

    def _for_heads(self, t: Tensor, r: Tensor) -> Tensor:
        """The query vector for ranking heads. It gives a triple the same score as `_for_tails`."""
        scalar = (t * r).sum(1)
        vector = t[:, :1] * self._signed(r[:, 1:]) + t[:, 1:] * r[:, :1] + _wedge(r[:, 1:])
        return F.pad(torch.cat([scalar, vector.flatten(1)], dim=1), (0, int(self._has_bivectors)))

    def _signed(self, vector: Tensor) -> Tensor:
        """Multiply each part by its generator's square: +1 for the first `p`, -1 for the rest."""
        return torch.cat([vector[:, : self.p], -vector[:, self.p :]], dim=1)

    def _n3(self, entities: Tensor, relations: Tensor, batch: Batch) -> Tensor:
        """The N3 penalty: cubed moduli of each query's entity, relation and answers (averaged)."""
        own = self._cubes(entities).sum() + self._cubes(relations).sum()
        answers = (self._cubes(self.entities(batch.answers)) * shares(batch)).sum()
        return self.settings.n3 * (own + answers)

    def _cubes(self, embeddings: Tensor) -> Tensor:
        return self._parts(embeddings).square().sum(1).pow(1.5).sum(1)


def shares(batch: Batch) -> Tensor:
    """For each answer, one over the number of answers that its query has."""
    counts = torch.zeros_like(batch.entities).index_add_(0, batch.rows, torch.ones_like(batch.rows))
    return counts.reciprocal()[batch.rows]


def _wedge(vector: Tensor) -> Tensor:
    """For each generator, sum the parts after it and subtract the parts before it.

    These are the signs of the bivector terms, since `e_i e_j = -e_j e_i`.
    """
    return vector.sum(1, keepdim=True) - 2 * vector.cumsum(1) + vector
