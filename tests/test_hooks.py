"""When hooks run, and what a callback can log."""

import pytest
import torch

import truestep as ts
from tests.support import (
    At,
    Crash,
    make_trainer,
    read_lines,
    saved_steps,
    stop_at,
    tagged,
)

STEP = ["step_start", "backward_start", "backward_end", "update_start", "update_end", "step_end"]
CLOSE = ["validation_start", "validation_end", "save_start", "save_end", "fit_end", "teardown"]


def trace(*callbacks):
    calls = []
    hooks = [name for name in vars(ts.Callback) if name.startswith(("on_", "setup", "teardown"))]
    methods = {name: lambda *_, name=name: calls.append(name.removeprefix("on_")) for name in hooks}
    tracer = type("Tracer", (ts.Callback,), methods)()
    options = {"callbacks": [tracer, *callbacks], "valid_data": tagged(2), "max_epochs": 1}
    return make_trainer(None, tagged(16), **options), calls


def test_the_order_of_hooks_over_a_stop_and_a_resume():
    trainer, calls = trace(stop_at(1))
    trainer.fit()
    assert calls == ["setup", "fit_start", "epoch_start", *STEP, *CLOSE]
    trainer, calls = trace()
    trainer.fit()
    assert calls == ["setup", "load_start", "load_end", "fit_start", *STEP, "epoch_end", *CLOSE]


def test_teardown_runs_after_an_error_and_unsaved_work_is_not_trusted():
    def crash_in_second_update(*_):
        if trainer.step == 1:
            raise Crash

    trainer, calls = trace()
    trainer.optimizers[0].register_step_post_hook(crash_in_second_update)
    with pytest.raises(Crash):
        trainer.fit()
    assert calls[-2:] == ["update_start", "teardown"]
    with pytest.raises(ts.UsageError, match="Build the model and the trainer again"):
        trainer.fit()


def test_logged_values_join_their_steps_line_as_they_were_at_the_time():
    class Logger(ts.Callback):
        counter = torch.zeros(1)

        def on_update_end(self, trainer):
            trainer.log({"mine/counter": self.counter.add_(1)})

    make_trainer(callbacks=[Logger()], max_steps=5, log={"every": 4}).fit()
    assert [(x["step"], x["mine/counter"]) for x in read_lines()] == [(n, n) for n in range(1, 6)]


def test_one_ranks_request_to_save_reaches_all(ranks):
    request = At(2, ts.Trainer.request_save, rank=1)
    ranks(2, lambda: make_trainer(callbacks=[request], max_steps=5).fit())
    assert saved_steps() == [2, 5]


def test_callbacks_of_one_class_each_get_their_own_state_back():
    class Counter(ts.Callback):
        def __init__(self, stride):
            self.stride, self.total = stride, torch.zeros(())

        def on_step_end(self, trainer):
            self.total += self.stride

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    for steps in (2, 5):
        counters = [Counter(1), Counter(10)]
        make_trainer(callbacks=counters, max_steps=steps).fit()
    assert [counter.total for counter in counters] == [5, 50]
