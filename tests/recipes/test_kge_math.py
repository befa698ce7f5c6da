"""The `kge` recipe's scores, losses and ranks, against naive versions of each."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from truestep.recipes.files import Table
from truestep.recipes.kge import losses
from truestep.recipes.kge.graph import Answers, Names, with_own_answer
from truestep.recipes.kge.model import Keci, Scores
from truestep.recipes.kge.ranking import ranking_loss
from truestep.recipes.kge.settings import ModelSettings

ENTITIES, RELATIONS = 11, 3
NAMES = Names(
    [
        Table(
            {
                "head": list(range(ENTITIES)),
                "relation": list(range(RELATIONS)),
                "tail": [],
            },
            [],
        )
    ]
)
FACTS = NAMES.both_ways(
    np.unique(
        np.random.default_rng(0).integers([ENTITIES, RELATIONS, ENTITIES], size=(60, 3)), axis=0
    )
)


def make(**settings):
    torch.manual_seed(0)
    return Keci(ModelSettings(**{"dim": 4, "init_std": 1} | settings), ENTITIES, RELATIONS)


def matrix(model, batch):
    queries, candidates, _ = model(batch)
    return queries @ candidates.T


def naive_score(head, relation, tail, p, q):
    """Multiply blade by blade, from the algebra's two rules alone."""
    blades = [(), *((i,) for i in range(p + q))]
    head, relation, tail = (
        dict(zip(blades, vector.chunk(len(blades)), strict=True))
        for vector in (head, relation, tail)
    )
    score = 0
    for left, right in itertools.product(blades, blades):
        word, sign = left + right, 1
        if len(word) == 2 and word[0] == word[1]:
            word, sign = (), 1 if word[0] < p else -1
        elif len(word) == 2 and word[0] > word[1]:
            word, sign = word[::-1], -1
        score += (sign * head[left] * relation[right] * tail.get(word, 1)).sum()
    return score


@pytest.mark.parametrize(("p", "q"), [(0, 0), (0, 1), (1, 0), (1, 1), (0, 3), (2, 2)])
def test_keci_is_the_clifford_product_for_tails_and_for_heads(p, q):
    model = make(name="keci", p=p, q=q, dim=2 * (1 + p + q), reciprocal=False)
    entities, relations = model.entities.weight, model.relations.weight
    tails, heads = matrix(model, with_own_answer(NAMES.both_ways(np.array([[4, 2, 7]]))))
    for other, vector in enumerate(entities):
        as_tail = naive_score(entities[4], relations[2], vector, p, q)
        as_head = naive_score(vector, relations[2], entities[7], p, q)
        torch.testing.assert_close((tails[other], heads[other]), (as_tail, as_head))


def test_complex_and_distmult_are_their_textbook_scores():
    batch = with_own_answer(FACTS)
    for name, view in [
        ("DistMult", lambda x: x),
        ("ComplEx", lambda x: torch.complex(*x.chunk(2, 1))),
    ]:
        model = make(name=name, n3=0.5)
        entities, relations = view(model.entities.weight), view(model.relations.weight)
        h, r, t = entities[batch.entities], relations[batch.relations], entities[batch.answers]
        torch.testing.assert_close(matrix(model, batch), ((h * r) @ entities.conj().T).real)
        cubes = sum(factor.abs().pow(3).sum() for factor in (h, r, t))
        torch.testing.assert_close(model(batch).penalty, 0.5 * cubes)


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(
    ("training", "kind"),
    [*itertools.product(["1vsAll", "KvsAll"], ["softmax", "binary"]), ("AllvsAll", "binary")],
)
def test_blocks_give_the_loss_and_gradient_of_dense_targets(monkeypatch, training, kind, smoothing):
    monkeypatch.setattr(losses, "CPU_BLOCK", 200)
    model = make(name="keci", p=1, q=2, training=training, loss=kind, label_smoothing=smoothing)
    if training == "1vsAll":
        batch = with_own_answer(FACTS)
        targets = F.one_hot(batch.answers, ENTITIES).float()
    else:
        answers = Answers(FACTS, NAMES)
        queries = answers.queries(unanswered=training == "AllvsAll")
        batch = answers(queries)
        cube = torch.zeros(ENTITIES, 2 * RELATIONS, ENTITIES)
        cube[tuple(FACTS.T)] = 1
        targets = cube[batch.entities, batch.relations]
        assert targets.sum() == len(FACTS)
        assert (len(queries) == cube[..., 0].numel()) == (training == "AllvsAll")
    scores = matrix(model, batch)
    if kind == "softmax":
        expected = F.cross_entropy(scores, F.normalize(targets, p=1), label_smoothing=smoothing)
    else:
        smoothed = targets * (1 - smoothing) + smoothing / ENTITIES
        expected = F.binary_cross_entropy_with_logits(scores, smoothed)

    loss = losses.CrossEntropy(model.settings)(model, batch)
    mean, weights = loss.total / loss.count, list(model.parameters())
    torch.testing.assert_close(mean, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, weights) for each in (mean, expected)))


