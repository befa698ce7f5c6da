import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import truestep as ts
from tests.support import (
    At,
    Crash,
    assert_close,
    assert_identical,
    crash_at,
    criterion,
    loss,
    make_trainer,
    read_lines,
    stop_at,
    tagged,
    tagger,
)


class Snapshots(ts.Callback):
    def __init__(self):
        self.models = {}

    def on_step_end(self, trainer):
        self.models[trainer.step] = copy.deepcopy(trainer.model)


def mean_loss(model, data):
    result = loss(model.eval(), data.tensors)
    return (result.total / result.count).item()


def mean_of(models, **options):
    average = AveragedModel(models[0], **options)
    for model in models:
        average.update_parameters(model)
    return average.module


@pytest.mark.parametrize(
    ("callback", "steps", "options"),
    [
        (ts.EMA(0.8, debias=False), range(1, 13), {"multi_avg_fn": get_ema_multi_avg_fn(0.8)}),
        (ts.SWA(), [9, 10, 11, 12], {}),
        (ts.SWA(3, every=2), [4, 6, 8, 10, 12], {}),
        (ts.SWA("2 epochs", every="1 epoch"), [6, 9, 12], {}),
    ],
)
def test_torchs_average_is_validated_and_exported_and_the_live_weights_train_on(
    callback, steps, options
):
    valid, seen = tagged(9, seed=1), Snapshots()
    model, plain = tagger(tied=True, frozen=True), tagger(tied=True, frozen=True)
    result = make_trainer(model, max_steps=12, valid_data=valid, callbacks=[callback, seen]).fit()
    make_trainer(plain, max_steps=12, run_dir="plain").fit()

    expected = mean_of([seen.models[step] for step in steps], **options)
    assert_close(ts.load_weights("run"), expected.state_dict())
    assert result.metrics["valid/loss"] == pytest.approx(mean_loss(expected, valid), rel=1e-5)
    assert_identical(model.state_dict(), plain.state_dict())
    assert not {"1.up.weight", "3.weight"} & callback.state_dict()["weights"].keys()


def test_a_debiased_average_weighs_each_snapshot_by_its_age_alone():
    seen = Snapshots()
    make_trainer(max_steps=5, callbacks=[ts.EMA(0.9), seen]).fit()
    shares = 0.9 ** torch.arange(4.0, -1, -1)
    biases = torch.stack([model[3].bias.detach() for model in seen.models.values()])
    torch.testing.assert_close(ts.load_weights("run")["3.bias"], shares @ biases / shares.sum())


def test_running_statistics_are_averaged_and_other_buffers_are_not():
    model, seen = tagger(), Snapshots()
    model.insert(1, nn.BatchNorm1d(5))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    make_trainer(model, max_steps=4, callbacks=[ts.SWA(0), seen]).fit()

    weights = ts.load_weights("run")
    means = torch.stack([model[1].running_mean for model in seen.models.values()])
    torch.testing.assert_close(weights["1.running_mean"], means.mean(0))
    assert (weights["1.num_batches_tracked"], weights["mask"].tolist()) == (4, [0, -torch.inf])


def test_a_weight_that_thaws_joins_the_average_and_resumes():
    seen, thaw = Snapshots(), At(2, lambda trainer: trainer.model[1].up.weight.requires_grad_())
    for stop in (4, None):
        callbacks = [ts.SWA(0), thaw, seen, stop_at(stop)]
        make_trainer(tagger(frozen=True), max_steps=6, callbacks=callbacks).fit()
    assert not seen.models[6][1].up.weight.equal(seen.models[1][1].up.weight)
    assert_close(ts.load_weights("run"), mean_of(list(seen.models.values())).state_dict())


def test_adaptive_swa_keeps_extends_and_restarts_by_the_score():
    valid, seen = tagged(9, seed=1), Snapshots()
    make_trainer(
        max_steps=30,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1.5),
        valid_data=valid,
        valid={"every": 1},
        callbacks=[ts.AdaptiveSWA(), seen],
    ).fit()

    members, choices, scores = [seen.models[1]], set(), []
    for model in seen.models.values():
        options = {"keep": members, "extend": [*members, model], "restart": [model]}
        choice = min(options, key=lambda name: mean_loss(mean_of(options[name]), valid))
        members = options[choice]
        choices.add(choice)
        scores.append(mean_loss(mean_of(members), valid))
    assert len(choices) == 3
    assert_close(ts.load_weights("run"), mean_of(members).state_dict(), 1e-5)
    logged = [line["valid/loss"] for line in read_lines() if "valid/loss" in line]
    assert logged == pytest.approx(scores, rel=1e-4)


def fit_averaged(average, run_dir, *callbacks, dropout=0.1, **settings):
    make_trainer(
        tagger(dropout, tied=bool(dropout)),
        loss=ts.Supervised(criterion),
        run_dir=run_dir,
        max_steps=10,
        valid_data=tagged(9, seed=1),
        callbacks=[average, ts.Norms(), *callbacks],
        checkpoint={"every": 3},
        valid={"every": 2},
        log={"every": 2},
        **settings,
    ).fit()


def broken_and_unbroken(kind):
    fit_averaged(kind(), "whole")
    with pytest.raises(Crash):
        fit_averaged(kind(), "broken", crash_at(5))
    for stop in (7, 9, None):
        fit_averaged(kind(), "broken", stop_at(stop))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", [ts.EMA, ts.SWA, ts.AdaptiveSWA])
def test_averages_and_norms_survive_crashes_and_stops(kind, size, ranks):
    ranks(size, broken_and_unbroken, kind)
    assert_identical(ts.load_weights("broken"), ts.load_weights("whole"))
    assert read_lines("broken") == read_lines("whole")


def stop_twice(kind, parallel):
    for stop in (4, 8):
        fit_averaged(kind(), "split", stop_at(stop), dropout=0, parallel=parallel)


@pytest.mark.parametrize(
    ("kind", "parallel"), [(ts.AdaptiveSWA, {"engine": "fsdp"}), (ts.EMA, {"pipeline": 2})]
)
def test_an_average_begun_on_parts_of_the_model_is_finished_by_one_process(kind, parallel, ranks):
    ranks(2, stop_twice, kind, parallel)
    for run_dir in ("split", "whole"):
        fit_averaged(kind(), run_dir, dropout=0)
    assert_close(ts.load_weights("split"), ts.load_weights("whole"), 1e-5)


@pytest.mark.gpu
def test_an_average_on_a_gpu_is_the_cpus_and_never_waits_for_the_device():
    class Strict(ts.EMA):
        def on_step_end(self, trainer):
            torch.cuda.set_sync_debug_mode("error")
            try:
                super().on_step_end(trainer)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    for device in ("cuda", "cpu"):
        fit_averaged(Strict(0.9), device, dropout=0, device=device)
    assert_close(ts.load_weights("cuda"), ts.load_weights("cpu"), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.EMA(1.0), "below 1"),
        (lambda: ts.SWA("5 minutes"), "steps or epochs"),
        (lambda: ts.SWA(every=0), "more than 0"),
        (lambda: make_trainer(max_steps=1, callbacks=[ts.AdaptiveSWA()]).fit(), "valid_data"),
        (lambda: make_trainer(max_time="1 hour", callbacks=[ts.SWA()]).fit(), "max_steps"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ts.UsageError, match=message):
        make()
