"""The host buffers, and the branches that a GPU takes, run here against an imitated CUDA."""

import gc
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import truestep as ts
from tests.checkpoint.support import opened
from tests.support import assert_close, make_trainer, plain_loop, tagged, tagger
from truestep.checkpoint import staging
from truestep.checkpoint.load import open_checkpoint, read_tensors
from truestep.distributed.group import Group


class SlowSideStream:
    """A CUDA stream and its event. It runs each copy as late as CUDA would be allowed to."""

    def __init__(self):
        self.queue, self.pinned, self.current = [], {}, False
        self.deferred_copies = 0
        self._lock, self._idle = threading.Lock(), threading.Event()

    @contextmanager
    def as_current(self, _):
        self.current = True
        yield
        self.current = False

    def wait_stream(self, _):
        self._idle.clear()

    def record_event(self, _):
        return self

    def wait_event(self, _):
        with self._lock:
            while self.queue:
                self.queue.pop()()
            self._idle.set()

    def synchronize(self):
        while not self._idle.wait(0.001):
            if threading.current_thread().awaited:  # Training is waiting, so time can pass.
                self.wait_event(self)


@pytest.fixture
def cuda(monkeypatch):
    stream, copy = SlowSideStream(), torch.Tensor.copy_

    def copy_later(target, source, non_blocking=False):
        if not stream.current:
            return copy(target, source, non_blocking)
        stream.deferred_copies += 1
        return stream.queue.append(lambda: copy(target, source))

    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: stream.pinned.update({address: size}),
        cudaHostUnregister=stream.pinned.pop,
    )
    monkeypatch.setattr(staging, "on_gpu", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "stream", stream.as_current)
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: None)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda _: None)
    return stream


def test_a_side_stream_copy_holds_one_steps_values(cuda):
    weight, buffer, base = torch.nn.Parameter(torch.zeros(9)), torch.zeros(9), torch.ones(999)
    tree = {"model": {"weight": weight, "buffer": buffer, "base": base}}
    with opened(keep_last=3) as checkpoints:
        for step in range(3):
            checkpoints.save(step, tree, frozen={"base"})
            buffer.add_(1)
            checkpoints.wait_for_staging()
            weight.data.add_(1)
            base.data[500] += step
        assert len(cuda.pinned) == 1
    assert cuda.deferred_copies == 3 and not cuda.pinned
    for step in range(3):
        saved = ts.load_weights("run", step)
        assert (saved["weight"] == step).all() and (saved["buffer"] == step).all()
        assert saved["base"][500] == (2 if step == 2 else 1)


def test_the_imitation_shows_a_forgotten_wait_for_staging(cuda):
    weight = torch.nn.Parameter(torch.zeros(9))
    with opened() as checkpoints:
        checkpoints.save(1, {"model": {"weight": weight}})
        weight.data.add_(1)
    assert ts.load_weights("run")["weight"].all()


class Decay(ts.Callback):
    """Changes the weights before the step, which the copy must also be finished for."""

    def on_step_start(self, trainer):
        trainer.model[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("callbacks", [list, lambda: [ts.EMA(0.5)], lambda: [Decay()]])
def test_the_trainer_waits_for_the_side_stream_before_any_change(callbacks, request):
    def fit(run_dir):
        saves = {"every": 1, "keep_last": 4}
        options = {"max_steps": 4, "shuffle": False, "checkpoint": saves, "run_dir": run_dir}
        make_trainer(tagger(frozen=True), callbacks=callbacks(), **options).fit()
        trees = [read_tensors(open_checkpoint(run_dir, step).tree) for step in (1, 2, 3)]
        return [[tree.get(key) for key in ("model", "optimizer", "average")] for tree in trees]

    expected, cuda = fit("cpu"), request.getfixturevalue("cuda")
    assert repr(fit("run")) == repr(expected) and cuda.deferred_copies
    if not callbacks():
        weights = plain_loop(tagger(frozen=True), tagged(21), 8, 2)
        assert_close(ts.load_weights("run", 2), weights)


def is_mapped(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return True
    return False


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_gets_no_copy_of_the_buffers_and_never_unpins_them(cuda):
    staged = staging.Stager(Group()).stage({"model": {"w": torch.ones(1 << 22)}}, set())
    middle = staged.buffers[0].views[0][1 << 21 :].data_ptr()
    if (child := os.fork()) == 0:
        inherited = is_mapped(middle)
        del staged
        gc.collect(1)
        os._exit(0 if cuda.pinned and not inherited else 1)
    assert os.waitpid(child, 0)[1] == 0 and is_mapped(middle)
