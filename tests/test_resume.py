"""Promise 2: stopped anywhere and run again, a run ends as if it had never stopped."""

import json
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import truestep as ts
from tests import support
from tests.support import (
    Augmented,
    Crash,
    assert_close,
    assert_identical,
    crash_at,
    make_trainer,
    read_lines,
    saved_steps,
    stop_at,
    tagged,
    tagger,
)

STEPS = 6  # two epochs, each with a short last step


def noisy(run_dir, *callbacks, **options):
    """A run with all that makes resuming hard. A resumed one starts from other weights."""
    model = tagger(dropout=0.2, tied=True, frozen=True, seed=len(saved_steps(run_dir)))
    model.insert(1, nn.BatchNorm1d(support.LENGTH))
    defaults = {"max_epochs": 2, "scheduler": support.decay, "clip_norm": 1.0, "log": {"every": 2}}
    defaults |= {"valid_data": tagged(5), "valid": {"every": 2}, "micro_batch_size": 3}
    defaults["guard"] = {"verify": False}  # BatchNorm sees each micro-batch
    options = defaults | options
    return make_trainer(model, Augmented(21), run_dir=run_dir, callbacks=callbacks, **options)


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if not path.name.startswith(".")}


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (1, 2), (2, 0), (2, 2), (3, 0)])
def test_a_run_stopped_at_each_step_in_turn_resumes_bit_identically(ranks, world, workers):
    def run(name, *callbacks):
        return noisy(name, *callbacks, num_workers=workers).fit().step

    ranks(world, lambda: noisy("unbroken").fit())
    for step in range(1, STEPS + 1):
        assert ranks(world, run, f"at{step}", stop_at(step, rank=world - 1)) == [step] * world
        assert ranks(world, run, f"at{step}") == [STEPS] * world
        assert_identical(ts.load_weights(f"at{step}"), ts.load_weights("unbroken"))
        assert read_lines(f"at{step}") == read_lines("unbroken")


@pytest.mark.parametrize("step", range(1, STEPS + 1))
def test_steps_logged_after_the_last_checkpoint_appear_once(step):
    options = {"log": {"every": 1}, "checkpoint": {"every": 2}, "precision": "fp16"}
    options["loss_scale"] = {"initial": 2.0**20, "growth_window": 3}
    unbroken = noisy("unbroken", **options).fit()
    with pytest.raises(Crash):
        noisy("run", crash_at(step), **options).fit()
    assert noisy("run", **options).fit().metrics == unbroken.metrics
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))
    assert read_lines() == read_lines("unbroken")
    assert Path("run/summary.json").read_text() == Path("unbroken/summary.json").read_text()


def test_the_same_trainer_can_go_on_after_a_stop():
    trainer = noisy("run", stop_at(2))
    assert (trainer.fit().stopped, trainer.step) == ("request", 2)
    assert (trainer.fit().stopped, trainer.step) == (None, STEPS)
    noisy("unbroken").fit()
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))


def test_a_run_moved_from_2_ranks_to_1_to_3_sees_every_sample_once(ranks):
    class Recording(Augmented):
        def __getitem__(self, index):
            return (*super().__getitem__(index), index)

    def run(name, micro_batch_size, *callbacks):
        seen = []

        def loss(model, batch):
            seen.append(batch[2].tolist())
            return support.loss(model, batch)

        options = {"loss": loss, "callbacks": callbacks, "scheduler": support.decay}
        options |= {"max_epochs": 3, "micro_batch_size": micro_batch_size}
        options["guard"] = {"verify": False}  # the check would show the loss more samples
        make_trainer(None, Recording(22), run_dir=name, **options).fit()
        return [index for batch in seen for index in batch]

    legs = [(2, 2, stop_at(2)), (1, 5, stop_at(7)), (3, None)]
    seen = [x for world, *rest in legs for own in ranks(world, run, "moved", *rest) for x in own]
    assert sorted(seen) == sorted([*range(22)] * 3)
    order = run("unbroken", None)
    assert sorted(order[:22]) == sorted(order[22:44]) == [*range(22)]
    assert order[:22] != order[22:44]
    assert_close(ts.load_weights("moved"), ts.load_weights("unbroken"))


SCHEDULERS = {
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total),
    "lambda": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / total),
    "milestones": lambda optimizer, _: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "cyclic": lambda optimizer, _: lr_scheduler.CyclicLR(optimizer, 0.001, 0.1, 2),
    "restarts": lambda optimizer, _: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2),
    "plateau": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0.9
    ),
    "sequence": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, total)],
        [4],
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_resumes(name, caplog):
    options = {"scheduler": SCHEDULERS[name], "log": {"every": 1}}
    noisy("unbroken", **options).fit()
    noisy("run", stop_at(3), **options).fit()
    noisy("run", **options).fit()
    assert read_lines() == read_lines("unbroken")
    assert len({line.get("train/lr") for line in read_lines()} - {None}) > 1
    assert "From step" not in caplog.text


