"""`verify` passes a sound loss, and names what is wrong with the others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from tests import support
from tests.support import make_trainer, tagged, tagger


def with_batch_norm():
    return tagger(dropout=0.3).insert(1, nn.BatchNorm1d(support.LENGTH))


@pytest.mark.parametrize(("world", "micro_batch_size"), [(1, None), (1, 3), (3, None), (2, 1)])
def test_a_sum_over_samples_passes_and_nothing_changes(ranks, world, micro_batch_size):
    def run():
        trainer = make_trainer(tagger(dropout=0.3), micro_batch_size=micro_batch_size)
        verdict = trainer.verify()
        assert trainer.model.training
        assert all(parameter.grad is None for parameter in trainer.model.parameters())
        return verdict, trainer.model.state_dict()

    for verdict, weights in ranks(world, run):
        assert verdict.ok
        assert verdict.error < 1e-5
        support.assert_identical(weights, tagger().state_dict())


def mean_over_tokens(model, batch):
    labels = batch[1].clone()
    labels[:, 0] = 1
    return F.cross_entropy(model(batch[0]).flatten(0, 1), labels.flatten())


def counts_micro_batches(model, batch):
    return ts.Loss(support.loss(model, batch).total, 1)


def noisy(model, batch):
    return support.criterion(model(batch[0]) * torch.rand(()), batch[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": mean_over_tokens}, "not a sum over samples"),
        ({"loss": counts_micro_batches}, "counts add up to 2, but the whole batch counts 1"),
        ({"loss": noisy}, "draws random numbers"),
        ({"model": with_batch_norm(), "parallel": {"sync_batch_norm": False}}, "BatchNorm"),
    ],
)
def test_the_likely_fault_is_named(ranks, options, cause):
    for verdict in ranks(2, lambda: make_trainer(data=tagged(8), **options).verify(strict=False)):
        assert not verdict
        assert cause in str(verdict)
    with pytest.raises(ts.UsageError, match=cause):
        make_trainer(data=tagged(8), **options).verify()


def test_synchronised_batch_norm_passes(ranks):
    parallel = {"sync_batch_norm": True}
    assert all(ranks(3, lambda: make_trainer(with_batch_norm(), parallel=parallel).verify()))


@pytest.mark.parametrize("looks_back", [False, True])
def test_a_model_that_ignores_where_packed_samples_start_is_caught(looks_back):
    def loss(model, batch):
        hidden = model[0](batch["input_ids"])
        logits = model[1](hidden.cumsum(1) if looks_back else hidden)
        return support.criterion(logits[:, :-1], batch["labels"][:, 1:])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    data = [{"input_ids": torch.randint(7, (length,))} for length in (20, 3, 3, 4, 20, 2, 5, 3)]
    trainer = make_trainer(model, data, loss=loss, collate=ts.TokenCollator(pack=True))
    verdict = trainer.verify(strict=False)
    assert verdict.ok != looks_back
    assert ("Packed samples" in str(verdict)) == looks_back