@pytest.mark.parametrize("kind", ["softmax", "binary"])
def test_extreme_scores_give_the_exact_loss(kind):
    scores = torch.tensor([[-1e4], [-90], [0], [90], [1e4]])
    expected = scores.logsumexp(0)[0] if kind == "softmax" else F.softplus(scores).sum()
    found = losses.normaliser(torch.ones(1, 1), scores, softmax=kind == "softmax")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", ["softmax", "binary"])
def test_a_negative_is_never_the_answer(kind):
    batch = with_own_answer(np.array([[0, 0, 0], [0, 0, 1]]))
    model = lambda batch: Scores(torch.tensor([[2.0, -1], [-1, 2]]), torch.eye(2), 0.0)  # noqa: E731
    loss = losses.CrossEntropy(ModelSettings(training="NegSample", negatives=5, loss=kind))
    scores, targets = torch.tensor([2.0, *[-1] * 5]), torch.tensor([1.0, *[0] * 5])
    dense = F.cross_entropy if kind == "softmax" else F.binary_cross_entropy_with_logits
    torch.testing.assert_close(loss(model, batch).total, 2 * dense(scores, targets))


def rank_by_sorting(scores, target, known):
    rivals = [score for entity, score in enumerate(scores) if entity not in known]
    if math.isnan(scores[target]):
        return len(rivals) + 1
    ordered = sorted([math.inf if math.isnan(x) else x for x in (*rivals, scores[target])])[::-1]
    return np.mean([place for place, score in enumerate(ordered, 1) if score == scores[target]])


@pytest.mark.parametrize("values", [[0.0], [0.0, 1, 2], [0.0, 1, 2, 3, math.nan], [math.nan]])
def test_filtered_ranks_with_ties_and_nans(monkeypatch, values):
    monkeypatch.setattr(losses, "CPU_BLOCK", 200)
    scores = np.random.default_rng(1).choice(values, ENTITIES).tolist()
    factors = Scores(torch.ones(len(FACTS), 1), torch.tensor(scores)[:, None], 0.0)
    found = ranking_loss(lambda batch: factors, Answers(FACTS, NAMES)(FACTS))
    ranks = np.array(
        [
            rank_by_sorting(scores, answer, {a for *other, a in FACTS.tolist() if other == query})
            for *query, answer in FACTS.tolist()
        ]
    )
    expected = {"mrr": (1 / ranks).sum()} | {f"hits_at_{k}": (ranks <= k).sum() for k in (1, 3, 10)}
    assert {key: value.item() for key, value in found.metrics.items()} == pytest.approx(expected)


@pytest.mark.parametrize("training", ["1vsAll", "KvsAll", "NegSample"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_reads_nothing_back_from_the_device(device, training):
    model = make(training=training, n3=0.1, label_smoothing=0.1, reciprocal=False).to(device)
    batch = Answers(FACTS, NAMES)(FACTS) if training == "KvsAll" else with_own_answer(FACTS)
    batch = type(batch)(*(tensor.to(device) for tensor in batch))
    forbid_reads = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    forbid_reads("error")  # a meta tensor has no values, so there a read fails by itself
    try:
        losses.CrossEntropy(model.settings)(model, batch).total.backward()
    finally:
        forbid_reads("default")
    assert model.entities.weight.grad.device.type == device