def test_a_parameter_that_never_had_a_gradient_loads_with_no_state():
    def build():
        model = tagger(frozen=True)
        model.idle = nn.Parameter(torch.ones(3))
        return make_trainer(model, max_steps=3)

    first, second = build(), build()
    first.fit()
    second.fit()
    state = second.engine.state_dict()["optimizer"]
    assert "idle" not in state
    assert "1.up.weight" not in state
    torch.testing.assert_close(state, first.engine.state_dict()["optimizer"], atol=0, rtol=0)


def test_what_a_callback_thaws_and_adds_to_the_optimizer_is_resumed(ranks):
    def thaw(trainer):
        weight = trainer.model[1].up.weight.requires_grad_()
        trainer.optimizers[0].add_param_group({"params": [weight], "lr": 0.05})
        trainer.optimizers[0].param_groups[0]["lr"] = 0.002

    def run(name, *callbacks):
        def optimizer(model):
            return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

        options = {"callbacks": [support.At(2, thaw), *callbacks], "optimizer": optimizer}
        make_trainer(tagger(frozen=True), run_dir=name, max_steps=6, **options).fit()

    for leg in [("unbroken",), ("run", stop_at(1)), ("run", stop_at(4)), ("run",)]:
        ranks(2, run, *leg)
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))
    assert not torch.equal(ts.load_weights("run")["1.up.weight"], tagger()[1].up.weight)


def test_a_frozen_weight_that_a_callback_moves_is_saved():
    class Teacher(ts.Callback):
        def on_step_end(self, trainer):
            trainer.model[1].up.weight.data.mul_(0.5)

    model = tagger(frozen=True)
    make_trainer(model, callbacks=[Teacher()], max_steps=3, checkpoint={"every": 1}).fit()
    assert_identical(ts.load_weights("run"), model.state_dict())


def test_a_modules_extra_state_is_resumed():
    class Counting(nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

        def get_extra_state(self):
            return {"calls": self.calls, "last": torch.ones(2)}

        def set_extra_state(self, state):
            self.calls = state["calls"]
            assert isinstance(state["last"], torch.Tensor)

    for steps in (2, 5):
        model = tagger().append(Counting())
        make_trainer(model, max_steps=steps).fit()
    assert model[-1].calls == 5


def test_a_finished_run_says_so_and_changes_nothing(caplog):
    first = noisy("run", test_data=tagged(4)).fit()
    before = files("run")
    trainer = noisy("run", test_data=tagged(4))
    assert trainer.fit() == first
    assert "already finished at step 6" in caplog.text
    assert files("run") == before
    assert_identical(trainer.model.state_dict(), ts.load_weights("run"))


def test_a_run_killed_after_its_last_save_still_gets_its_summary():
    first = noisy("run", test_data=tagged(4)).fit()
    lines = read_lines()
    Path("run/summary.json").unlink()
    assert noisy("run", test_data=tagged(4)).fit() == first
    assert read_lines() == lines
    assert "test/loss" in json.loads(Path("run/summary.json").read_text())["metrics"]


def test_a_higher_limit_continues_a_finished_run():
    noisy("run", scheduler=None, max_steps=4).fit()
    assert noisy("run", scheduler=None).fit().step == STEPS
    noisy("unbroken", scheduler=None).fit()
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))


def rates():
    return [line["train/lr"] for line in read_lines() if "train/lr" in line]


def test_a_higher_limit_stretches_the_schedule(caplog):
    for steps in (3, 9):
        make_trainer(scheduler=support.decay, max_steps=steps, log={"every": 1}).fit()
    assert rates()[3:] == pytest.approx([0.01 - 0.001 * step for step in range(3, 9)])
    assert "total_steps is 9. It was 3" in caplog.text


@pytest.mark.parametrize("scheduler", [None, support.decay])
def test_a_new_learning_rate_is_applied_and_logged(scheduler, caplog):
    for rate, callbacks in [(0.01, [stop_at(2)]), (0.5, [stop_at(4)]), (0.5, [])]:
        options = {"scheduler": scheduler, "callbacks": callbacks, "log": {"every": 1}}
        optimizer = torch.optim.SGD((model := tagger()).parameters(), lr=rate)
        make_trainer(model, optimizer=optimizer, max_steps=9, **options).fit()
    factors = [1 - 0.1 * step if scheduler else 1 for step in range(9)]
    assert rates() == pytest.approx(
        [r * f for r, f in zip([0.01] * 2 + [0.5] * 7, factors, strict=True)]
    )
    assert caplog.text.count("the optimizer's lr is 0.5. It was 0.01") == 1
    assert any(event.get("new") == 0.5 for event in read_lines(name="events.jsonl"))


