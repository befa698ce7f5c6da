"""The trainer leaves alone what belongs to its caller."""

import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

import truestep as ts
from tests import support
from tests.support import Augmented, Crash, crash_at, make_trainer, tagged, tagger

TORCHS_OWN = {signal.SIGCHLD}  # its DataLoader watches for workers that die


def globals_now():
    return {
        "generators": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ),
        "torch's generator": torch.get_rng_state().tolist(),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals() - TORCHS_OWN],
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "python": (sys.stdout, sys.stderr, sys.excepthook),
    }


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3, "num_workers": 1}])
def test_no_call_changes_a_generator_or_another_global(options):
    model, data = tagger(dropout=0.2), Augmented(21)
    make_trainer(run_dir="imports", max_steps=1).fit()  # torch sets variables as it is imported
    before = globals_now()
    trainer = make_trainer(model, data, valid_data=data, max_steps=3, **options)
    failing = make_trainer(model, data, run_dir="fails", max_steps=3, callbacks=[crash_at(2)])
    assert globals_now() == before
    for call in (trainer.verify, trainer.fit, trainer.fit, trainer.rate, trainer.load):
        call()
        assert globals_now() == before
    trainer.evaluate(data)
    with pytest.raises(Crash):
        failing.fit()
    assert globals_now() == before


def test_a_random_search_tries_something_new_each_time():
    model, trials = tagger(), set()
    for trial in range(3):
        trials.add((random.random(), np.random.rand(), torch.rand(()).item()))
        make_trainer(model, run_dir=f"trial{trial}", max_steps=1).fit()
    assert all(len(set(draws)) == 3 for draws in zip(*trials, strict=True))


def with_dropout(model, batch):
    return model.train()(batch[0])


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("data", "fn"), [(tagged(9), with_dropout), (Augmented(9), None)])
def test_predict_draws_afresh_from_the_callers_generator(ranks, world, data, fn):
    def run():
        trainer = make_trainer(tagger(dropout=0.5))
        torch.manual_seed(1)
        first, second = trainer.predict(data, fn), trainer.predict(data, fn)
        torch.manual_seed(1)
        again = torch.cat(list(trainer.predict_batches(data, fn)))
        assert trainer.evaluate(data) == trainer.evaluate(data)
        return torch.equal(first, second), torch.equal(first, again)

    assert set(ranks(world, run)) == {(False, True)}


def test_a_validations_own_loss_is_moved_to_the_device(monkeypatch):
    moved, criterion = [], torch.nn.CrossEntropyLoss(weight=torch.ones(support.VOCABULARY))
    monkeypatch.setattr(criterion, "to", moved.append)
    trainer = make_trainer(valid_data=ts.Validation(tagged(3), loss=ts.Supervised(criterion)))
    assert moved == [trainer.device]
