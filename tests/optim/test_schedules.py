import json

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

import truestep as ts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def start(schedule, total):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in (1.0, 0.25)]
    return schedule(torch.optim.SGD(groups), total)


def follow(scheduler, steps):
    rates = []
    for _ in range(steps):
        first, second = (group["lr"] for group in scheduler.optimizer.param_groups)
        assert second == pytest.approx(first / 4)
        rates.append(first)
        scheduler.optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (7, 7), (0.07, 7), (100, 100), (150, 150)])
def test_linear_equals_transformers(warmup, steps):
    theirs = pytest.importorskip("transformers.optimization").get_linear_schedule_with_warmup
    expected = start(lambda optimizer, total: theirs(optimizer, steps, total), 100)
    assert follow(start(ts.schedules.linear(warmup), 100), 160) == follow(expected, 160)


def test_cosine_follows_torchs_to_the_floor_and_stays_there():
    unit = follow(start(CosineAnnealingLR, 16), 16)
    expected = [0, 0.25, 0.5, 0.75, *(0.1 + 0.9 * rate for rate in unit), 0.1, 0.1]
    assert follow(start(ts.schedules.cosine(4, floor=0.1), 20), 22) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "total", "expected"),
    [
        (ts.schedules.constant(2), None, [0, 0.5, 1, 1]),
        (ts.schedules.inverse_sqrt(2), None, [0, 0.5, 1, (2 / 3) ** 0.5, 0.5**0.5]),
        (ts.schedules.warmup_stable_decay(2, 0.25, 0.2), 8, [0, 0.5, 1, 1, 1, 1, 1, 0.6, 0.2]),
        (ts.schedules.warmup_stable_decay(2, 100), 4, [0, 0.5, 1, 0.5, 0]),
    ],
)
def test_shapes(schedule, total, expected):
    assert follow(start(schedule, total), len(expected)) == pytest.approx(expected)


def test_state_is_plain_and_resumes_exactly():
    schedule = ts.schedules.cosine(warmup=0.2, floor=0.1)
    first, second = start(schedule, 20), start(schedule, 20)
    follow(first, 7)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert follow(second, 13) == follow(first, 13)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.schedules.cosine(warmup=-1), "warmup is a whole number"),
        (lambda: ts.schedules.cosine(warmup=2.5), "warmup is a whole number"),
        (lambda: ts.schedules.linear(floor=3), "floor is a fraction"),
        (lambda: ts.schedules.inverse_sqrt(0), "above 0"),
        (lambda: start(ts.schedules.cosine(), None), "Set max_steps"),
        (lambda: start(ts.schedules.constant(0.1), None), "Set max_steps"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ts.UsageError, match=message):
        make()