def test_a_new_batch_size_continues_from_the_same_sample(caplog):
    make_trainer(max_epochs=1, callbacks=[stop_at(1)]).fit()
    trainer = make_trainer(max_epochs=1, batch_size=4, scheduler=support.decay)
    assert trainer.fit().step == trainer.total_steps == 1 + 4  # 13 samples were left
    assert "batch_size is 4. It was 8" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 when this run was saved, and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"data": tagged(22)}, "train_data is not the data that this run was saved with"),
        ({"data": tagged(21, seed=1)}, "train_data is not the data"),
        ({"model": tagger()[:3]}, r"3\.weight is not in the model"),
        ({"model": tagger().append(nn.Linear(12, 12))}, r"4\.weight is missing"),
        ({"model": tagger()[:3].append(nn.Linear(8, 13))}, r"3\.weight has shape \(12, 8\) there"),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters())}, "was AdamW.*now SGD"),
        ({"valid": {"score": "accuracy"}}, r"valid\.score was"),
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name(change, message):
    make_trainer(max_steps=3, valid_data=tagged(4)).fit()
    before = files("run")
    with pytest.raises(ts.UsageError, match=message):
        make_trainer(max_steps=6, valid_data=tagged(4), **change).fit()
    assert files("run") == before


def test_a_new_run_starts_from_anothers_weights():
    options = {"shuffle": False, "scheduler": lambda optimizer, _: support.decay(optimizer, 6)}
    make_trainer(run_dir="first", max_steps=3, **options).fit()

    make_trainer(tagger(seed=1), run_dir="cold", init_from="first", max_steps=3, **options).fit()
    model = tagger()
    model.load_state_dict(ts.load_weights("first"))
    expected = support.plain_loop(model, tagged(21), 8, 3, scheduler=options["scheduler"])
    assert_close(ts.load_weights("cold"), expected)

    init = {"path": "first", "optimizer": True}
    for steps in (2, 3):  # a resume must not load them again
        make_trainer(
            tagger(seed=1), run_dir="warm", init_from=init, max_steps=steps, **options
        ).fit()
    assert_close(
        ts.load_weights("warm"),
        support.plain_loop(tagger(), tagged(21), 8, 6, scheduler=support.decay),
    )
    assert saved_steps("warm") == [2, 3]


def test_a_stop_on_a_step_where_a_save_is_due_saves_once():
    make_trainer(max_steps=9, checkpoint={"every": 2}, callbacks=[stop_at(4)]).fit()
    saves = [event["step"] for event in read_lines(name="events.jsonl") if event["kind"] == "save"]
    assert saves == [2, 4]


def test_the_time_limit_saves_on_all_ranks_and_exits_non_zero(ranks):
    def run(*callbacks, **options):
        try:
            return noisy("run", *callbacks, **options).fit().step
        except ts.Interrupted as stop:
            return stop.code, stop.step

    def run_with_a_slow_third_step():
        real_clock, delay = time.monotonic, [0]

        class Slow(ts.Callback):
            passive = True

            def on_backward_start(self, trainer):
                delay[0] += 120 * (trainer.step == 2)

        with mock.patch("time.monotonic", lambda: real_clock() + delay[0]):
            return run(Slow(), max_time="2 minutes")

    assert ranks(2, run_with_a_slow_third_step) == [(75, 3)] * 2
    assert ranks(2, run) == [STEPS] * 2
    ranks(2, lambda: noisy("unbroken").fit())
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))
    assert read_lines() == read_lines("unbroken")


def test_an_inherited_schedule_spans_both_runs():
    options = {"scheduler": ts.schedules.linear(), "log": {"every": 1}, "max_steps": 4}
    make_trainer(run_dir="first", **options).fit()
    for callbacks in ([stop_at(2)], []):
        init = {"path": "first", "optimizer": True}
        make_trainer(init_from=init, callbacks=callbacks, **options).fit()
    rates = [line["train/lr"] for line in read_lines()]
    assert rates == pytest.approx([0.01 * left / 8 for left in (4, 3, 2, 1)])


def test_another_built_in_schedule_applies_at_once_and_is_logged(caplog):
    options = {"log": {"every": 1}, "max_steps": 8}
    make_trainer(scheduler=ts.schedules.cosine(), callbacks=[stop_at(2)], **options).fit()
    make_trainer(scheduler=ts.schedules.linear(), **options).fit()
    assert "the scheduler is the new one" in caplog.text
    assert read_lines()[2]["train/lr"] == pytest.approx(0.01 * 6 / 8)
