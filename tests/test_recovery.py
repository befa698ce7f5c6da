"""A run that ends with an error saves its last finished step, and resumes bit-identically."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truestep as ts
from tests import support
from tests.support import Crash, assert_identical, make_trainer, read_lines, saved_steps, tagged
from truestep.distributed.failures import PeerFailure

BEFORE_UPDATE = ["on_epoch_start", "on_step_start", "on_backward_start", "on_backward_end"]
BEFORE_UPDATE += ["on_update_start", "data", "loss", "backward"]
AFTER_UPDATE = ["on_update_end", "on_step_end", "on_epoch_end"]
VALIDATION = ["on_validation_start", "validation", "on_validation_end"]
STEPS = 9  # three epochs


class Tally(ts.Callback):
    """Every hook changes this callback's state, and through it the learning rate."""

    def __init__(self, fail):
        self.fail, self.total = fail, 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def count(self, hook, trainer):
        draws = "validation" not in hook and trainer.ranks.size == 1  # ranks draw differently
        self.total += trainer.step + (torch.rand(()).item() if draws else 0)
        self.fail(hook)
        trainer.optimizers[0].param_groups[0]["lr"] = 0.01 + 1e-4 * self.total


def tally(hooks, fail):
    methods = {hook: lambda self, trainer, hook=hook: self.count(hook, trainer) for hook in hooks}
    return type("Tally", (Tally,), methods)(fail)


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, fail):
        ctx.fail = fail
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.fail("backward")
        return gradient, None


def run(run_dir, place=None, step=3, failing_rank=None, hooks=(), error=Crash, **options):
    """Fails at `place`, at the first chance once the update of `step` is made."""

    def fail(here):
        done = trainer.step + (here == "on_update_end")
        if here == place and done >= step and failing_rank in (None, trainer.ranks.rank):
            raise error

    class Data(support.Augmented):
        def __getitem__(self, index):
            if trainer is not None:
                fail("data")
            return super().__getitem__(index)

    def loss(model, batch):
        logits = model(batch[0])
        fail("loss" if model.training else "validation")
        return support.criterion(InBackward.apply(logits, fail), batch[1])

    trainer, model = None, support.tagger(dropout=0.2)
    if options.pop("batch_norm", True):
        model.insert(1, nn.BatchNorm1d(support.LENGTH))
    callbacks = [tally(hooks, fail), ts.EMA(0.5), *options.pop("callbacks", [])]
    options |= {"valid_data": tagged(5), "valid": {"every": 3}, "log": {"every": 2}}
    trainer = make_trainer(
        model, Data(21), run_dir=run_dir, loss=loss, callbacks=callbacks, max_steps=STEPS, **options
    )
    trainer.fit()


def assert_same_run():
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))
    assert read_lines() == read_lines("unbroken")


@pytest.mark.parametrize("place", [*BEFORE_UPDATE, *AFTER_UPDATE, *VALIDATION])
def test_an_error_anywhere_saves_the_last_finished_step(place):
    hooks = [hook for hook in (*BEFORE_UPDATE, *AFTER_UPDATE) if hook.startswith("on_")]
    hooks += ["on_validation_end"] if place != "on_validation_start" else [place]
    run("unbroken", hooks=hooks)
    with pytest.raises(Crash):
        run("run", place, hooks=hooks)
    assert saved_steps() == [3]
    run("run", hooks=hooks)
    assert_same_run()


def test_an_error_in_the_last_validations_hook_loses_nothing():
    run("unbroken", hooks=["on_validation_end"])
    with pytest.raises(Crash):
        run("run", "on_validation_end", STEPS, hooks=["on_validation_end"])
    assert saved_steps() == [STEPS]
    run("run", hooks=["on_validation_end"])
    assert_same_run()


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt()])
def test_an_exit_saves_too(error):
    with pytest.raises(type(error)):
        run("run", "loss", error=error)
    assert saved_steps() == [3]


def test_an_error_in_a_worker_saves():
    class Data(support.Augmented):
        def __getitem__(self, index):
            if index == 17 and not Path("mended").exists():
                raise Crash
            return super().__getitem__(index)

    def fit(run_dir):
        make_trainer(
            None, Data(21), run_dir=run_dir, num_workers=1, shuffle=False, max_steps=5
        ).fit()

    with pytest.raises(Crash):
        fit("run")
    assert saved_steps() == [2]
    Path("mended").touch()
    fit("run")
    fit("unbroken")
    assert_same_run()


def test_weights_that_a_hook_changed_in_the_failed_step_are_not_saved():
    class Noise(ts.Callback):
        def on_step_start(self, trainer):
            trainer.model[0].weight.data.add_(0.01)

    with pytest.raises(Crash):
        run("run", "loss", callbacks=[Noise()])
    assert saved_steps() == []


class Prints(ts.Callback):
    def __init__(self, fails):
        self.fails = fails

    def on_step_end(self, trainer):
        if self.fails and trainer.step == 3 and trainer.ranks.rank == 0:
            raise Crash


FSDP = {"parallel": {"engine": "fsdp", "wrap": "Block"}}


