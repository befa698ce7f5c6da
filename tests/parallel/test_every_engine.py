"""One suite for all layouts. Each must give what a plain loop gives on one process."""

import math
import os
import signal

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import truestep as ts
from tests import support
from tests.parallel.layouts import BY_NAME, TOLERANCE, agree, every_layout, trainer_on
from tests.support import assert_close, assert_identical, plain_loop, tagged, tagger

POISON = -7


class Norms(ts.Callback):
    """Notes every parameter's norms before the first update."""

    def on_update_start(self, trainer):
        if trainer.step == 0:
            self.seen = {kind: trainer.engine.norms(kind) for kind in ("weights", "gradients")}


def train_and_score(parallel):
    norms = Norms()
    model = tagger(tied=True, frozen=True)
    options = {"scheduler": support.decay, "callbacks": [norms], "micro_batch_size": 2}
    trainer = trainer_on(parallel, model, max_steps=4, **options)
    trainer.verify()
    trainer.fit()
    data = tagged(101, seed=1)
    return trainer.evaluate(data), trainer.predict(data), norms.seen


@every_layout
def test_training_evaluation_and_prediction_match_a_plain_loop(ranks, layout):
    metrics, predictions, norms = agree(layout.run(ranks, train_and_score))

    model = tagger(tied=True, frozen=True)
    first = support.loss(model, tagged(21)[:10])
    (first.total / first.count).backward()
    named = dict(model.named_parameters())
    assert_close(norms["weights"], {name: p.norm() for name, p in named.items()}, TOLERANCE)
    gradients = {name: p.grad.norm() for name, p in named.items() if p.requires_grad}
    assert_close(norms["gradients"], gradients, TOLERANCE)

    expected = plain_loop(model, tagged(21), 10, 4, scheduler=support.decay, clip_norm=0.5)
    assert_close(ts.load_weights("run"), expected, TOLERANCE)

    tokens, labels = tagged(101, seed=1)[:]
    torch.testing.assert_close(predictions, model(tokens), atol=1e-4, rtol=0)
    whole = support.criterion(predictions, labels)
    assert metrics["loss"] == pytest.approx(float(whole.total / whole.count), rel=1e-6)
    assert metrics["accuracy"] == pytest.approx(float(whole.metrics["accuracy"] / whole.count))


def break_and_resume(parallel, last_rank):
    def trainer(run_dir, *callbacks):
        return trainer_on(
            parallel,
            tagger(dropout=0.2, tied=True),
            support.Augmented(21),
            run_dir=run_dir,
            scheduler=support.decay,
            valid_data=tagged(7, seed=1),
            callbacks=[ts.EMA(0.5), *callbacks],
            shuffle=True,
            max_steps=4,
        )

    unbroken = trainer("unbroken").fit()
    terminate = support.At(2, lambda _: os.kill(os.getpid(), signal.SIGTERM), last_rank)
    with pytest.raises(ts.Interrupted) as stop:
        trainer("broken", terminate).fit()
    assert stop.value.step in (2, 3)
    assert stop.value.step in support.saved_steps("broken")
    assert trainer("broken").fit().metrics["valid/loss"] == unbroken.metrics["valid/loss"]


@every_layout
def test_sigterm_on_one_rank_saves_and_the_run_resumes_bit_for_bit(ranks, layout):
    layout.run(ranks, break_and_resume, layout.size - 1)
    assert_identical(ts.load_weights("broken"), ts.load_weights("unbroken"))


def poisoned_criterion(logits, labels):
    spoiled = logits * torch.where((labels == POISON).any(), math.nan, 1.0)
    return support.criterion(spoiled, labels.where(labels != POISON, 0))


def train_through_a_nan(parallel):
    tokens, labels = tagged(30)[:]
    labels[17, 0] = POISON
    data, loss = TensorDataset(tokens, labels), ts.Supervised(poisoned_criterion)
    return trainer_on(parallel, data=data, loss=loss, max_steps=3).fit().metrics


@every_layout
def test_a_nan_in_one_micro_batch_skips_the_update_on_every_rank(ranks, layout):
    metrics = layout.run(ranks, train_through_a_nan)[0]
    assert metrics["train/skipped_steps"] == 1
    clean = TensorDataset(*Subset(tagged(30), [*range(10), *range(20, 30)])[:])
    expected = plain_loop(tagger(), clean, 10, 2, clip_norm=0.5)
    assert_close(ts.load_weights("run"), expected, TOLERANCE)


def start_from_the_meta_device(parallel):
    """One step on a new model, and the next on another that loads the first's checkpoint."""
    for steps in (1, 2):
        with torch.device("meta"):
            model = tagger(tied=True)
        trainer_on(parallel, model, max_steps=steps).fit()


@every_layout
def test_a_meta_model_starts_and_resumes_with_the_same_weights(ranks, layout):
    layout.run(ranks, start_from_the_meta_device)
    with torch.device("meta"):
        model = tagger(tied=True)
    expected = plain_loop(trainer_on({}, model).model, tagged(21), 10, 2, clip_norm=0.5)
    assert_close(ts.load_weights("run"), expected, TOLERANCE)


def train_until(parallel, step):
    model, stop = tagger(tied=True, frozen=True), support.stop_at(step)
    options = {"scheduler": support.decay, "callbacks": [stop], "max_steps": 2 * len(JOURNEY)}
    return trainer_on(parallel, model, **options).fit().step


JOURNEY = ["single", "fsdp", "zero3", "pipeline", "deepspeed-pipeline", "tensor", "zero1", "ddp"]


def test_one_run_moves_through_every_engine(ranks):
    for leg, name in enumerate(JOURNEY, start=1):
        if (layout := BY_NAME[name]).installed:
            assert layout.run(ranks, train_until, 2 * leg)[0] == 2 * leg
    model, steps = tagger(tied=True, frozen=True), 2 * len(JOURNEY)
    expected = plain_loop(model, tagged(21), 10, steps, scheduler=support.decay, clip_norm=0.5)
    assert_close(ts.load_weights("run"), expected, TOLERANCE)
