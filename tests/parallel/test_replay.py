"""The step that is replayed as a CUDA graph: on a GPU, and on the CPU with tapes for graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from tests import support
from tests.parallel.tapes import use_tapes
from tests.support import (
    Augmented,
    assert_close,
    assert_identical,
    make_trainer,
    plain_loop,
    read_lines,
    stop_at,
    tagged,
    tagger,
)
from tests.test_gpu import with_batch_norm
from tests.test_step import sgd


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def replays(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cpu":
        use_tapes(monkeypatch)
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.parametrize("optimizer", [support.adamw, sgd])
@pytest.mark.parametrize(("compile", "micro_batch_size"), [(False, 3), (True, 4), (True, None)])
def test_the_plain_loops_weights(replays, optimizer, compile, micro_batch_size):
    options = {"optimizer": optimizer, "scheduler": support.decay, "clip_norm": 0.5}
    settings = {"compile": compile, "micro_batch_size": micro_batch_size, "shuffle": False}
    make_trainer(max_steps=18, **settings, **options).fit()
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(21), 8, 18, **options), 1e-5)
    assert (len(replays) > 8) == (micro_batch_size is None)


@pytest.mark.parametrize(
    ("precision", "compile"), [("fp16", False), ("bf16", False), ("bf16", True)]
)
def test_a_resumed_run_is_bit_identical(replays, precision, compile):
    def run(name, *callbacks):
        options = {"scheduler": support.decay, "valid_data": tagged(8), "checkpoint": {"every": 2}}
        options |= {"precision": precision, "compile": compile, "callbacks": callbacks}
        model = with_batch_norm(0.2)
        model[0].requires_grad_(False)  # a compiled embedding adds its gradient in any order
        make_trainer(model, Augmented(24), run_dir=name, max_steps=16, **options).fit()

    run("unbroken")
    run("run", stop_at(8))
    run("run")
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))
    assert read_lines() == read_lines("unbroken")
    assert bool(replays) == compile


def test_a_replayed_step_skips_a_nan(replays):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(80, 4), torch.randn(80, 4))
    data.tensors[0][60] = math.nan
    for name, compile in [("run", True), ("plain", False)]:
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
        options = {"loss": ts.Supervised(F.mse_loss), "shuffle": False, "compile": compile}
        make_trainer(model, data, run_dir=name, max_epochs=1, **options).fit()
    assert len(replays) > 4
    assert read_lines()[-1]["train/skipped_steps"] == 1
    assert_close(ts.load_weights("run"), ts.load_weights("plain"), 1e-5)


def test_a_replay_follows_what_python_changes(replays):
    """A graph would freeze the loss's branch, the weight decay and the optimizer's state."""

    def run(name, compile):
        switch = {"doubled": False}

        def loss(model, batch):
            logits = model(batch[0])
            return support.criterion(logits * 2 if switch["doubled"] else logits, batch[1])

        callbacks = [
            support.At(7, lambda _: switch.update(doubled=True)),
            support.At(14, lambda t: t.optimizers[0].param_groups[0].update(weight_decay=1.0)),
            support.At(21, lambda t: t.optimizers[0].state.clear()),
        ]
        options = {"loss": loss, "callbacks": callbacks, "compile": compile, "log": {"every": 4}}
        make_trainer(None, tagged(24), run_dir=name, max_steps=28, **options).fit()

    run("run", True)
    run("plain", False)
    assert len(replays) > 12
    assert_close(ts.load_weights("run"), ts.load_weights("plain"), 1e-4)
    assert read_lines() == [pytest.approx(line, rel=1e-3) for line in read_lines("plain")]


@pytest.mark.parametrize("replays", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("how", ["masks", "breaks", "waits"])
def test_a_loss_that_cannot_be_recorded_is_only_compiled(replays, how):
    def loss(model, batch):
        logits, counted = model(batch[0]), batch[1] != support.IGNORED
        if how == "breaks":
            torch._dynamo.graph_break()
        if how == "waits":
            one = torch.linalg.inv(logits.new_ones(1, 1) + 0 * logits.detach().mean())
            return support.criterion(logits * one, batch[1])
        total = F.cross_entropy(logits[counted], batch[1][counted], reduction="sum")
        return ts.Loss(total, counted.sum())

    make_trainer(None, tagged(24), loss=loss, compile=True, shuffle=False, max_steps=7).fit()
    assert not replays
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(24), 8, 7), 1e-5)


def test_a_replay_follows_a_count_from_the_batch_and_a_rate_that_is_a_tensor(replays):
    def collate(samples):
        tokens, labels = torch.utils.data.default_collate(samples)
        return tokens, labels, (labels != support.IGNORED).sum()

    def loss(model, batch):
        return ts.Loss(support.loss(model, batch).total, batch[2])

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01), eps=1e-3)

    options = {"loss": loss, "collate": collate, "optimizer": optimizer, "scheduler": support.decay}
    make_trainer(None, tagged(24), compile=True, shuffle=False, max_steps=12, **options).fit()
    assert len(replays) > 6
    expected = plain_loop(tagger(), tagged(24), 8, 12, scheduler=support.decay)
    assert_close(ts.load_weights("run"), expected, 1e-5)