@pytest.mark.parametrize(
    ("place", "failing_rank", "options"),
    [
        ("data", 1, {}),
        ("loss", 0, {}),
        ("backward", 1, {}),
        ("validation", 1, {}),
        ("data", 1, {"batch_norm": True, "parallel": {"sync_batch_norm": True}}),
        ("on_step_start", 1, {"hooks": ["on_step_start"]}),
        ("on_step_end", None, {"hooks": ["on_step_end"]}),
        ("a hook of rank 0", 0, {}),
        ("data", 1, FSDP),
        ("loss", None, FSDP),
    ],
    ids=str,
)
@pytest.mark.parametrize("flags_on_host", [False, True])
def test_all_ranks_save_when_one_fails(ranks, place, failing_rank, options, flags_on_host):
    def fit(run_dir, place=None):
        callbacks = [Prints(place == "a hook of rank 0")] if failing_rank == 0 else []
        with pytest.MonkeyPatch.context() as patch:
            # This forces the branch that an accelerator takes.
            if flags_on_host:
                patch.setattr("truestep.step._FLAGS_WITH_GRADIENTS_ON", ())
            try:
                run(run_dir, place, 3, failing_rank, callbacks=callbacks, **settings)
            except (Crash, PeerFailure) as error:
                return repr(error)
        return None

    settings = {"batch_norm": False, **options}
    for rank, error in enumerate(ranks(2, fit, "run", place)):
        peer = f"PeerFailure('rank {failing_rank} failed with Crash()')"
        assert error == ("Crash()" if failing_rank in (None, rank) else peer)
    assert saved_steps() == [3]
    assert ranks(2, fit, "run") == ranks(2, fit, "unbroken") == [None, None]
    assert_same_run()


@pytest.mark.parametrize("hook", ["on_step_start", "on_backward_end", "on_step_end"])
def test_a_stop_lands_on_the_same_step_on_an_accelerator(ranks, hook):
    def request(self, trainer):
        if trainer.step + (hook != "on_step_end") == 2 and trainer.ranks.rank == 1:
            trainer.request_stop()

    def fit():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("truestep.step._FLAGS_WITH_GRADIENTS_ON", ())
            callback = type("Stop", (ts.Callback,), {hook: request})()
            return make_trainer(callbacks=[callback], max_steps=5).fit().step

    assert ranks(2, fit) == [2, 2]


def test_a_callback_on_one_rank_alone_works(ranks):
    class Printer(ts.Callback):
        def on_step_end(self, trainer):
            print(trainer.step, file=sys.stderr)
            if trainer.step == 3:
                trainer.request_stop()

        on_epoch_start = on_backward_end = on_validation_end = lambda *_: None

    def fit():
        callbacks = [Printer()] if dist.get_rank() == 0 else []
        return make_trainer(callbacks=callbacks, valid_data=tagged(3), max_steps=5).fit().step

    assert ranks(2, fit) == [3, 3]


@pytest.mark.parametrize(
    ("on_rank_0", "message"),
    [
        ({"callbacks": [ts.EMA()]}, "must be on every rank"),
        ({"valid_data": tagged(3)}, r"valid_data is \['valid'\] on rank 0, but \[\] on rank 1"),
        ({"log": {"every": 3}}, "log.every is '3 steps' on rank 0"),
    ],
)
def test_other_differences_between_ranks_are_refused_at_the_start(ranks, on_rank_0, message):
    def build():
        with pytest.raises(ts.UsageError, match=message):
            make_trainer(max_steps=2, **({} if dist.get_rank() else on_rank_0))

    ranks(2, build)


def test_a_hook_that_fails_halfway_is_undone_and_runs_again():
    class Halve(ts.Callback):
        def __init__(self, fails):
            self.fails = fails

        def on_epoch_end(self, trainer):
            trainer.optimizers[0].param_groups[0]["lr"] /= 2
            trainer.model.eval()
            if self.fails:
                raise Crash
            trainer.model.train()

    with pytest.raises(Crash):
        run("run", callbacks=[Halve(True)])
    assert saved_steps() == [3]
    run("run", callbacks=[Halve(False)])
    run("unbroken", callbacks=[Halve(False)])
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))


@pytest.mark.parametrize("ending", ["signal", "error"])
def test_weights_that_a_hook_swapped_in_for_validation_are_never_saved(ending):
    class Swap(ts.Callback):
        def __init__(self, signals=False):
            self.signals = signals

        def on_validation_start(self, trainer):
            trainer.model[0].weight.data.neg_()
            if self.signals:
                os.kill(os.getpid(), signal.SIGTERM)

        def on_validation_end(self, trainer):
            trainer.model[0].weight.data.neg_()

    with pytest.raises((Crash, ts.Interrupted)):
        run(
            "run", "validation" if ending == "error" else None, callbacks=[Swap(ending == "signal")]
        )
    assert saved_steps() == ([3] if ending == "signal" else [])
    run("run", callbacks=[Swap()])
    run("unbroken", callbacks=[Swap()])
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))


def test_a_frozen_weight_that_changes_only_now_and_then_is_not_saved_half_updated():
    class Sync(ts.Callback):
        def on_step_start(self, trainer):
            if trainer.step == 3:
                trainer.model[1].up.weight.data.mul_(0.5)

    def loss(model, batch):
        if trainer.step == 3:
            raise Crash
        return support.loss(model, batch)

    trainer = make_trainer(support.tagger(frozen=True), loss=loss, callbacks=[Sync()], max_steps=9)
    with pytest.raises(Crash):
        trainer.fit()
    assert saved_steps() == []
