"""Validation's cadences, the score, early stopping and the best weights."""

import json
import math
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import truestep as ts
from tests import support
from tests.support import make_trainer, read_lines, saved_steps, stop_at, tagged


def steps_with(key, run_dir="run"):
    return [line["step"] for line in read_lines(run_dir) if key in line]


def scripted(scores, *callbacks, **options):
    """A trainer whose validation loss after step n is `scores[n - 1]`."""

    def loss(model, batch):
        return torch.tensor(float(scores[trainer.step - 1]))

    options["valid"] = {"every": 1, **options.get("valid", {})}
    options = {"max_steps": len(scores), "callbacks": callbacks, **options}
    trainer = make_trainer(valid_data=ts.Validation(tagged(3), loss=loss), **options)
    return trainer


@pytest.mark.parametrize(
    ("valid", "steps"),
    [
        ({}, [3, 6, 9, 10]),
        ({"every": 4}, [4, 8, 10]),
        ({"every": "2 epochs", "at_start": True}, [0, 6, 10]),
        ({"every": 2, "after": 5}, [6, 8, 10]),
        ({"every": 4, "after": "2 epochs"}, [8, 10]),
        ({"every": "1 hour"}, [10]),
        ({"every": "1e-9 seconds"}, [*range(1, 11)]),
    ],
)
def test_cadences(ranks, valid, steps):
    ranks(2, lambda: make_trainer(valid_data=tagged(4), valid=valid, max_steps=10).fit())
    assert steps_with("valid/loss") == steps


def test_named_sets_have_their_own_cadence_loss_and_cap():
    def count(model, batch):
        return ts.Loss(
            torch.tensor(0.0), 1, {"samples": (len(batch[0]), 1), "id": (batch[0].sum(), 1)}
        )

    count.perplexity = True
    far = ts.Validation(tagged(50), every=4, loss=count, max_batches=2)
    result = make_trainer(valid_data={"near": tagged(4), "far": far}, max_steps=9).fit()
    assert (steps_with("near/loss"), steps_with("far/samples")) == ([3, 6, 9], [4, 8, 9])
    assert result.metrics["far/id"] == tagged(50).tensors[0][:16].sum() / 2
    assert result.metrics["far/perplexity"] == 1


def test_the_score_may_be_the_mean_of_several_sets_and_maximised():
    sets = {"a": tagged(9, seed=1), "b": tagged(9, seed=2)}
    valid = {"score": ["a/accuracy", "b/accuracy"], "every": 1}
    trainer = make_trainer(valid_data=sets, valid=valid, checkpoint={"keep_best": 1}, max_steps=8)
    trainer.fit()
    lines = [line for line in read_lines() if "a/accuracy" in line]
    scores = [(line["a/accuracy"] + line["b/accuracy"]) / 2 for line in lines]
    assert trainer.early_stopping.best == max(scores) > min(scores)


@pytest.mark.parametrize("stop", [None, 1, 2, 3, 4, 5])
def test_patience_and_the_best_weights_carry_over_a_resume(ranks, stop):
    scores = [5, 3, 2.95, math.nan, 4, 1, 1]

    def run(*callbacks):
        valid = {"patience": 3, "min_delta": 0.1, "load_best": True}
        trainer = scripted(scores, *callbacks, valid=valid, test_data=tagged(7), shuffle=False)
        return trainer.fit(), trainer.model.state_dict()

    if stop:
        ranks(2, run, stop_at(stop))
    for result, weights in [*ranks(2, run), *ranks(2, run)]:
        assert (result.step, result.stopped, result.metrics["best/step"]) == (5, "patience", 3)
        assert result.metrics["valid/loss"] == pytest.approx(2.95)
        support.assert_close(
            weights, support.plain_loop(model := support.tagger(), tagged(21), 8, 3)
        )
        test = support.loss(model, tagged(7).tensors)
        assert result.metrics["test/loss"] == pytest.approx((test.total / test.count).item())
    assert json.loads(Path("run/summary.json").read_text())["metrics"] == result.metrics


def test_a_users_own_rule_stops_at_the_validation_that_meets_it(ranks):
    class GoodEnough(ts.Callback):
        def on_validation_end(self, trainer):
            if trainer.ranks.rank == 1 and trainer.score < 2:
                trainer.request_stop()

    results = ranks(2, lambda: scripted([5, 3, 1, 0], GoodEnough()).fit())
    assert [(result.step, result.stopped) for result in results] == [(3, "request")] * 2
    assert (steps_with("valid/loss"), saved_steps()) == ([1, 2, 3], [3])


def test_a_stop_request_validates_saves_and_returns():
    result = make_trainer(valid_data=tagged(4), max_steps=9, callbacks=[stop_at(2)]).fit()
    assert (result.step, saved_steps(), steps_with("valid/loss")) == (2, [2], [2])


