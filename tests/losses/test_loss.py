"""`Supervised` counts as its criterion does, and the chunked head equals torch's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from truestep.losses import cross_entropy

torch.manual_seed(0)
LOGITS, WEIGHTS = torch.randn(9, 4, 3), torch.tensor([0.1, 1.0, 2.0, 0.5])
CLASSES = torch.randint(4, (9, 3))
IGNORING = torch.where(torch.rand(9, 3) < 0.4, -100, CLASSES).index_fill(0, torch.tensor(0), -100)

CRITERIA = [
    (nn.CrossEntropyLoss(), IGNORING),
    (nn.CrossEntropyLoss(ignore_index=2), CLASSES),
    (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), IGNORING),
    (nn.CrossEntropyLoss(WEIGHTS), LOGITS.flip(0).softmax(1)),
    (nn.NLLLoss(WEIGHTS, ignore_index=1), CLASSES),
    (F.cross_entropy, IGNORING),
    (functools.partial(F.cross_entropy, weight=WEIGHTS, ignore_index=0), CLASSES),
    (nn.MSELoss(), LOGITS.flip(0)),
    (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), torch.rand(9, 4, 3)),
    (nn.KLDivLoss(reduction="batchmean"), LOGITS.flip(0).softmax(1)),
    (lambda outputs, targets: (outputs - targets).abs().mean(), LOGITS.flip(0)),
]


@pytest.mark.parametrize(("criterion", "targets"), CRITERIA)
def test_the_parts_of_a_batch_add_up_to_the_criterions_own_mean(criterion, targets):
    loss = ts.Supervised(criterion)
    pieces = zip(LOGITS.split([1, 3, 5]), targets.split([1, 3, 5]), strict=True)
    parts = [loss(nn.Identity(), piece) for piece in pieces]
    mean = sum(part.total for part in parts) / sum(part.count for part in parts)
    torch.testing.assert_close(mean, criterion(LOGITS, targets))


def test_supervised_takes_metrics():
    loss = ts.Supervised(F.cross_entropy, {"right": lambda x, y: (x.argmax(1) == y).sum()})
    assert loss(nn.Identity(), (torch.eye(3), torch.tensor([0, 1, 1]))).metrics == {"right": 2}


@pytest.mark.parametrize("rows", [0, 1, 11])
@pytest.mark.parametrize("half", [False, True])
def test_the_chunked_head_has_torchs_value_and_gradients(monkeypatch, rows, half):
    monkeypatch.setattr(cross_entropy, "_CHUNK_ON_CPU", 21)
    given = [torch.randn(shape, requires_grad=True) for shape in [(rows, 5), (7, 5), (7,)]]
    targets = torch.randint(7, (rows,))
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        ours = ts.linear_cross_entropy(given[0], given[1], targets, given[2])
        torchs = F.cross_entropy(F.linear(*given), targets, reduction="sum")
    results = [(total, torch.autograd.grad(total * 3, given)) for total in (ours, torchs)]
    torch.testing.assert_close(*results, **({"atol": 0.1, "rtol": 0.02} if half else {}))
