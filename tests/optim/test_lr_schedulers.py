"""What `LRSchedulers` reports as changed on a resume, and what it restores."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler

import truestep as ts
from tests.optim.support import assert_resumes, mlp, plain_loop
from tests.support import assert_close
from truestep.optim.lr_schedulers import LRSchedulers

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def build(scheduler=None, total=10, split=2, second=None, model=None, optimizer=None, **settings):
    model = model or mlp()
    params = list(model.parameters())
    groups = [{"params": params[:split]}, {"params": params[split:], **(second or {})}]
    optimizer = optimizer or torch.optim.AdamW(groups, **{"lr": 0.01, **settings})
    return LRSchedulers([optimizer], dict(model.named_parameters()), scheduler, total)


def changes(before, after):
    first = build(**before)
    for _ in range(3):
        first.step()
    return [name for name, _, _ in build(**after).load_state_dict(first.state_dict())]


def lambda_lr(function):
    return {"scheduler": lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, function)}


def step_lr(size):
    return {"scheduler": lambda optimizer, _: lr_scheduler.StepLR(optimizer, size)}


def nested(function):
    def scheduler(optimizer, _):
        stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, function)]
        return lr_scheduler.SequentialLR(optimizer, stages, [5])

    return {"scheduler": scheduler}


def warm_up(step, length):
    return min(1, step / length)


def with_settings(**settings):
    def scheduler(optimizer, _):
        made = lr_scheduler.StepLR(optimizer, 2)
        made.settings = SimpleNamespace(**settings)
        return made

    return {"scheduler": scheduler}


COSINE = {"scheduler": ts.schedules.cosine(warmup=2)}
SCHEDULER = "the scheduler"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"lr": 0.5}, "the optimizer's lr"),
        (
            lambda_lr(lambda step, *, length=10: warm_up(step, length)),
            lambda_lr(lambda step, *, length=20: warm_up(step, length)),
            SCHEDULER,
        ),
        (COSINE, {**COSINE, "lr": 0.5}, "the optimizer's lr"),
        ({"lr": torch.tensor(0.1)}, {"lr": torch.tensor(0.5)}, "the optimizer's lr"),
        ({}, {"second": {"weight_decay": 0.0}}, "the optimizer's weight_decay"),
        ({}, {"second": {"lr_scale": 2}}, "the optimizer's lr_scale"),
        ({"second": {"lr_scale": 2}}, {}, "the optimizer's lr_scale"),
        ({"second": {"t": torch.half}}, {"second": {"t": torch.float}}, "the optimizer's t"),
        ({}, {"split": 1}, "the parameter group of 0.bias"),
        ({}, COSINE, SCHEDULER),
        (COSINE, {}, SCHEDULER),
        (COSINE, {**COSINE, "total": 20}, "the scheduler's total_steps"),
        (step_lr(5), step_lr(6), SCHEDULER),
        (with_settings(warmup=1), with_settings(warmup=2), SCHEDULER),
        (lambda_lr(lambda n: 0.9**n), lambda_lr(lambda n: 0.8**n), SCHEDULER),
        (nested(lambda n: 0.9**n), nested(lambda n: 0.8**n), SCHEDULER),
        (
            lambda_lr(functools.partial(warm_up, length=1000)),
            lambda_lr(functools.partial(warm_up, length=1001)),
            SCHEDULER,
        ),
    ],
)
def test_each_change_is_named(before, after, expected):
    assert changes(before, after) == [expected]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (COSINE, COSINE),
        ({"betas": (0.8, 0.9)}, {"betas": [0.8, 0.9]}),
        ({"second": {"x": float("nan")}}, {"second": {"x": float("nan")}}),
        ({}, {"foreach": True}),
        ({"second": {"hook": print}}, {"second": {"hook": print}}),
        (with_settings(warmup=1), with_settings(warmup=1)),
        (step_lr(5), {**step_lr(5), "total": 20}),
        (lambda_lr(lambda n: 1 / (n + 1)), lambda_lr(lambda step: (1 + step) ** -1)),
        (lambda_lr(lambda n: [1, 1, 1, 1][n]),) * 2,
        (lambda_lr(lambda n: random.random() if n else 1),) * 2,
    ],
)
def test_nothing_is_named_where_nothing_changed(before, after):
    assert changes(before, after) == []


def test_reusing_an_optimizer_that_has_run_is_no_change():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"model": model, "optimizer": optimizer, **step_lr(1)}
    first = build(**options)
    optimizer.step()
    first.step()
    state = first.state_dict()
    assert build(**options).load_state_dict(state) == []
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    optimizer.param_groups[0]["momentum"] = 0.5
    assert build(**options).load_state_dict(state) == [("the optimizer's momentum", 0, 0.5)]


def test_a_new_rate_and_a_new_scheduler_are_both_named():
    found = changes(step_lr(5), {**step_lr(6), "lr": 0.5})
    assert found == ["the optimizer's lr", SCHEDULER]


CALLS = []


def count_calls(step):
    CALLS.append(step)
    return 1


def test_a_function_with_state_is_called_only_by_its_scheduler():
    build(**lambda_lr(count_calls))
    assert CALLS == [0, 0]


def test_an_earlier_state_can_be_loaded_into_the_same_schedulers():
    schedulers = build(lr=torch.tensor(0.01), **nested(lambda n: 0.9**n))
    schedulers.step()
    state = schedulers.state_dict()
    rates = [schedulers.step() for _ in range(8)]
    for _ in range(2):
        assert schedulers.load_state_dict(state) == []
        assert [schedulers.step() for _ in range(8)] == rates


class Average:
    def __init__(self):
        self.value = 1.0


class WarmUp(lr_scheduler.LRScheduler):
    """Its `state_dict` holds another scheduler, a function and an object."""

    def __init__(self, optimizer, total):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.5)
        self.curves, self.average = [lambda step: (step + 1) / 3], Average()
        super().__init__(optimizer)

    def get_lr(self):
        self.average.value *= 0.9
        if self.last_epoch >= 2:
            self.after.last_epoch += 1
        factor = self.curves[0](self.last_epoch) * self.average.value / (self.after.last_epoch + 1)
        return [rate * factor for rate in self.base_lrs]


def test_a_scheduler_that_holds_other_objects_resumes():
    options = {"scheduler": lambda optimizer, total: WarmUp(optimizer, total)}
    assert_close(assert_resumes(stops=[4], **options), plain_loop(**options))