def test_a_score_among_the_best_is_saved_off_the_cadence():
    scripted([5, 2, 4, 1, 3, 6], checkpoint={"keep_best": 2, "keep_last": 1}).fit()
    assert saved_steps() == [2, 4, 6]


def test_a_plateau_follows_the_score():
    def plateau(optimizer, _):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    scripted([3, 2, 2, 1, 1, 1], scheduler=plateau, log={"every": 1}).fit()
    rates = [line["train/lr"] for line in read_lines() if "train/lr" in line]
    assert rates == [0.01, 0.01, 0.01, 0.005, 0.005, 0.0025]


def test_a_signal_cuts_a_validation_short_and_the_resumed_run_begins_with_it(ranks):
    def run(name, signals=False):
        batches = []

        def loss(model, batch):
            batches.append(trainer.step)
            if signals and trainer.step == 6 and trainer.ranks.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return support.loss(model, batch)

        valid_data = ts.Validation(tagged(80), loss=loss)
        trainer = make_trainer(run_dir=name, valid_data=valid_data, max_steps=9)
        try:
            return trainer.fit().step
        except ts.Interrupted as stop:
            return stop.code, stop.step, batches.count(6)

    assert ranks(2, run, "run", signals=True) == [(128 + signal.SIGTERM, 6, 1)] * 2
    assert ranks(2, run, "run") == ranks(2, run, "unbroken")
    assert read_lines() == read_lines("unbroken")


def test_a_slip_in_the_validation_loses_no_work(ranks):
    def run(score):
        return make_trainer(valid_data=tagged(4), valid={"score": score}, max_steps=9).fit()

    with pytest.raises(ts.UsageError, match=r"'valid/acc'. Did you mean 'valid/accuracy'"):
        ranks(2, run, "acc")
    assert saved_steps() == [3]
    ranks(2, run, "accuracy")
    assert steps_with("valid/loss") == [3, 6, 9]


def test_best_weights_that_were_not_kept_are_an_error():
    scripted([3, 1, 2, 4], valid={"every": 1}).fit()
    with pytest.raises(ts.UsageError, match="which scored 1, were not kept"):
        ts.load_weights("run", "best")


def test_a_save_that_a_validation_asks_for_is_of_that_step():
    class Keep(ts.Callback):
        def on_validation_end(self, trainer):
            if trainer.step == 2:
                trainer.request_save()

    scripted([3, 1, 2, 4], Keep(), valid={"every": 1}).fit()
    assert saved_steps() == [2, 4]


def test_a_validation_longer_than_its_period_is_followed_by_training(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("truestep.cadence", "truestep.distributed.control"):
        monkeypatch.setattr(f"{module}.time", clock)

    def loss(model, batch):
        clock.now += 1 if model.training else 10
        return support.loss(model, batch)

    make_trainer(loss=loss, valid_data=tagged(20), valid={"every": "3 seconds"}, max_steps=9).fit()
    assert steps_with("valid/loss") == [3, 6, 9]


def test_the_best_weights_are_the_scored_average_even_at_the_last_step():
    options = {"valid_data": tagged(8), "valid": {"load_best": True}, "max_steps": 3}
    trainer = make_trainer(callbacks=[ts.EMA(0.9)], **options)
    assert trainer.evaluate(tagged(8))["loss"] > 0  # before there is an average
    trainer.fit()
    support.assert_identical(trainer.model.state_dict(), ts.load_weights("run", "best"))


def test_other_validation_data_is_refused_on_a_resume():
    make_trainer(valid_data={"a": tagged(8), "b": tagged(5)}, max_steps=3).fit()
    with pytest.raises(ts.UsageError, match="The a set has changed: 8 samples against 9"):
        make_trainer(valid_data={"a": tagged(9)}, max_steps=4).fit()
    with pytest.raises(ts.UsageError, match="was that of a, and is now that of b"):
        make_trainer(valid_data={"b": tagged(5), "a": tagged(8)}, max_steps=4).fit()
    assert make_trainer(valid_data={"a": tagged(8), "b": tagged(6)}, max_steps=4).fit().step == 4


def test_a_test_set_cannot_take_a_validation_sets_name():
    with pytest.raises(ts.UsageError, match="'news' names both"):
        make_trainer(valid_data={"news": tagged(8)}, test_data={"news": tagged(5)})


def test_the_trainers_collate_serves_all_data_that_brings_none():
    class Rows(list):
        @staticmethod
        def collate_fn(samples):
            tokens, labels = torch.utils.data.default_collate(samples)
            return tokens.flip(1), labels

    data = Rows(tagged(8))
    trainer = make_trainer(collate=data.collate_fn)
    total = support.loss(trainer.model, data.collate_fn(data))
    expected = pytest.approx((total.total / total.count).item())
    assert trainer.evaluate(data)["loss"] == expected
    assert trainer.evaluate(torch.utils.data.DataLoader(data, 4))["loss"] == expected
