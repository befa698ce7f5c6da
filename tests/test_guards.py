"""Promise 4, within a step: NaNs, spikes, lack of memory and drifting replicas."""

import math

import pytest
import torch
from torch import nn

import truestep as ts
from tests import support
from tests.support import (
    At,
    assert_close,
    assert_identical,
    make_trainer,
    plain_loop,
    read_lines,
    saved_steps,
    stop_at,
    tagged,
    tagger,
)


def poisoned(steps, how, model=None, rank=0, **options):
    """A trainer whose loss goes through `how` in some steps, on one rank."""

    def loss(model, batch):
        bad = trainer.step + 1 in steps and trainer.ranks.rank == rank
        return how(model, batch) if bad else support.loss(model, batch)

    trainer = make_trainer(model, **{"loss": loss, "shuffle": False, **options})
    return trainer


def nan_activations(model, batch):
    return support.criterion(model[1:](model[0](batch[0]) * math.nan), batch[1])


def nan_gradient(model, batch):
    return (model(batch[0]).sum() * 0).sqrt()


def infinite_loss(model, batch):
    return model(batch[0]).sum() + math.inf


def spike(model, batch):
    return model(batch[0]).square().sum() * 1e4


def events(kind):
    return [event for event in read_lines(name="events.jsonl") if event["kind"] == kind]


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("how", [nan_activations, nan_gradient, infinite_loss])
@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RMSprop"])
def test_a_nan_on_one_rank_skips_the_update_on_all(ranks, world, how, kind):
    def run():
        def optimizer(model):
            momentum = {} if kind == "AdamW" else {"momentum": 0.9}
            return getattr(torch.optim, kind)(model.parameters(), lr=0.01, **momentum)

        def look(trainer):
            state = {
                "model": trainer.engine.state_dict()["model"],
                "state": trainer.engine.state_dict()["optimizer"],
            }
            seen.append(torch.utils._pytree.tree_map(torch.clone, state))

        seen, model = [], tagger()
        model.insert(1, nn.BatchNorm1d(support.LENGTH))
        options = {"optimizer": optimizer, "callbacks": [At(step, look) for step in (2, 3, 4)]}
        poisoned({1, 3}, how, model, world - 1, max_steps=4, clip_norm=1.0, **options).fit()
        return seen

    for before, after, last in ranks(world, run):
        torch.testing.assert_close(after, before, atol=0, rtol=0)
        assert last["model"]["1.num_batches_tracked"] == 2
        assert all(tensor.isfinite().all() for tensor in torch.utils._pytree.tree_leaves(last))
    skipped = [(event["step"], event["samples"]) for event in events("skip")]
    assert skipped == [(1, [*range(8)]), (3, [*range(16, 21)])]
    assert read_lines()[-1]["train/skipped_steps"] == 2
    assert math.isfinite(read_lines()[-1]["train/loss"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_skip_is_reported_with_its_step_and_samples(caplog, precision):
    poisoned({3}, nan_activations, max_steps=3, precision=precision).fit()
    assert "step 3 was skipped: the loss is nan. Samples: 16, 17, 18, 19, 20." in caplog.text


def test_too_many_skips_in_a_row_are_an_error_even_across_a_resume():
    options = {"max_steps": 500, "guard": {"max_skipped": 3}, "log": {"every": 1000}}
    bad = {2, 3, 4, *range(6, 500)}
    poisoned(bad, nan_gradient, callbacks=[stop_at(7)], **options).fit()
    trainer = poisoned(bad, nan_gradient, **options)
    with pytest.raises(ts.TrainingError, match="4 updates in a row were skipped, up to step 9"):
        trainer.fit()
    assert trainer.step < 500
    assert saved_steps() == [7]


def test_spikes_are_skipped_on_request_and_across_a_resume():
    def run(name, how, *callbacks):
        options = {"run_dir": name, "callbacks": callbacks, "guard": {"spike": 10}}
        poisoned({14}, how, max_steps=16, **options).fit()

    run("run", spike, stop_at(12))
    run("run", spike)
    run("nan", nan_gradient)
    assert [(each["step"], "spiked" in each["reason"]) for each in events("skip")] == [(14, True)]
    assert_identical(ts.load_weights("run"), ts.load_weights("nan"))


def test_a_rollback_goes_back_to_the_checkpoints_weights_and_past_the_data(ranks):
    def ruin(trainer):
        trainer.model[0].weight.data.fill_(math.nan)

    def run(*steps):
        guard, callbacks = {"rollbacks": 1, "max_skipped": 1}, [At(step, ruin) for step in steps]
        options = {"guard": guard, "callbacks": callbacks, "checkpoint": {"every": 3}}
        make_trainer(
            max_steps=9, shuffle=False, run_dir=f"run{'s' * (len(steps) - 1)}", **options
        ).fit()

    ranks(2, run, 4)  # steps 5 and 6 are skipped, and the second epoch is passed over
    assert [(each["step"], each["to"]) for each in events("rollback")] == [(6, 3)]
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(21), 8, 6))
    with pytest.raises(ts.TrainingError, match="in a row"):
        run(1, 4)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("in_backward", [False, True])
def test_auto_halves_on_lack_of_memory_and_repeats_the_step(ranks, world, in_backward):
    def run(name, *callbacks):
        sizes = []

        def exhaust(*_):
            torch.empty(2**60, dtype=torch.uint8)

        def loss(model, batch):
            sizes.append(len(batch[0]))
            hidden = model[0](batch[0])
            if trainer.step and len(hidden) > 2 and trainer.ranks.rank == world - 1:
                hidden.register_hook(exhaust) if in_backward and model.training else exhaust()
            return support.criterion(model[1:](hidden), batch[1])

        options = {"loss": loss, "callbacks": callbacks, "valid_data": tagged(9), "shuffle": False}
        options["test_data"] = tagged(10)
        trainer = make_trainer(run_dir=name, micro_batch_size="auto", max_steps=5, **options)
        trainer.fit()
        trainer.evaluate(tagged(9))
        return sizes

    assert ranks(world, run, "run", stop_at(3))[0][0] == 8 // world
    assert max(ranks(world, run, "run")[0]) == 2
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(21), 8, 5))


def test_lack_of_memory_for_one_sample_is_an_error():
    def loss(model, batch):
        raise torch.OutOfMemoryError

    with pytest.raises(ts.TrainingError, match="out of memory with one sample"):
        make_trainer(loss=loss, micro_batch_size="auto", max_steps=1).fit()


def test_replicas_that_drift_apart_are_an_error(ranks):
    def nudge(trainer):
        trainer.model[2].up.bias.data[3] += 1e-6

    options = {"callbacks": [At(1, nudge, rank=2)], "guard": {"drift_every": 4}, "max_steps": 9}
    with pytest.raises(ts.TrainingError, match=r"Ranks 0 and 2 hold different values of .* step 4"):
        ranks(3, lambda: make_trainer(**options).fit())
