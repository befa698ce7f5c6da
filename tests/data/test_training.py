"""The data layer through the trainer."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from tests.data.test_tokens import texts
from tests.support import (
    Augmented,
    assert_close,
    assert_identical,
    make_trainer,
    plain_loop,
    stop_at,
    tagged,
    tagger,
)


class Stream:
    def __init__(self, data, *bounds):
        self.data, self.indices = data, range(*bounds)

    def __iter__(self):
        return (self.data[index] for index in self.indices)


def weights_of(trainer):
    trainer.fit()
    return copy.deepcopy(trainer.model.state_dict())


def assert_resumes_at_every_step(data, steps=5, **options):
    def train(run_dir, *callbacks):
        settings = {"run_dir": run_dir, "max_steps": steps, "callbacks": callbacks, **options}
        return weights_of(make_trainer(tagger(dropout=0.2), data(), **settings))

    expected = train("unbroken")
    for step in range(1, steps):
        train("broken", stop_at(step))
    assert_identical(train("broken"), expected)


@pytest.mark.parametrize(
    ("data", "workers"),
    [
        (lambda: Augmented(19), 2),
        (lambda: Stream(Augmented(19), 19), 0),
        (lambda: Stream(Augmented(19), 19), 1),
        (lambda: ts.Mixture([Augmented(5), tagged(9)], [2, 1]), 0),
        (lambda: ts.Mixture([Augmented(5), Stream(Augmented(9), 9)], [1, 1]), 0),
    ],
    ids=["map-style", "stream", "stream in a worker", "mixture", "mixture with a stream"],
)
def test_a_run_resumes_bit_for_bit_at_every_step(data, workers):
    assert_resumes_at_every_step(data, num_workers=workers)


def test_uneven_shards_resume_bit_for_bit(ranks):
    def data():
        return ts.Sharded(Stream(Augmented(13), 2 + 9 * dist.get_rank()))

    ranks(2, assert_resumes_at_every_step, data)


def test_uneven_shards_give_the_gradient_and_the_score_of_all_their_samples(ranks):
    def train():
        own = ts.Sharded(Stream(tagged(7), *[(0, 1), (1, 7), (7, 7)][dist.get_rank()]))
        trainer = make_trainer(data=own, batch_size=18, micro_batch_size=2, max_epochs=3)
        return weights_of(trainer), trainer.evaluate(own), trainer.predict(own, lambda _, b: b[0])

    model = tagger()
    expected = plain_loop(model, tagged(7), 7, 3)
    score = make_trainer(model).evaluate(tagged(7))
    for weights, metrics, tokens in ranks(3, train):
        assert_close(weights, expected)
        assert metrics == pytest.approx(score)
        assert torch.equal(tokens, tagged(7).tensors[0])


def test_a_shared_stream_and_a_loader_train_as_a_plain_loop_does(ranks):
    def train():
        stream = make_trainer(data=Stream(tagged(17), 17), max_epochs=2, run_dir="stream")
        loader = make_trainer(data=DataLoader(tagged(17), 8), max_epochs=2, run_dir="loader")
        return weights_of(stream), weights_of(loader)

    for weights in itertools.chain(*ranks(2, train)):
        assert_close(weights, plain_loop(tagger(), tagged(17), 8, 6))


def bigrams():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))


def next_token_loss(model, batch):
    logits, labels = model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return ts.Loss(total, (labels != -100).sum())


def test_splitting_by_length_and_packing_change_neither_weights_nor_predictions(ranks):
    data = texts(25)

    def train(run_dir, collate):
        options = {"loss": next_token_loss, "collate": collate, "run_dir": run_dir}
        trainer = make_trainer(bigrams(), data, batch_size=12, max_epochs=2, **options)
        return weights_of(trainer), trainer.predict(data, lambda _, batch: batch["input_ids"][:, 0])

    expected, _ = train("padded", lambda samples: ts.TokenCollator(causal=True)(samples))
    for run_dir, options in [("cut", {"causal": True, "pass_cost": 2}), ("packed", {"pack": True})]:
        for weights, firsts in ranks(2, train, run_dir, ts.TokenCollator(**options)):
            assert_close(weights, expected)
            assert firsts.tolist() == [sample["input_ids"][0] for sample in data]


def test_a_scheduler_is_told_the_exact_steps_under_a_token_budget():
    options = {"loss": next_token_loss, "collate": ts.TokenCollator(causal=True)}
    trainer = make_trainer(bigrams(), texts(40), batch_tokens=60, max_epochs=3, **options)
    assert trainer.fit().step == trainer.total_steps > 3 * 5
