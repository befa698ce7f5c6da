import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

import truestep as ts
from tests.checkpoint.support import listing
from tests.distributed.jobs import wait_until
from tests.metrics.logs import open_log, write_steps
from tests.support import (
    At,
    Crash,
    assert_identical,
    crash_at,
    make_trainer,
    read_lines,
    stop_at,
    tagged,
)
from truestep.checkpoint.catalog import Catalog
from truestep.metrics.trackers import threads


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(threads, "PERIOD", 0.01)


class Recorder(ts.Tracker):
    def __init__(self):
        self.runs, self.lines, self.statuses, self.threads = [], [], [], set()

    def start(self, run):
        self.runs.append(run)

    def log(self, step, values):
        self.threads.add(threading.current_thread())
        self.lines.append((step, values))

    def finish(self, status):
        self.statuses.append(status)

    @property
    def steps(self):
        return [step for step, _ in self.lines]


class Down(Recorder):
    def start(self, run):
        raise ConnectionError("no route to https://me:hunter2@tracker.example")


def test_a_tracker_gets_settings_and_every_kind_of_value_off_the_training_thread():
    values = {"a": 1.0, "b": ts.Text("b"), "c": ts.Image([[0, 9]]), "d": ts.Table(["x"], [[1]])}
    log = open_log(trackers=(tracker := Recorder()), config={"lr": 0.1, "token": "hunter2"})
    log.write(3, values)
    log.close("finished")
    assert tracker.runs[0].config == {"lr": 0.1, "token": "***"}
    assert (tracker.lines, tracker.statuses) == ([(3, values)], ["finished"])
    assert threading.current_thread() not in tracker.threads


def test_what_a_tracker_missed_is_filled_in_on_resume(caplog):
    log = open_log(trackers=Down())
    write_steps(log, [1, 2])
    state = log.position()
    log.close("stopped")
    (warning,) = caplog.messages
    assert "no route" in warning
    assert "hunter2" not in warning

    log = open_log(trackers=(tracker := Recorder()), state=state, step=2)
    write_steps(log, [3])
    log.close("finished")
    assert tracker.steps == [1, 2, 3]


def test_a_run_with_no_checkpoint_continues_unless_its_settings_changed():
    tracker = Recorder()
    for lr, last in [(0.1, 2), (0.1, 3), (0.2, 2)]:
        log = open_log(trackers=tracker, config={"lr": lr})
        write_steps(log, range(1, last + 1))
        log.close("failed")
    first, again, changed = (run.id for run in tracker.runs)
    assert first == again != changed
    assert tracker.steps == [1, 2, 3, 1, 2]


def test_a_run_whose_first_save_never_finished_continues_its_trackers_run(monkeypatch):
    def refuse(*_):
        raise OSError("the job ends here")

    log = {"every": 1, "trackers": (tracker := Recorder())}
    with monkeypatch.context() as patch, pytest.raises(ts.CheckpointError):
        patch.setattr(Catalog, "commit", refuse)
        make_trainer(max_steps=2, log=log).fit()
    make_trainer(max_steps=2, log=log).fit()
    shutil.rmtree("run/checkpoints")
    make_trainer(max_steps=2, log=log).fit()
    failed, retried, started_again = (run.id for run in tracker.runs)
    assert failed == retried != started_again


def test_a_tracker_recovers_from_errors_with_one_warning(caplog):
    recovered = threading.Event()

    class Flaky(Recorder):
        failures = 3

        def start(self, run):
            super().start(run)
            assert len(self.runs) > 1, "the network is not up yet"

        def log(self, step, values):
            assert step != 2, "a value that it cannot take"
            super().log(step, values)

        def flush(self):
            self.failures -= 1
            assert self.failures < 0, "the server is down"
            recovered.set()

    log = open_log(trackers=(tracker := Flaky()))
    write_steps(log, [1, 2, 3])
    assert recovered.wait(60)
    write_steps(log, [4])
    log.close("finished")
    assert (tracker.steps, tracker.statuses) == ([1, 3, 4], ["finished"])
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_tracker_that_hangs_holds_up_neither_the_run_nor_other_trackers(
    method, monkeypatch, caplog
):
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.5)
    stuck, healthy, release = ts.Tracker(), Recorder(), threading.Event()
    setattr(stuck, method, lambda *_: release.wait())
    result = make_trainer(max_steps=4, log={"every": 1, "trackers": [stuck, healthy]}).fit()
    release.set()
    assert (result.step, sorted(set(healthy.steps))) == (4, [1, 2, 3, 4])
    assert sum("does not answer" in message for message in caplog.messages) == 1


def test_a_missing_package_is_refused_before_any_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    trainer = make_trainer(max_steps=2, log={"trackers": "wandb"})
    with pytest.raises(ts.UsageError, match=r"pip install 'truestep\[wandb\]'"):
        trainer.fit()
    assert trainer.step == 0


def test_something_that_is_no_tracker_is_refused():
    with pytest.raises(ts.UsageError, match=r"subclass of ts\.Tracker"):
        open_log(trackers=Recorder)


def test_files_planted_in_a_run_cannot_redirect_a_write():
    Path("run/trackers").mkdir(parents=True)
    Path("run/trackers/id").write_text("/../../../outside")
    Path("mine.txt").write_text("mine")
    Path("run/trackers/.id.partial").symlink_to(Path("mine.txt").absolute())
    open_log(trackers=(tracker := Recorder()), state={"length": 0}).close("finished")
    assert tracker.runs[0].id.isalnum()
    assert Path("mine.txt").read_text() == "mine"


@pytest.mark.parametrize("built_in", [[], ["tensorboard"]])
def test_trackers_write_nothing_into_a_folder_that_another_run_has_taken(built_in, monkeypatch):
    for name in built_in:
        pytest.importorskip(name)
    monkeypatch.setattr(threads, "PERIOD", 60)  # so that the lines are still unsent at the end
    tracker, reading, theirs = Recorder(), threading.Event(), {}
    tracker.resume = lambda sent: reading.set() or sent

    def take(_):
        assert reading.wait(30)
        if built_in:  # TensorBoard writes the settings first, from a thread of its own.
            wait_until(lambda: b"max_steps" in b"".join(listing("run/tensorboard").values()))
        Path("run").rename("renamed")
        make_trainer(max_steps=1, log={"trackers": [Recorder(), *built_in]}).fit()
        theirs.update(listing("run"))

    log = {"every": 1, "trackers": [tracker, *built_in]}
    with pytest.raises(ts.CheckpointError):
        make_trainer(max_steps=6, log=log, callbacks=[At(3, take)]).fit()
    assert listing("run") == theirs
    assert tracker.statuses == ["failed"]


def test_a_run_in_an_object_store_continues_its_trackers_run():
    tracker = Recorder()
    for limit in (2, 4):
        log = {"every": 1, "trackers": tracker}
        make_trainer(run_dir="memory://tracked/run", max_steps=limit, log=log).fit()
    assert tracker.runs[0].id == tracker.runs[1].id
    assert [step for step, values in tracker.lines if "train/loss" in values] == [1, 2, 3, 4]


def broken_and_unbroken():
    def fit(run_dir, tracker, *callbacks):
        settings = {"log": {"every": 1, "trackers": tracker}, "checkpoint": {"every": 4}}
        make_trainer(
            run_dir=run_dir, max_steps=12, valid_data=tagged(5), callbacks=callbacks, **settings
        ).fit()

    fit("whole", whole := Recorder())
    broken = Recorder()
    for step in (3, 7):
        with pytest.raises(Crash):
            fit("broken", broken, crash_at(step))
    fit("broken", broken, stop_at(9))
    fit("broken", broken)

    def values(tracker):
        flat = [(step, *item) for step, line in tracker.lines for item in line.items()]
        return [value for value in flat if not value[1].startswith("perf/")]

    return values(whole), values(broken), {run.id for run in broken.runs}, broken.statuses


@pytest.mark.parametrize("size", [1, 2])
def test_a_run_that_crashes_and_stops_reaches_its_tracker_as_an_unbroken_one(size, ranks):
    (whole, broken, ids, statuses), *others = ranks(size, broken_and_unbroken)
    assert len(whole) > 12
    assert broken == whole
    assert (len(ids), statuses) == (1, ["failed", "failed", "stopped", "finished"])
    assert read_lines("broken") == read_lines("whole")
    assert all(not statuses for *_, statuses in others)


def fit_until_killed(run_dir, step):
    threads.PERIOD, period = 0.01, threads.PERIOD
    kill = At(step, lambda trainer: os.kill(os.getpid(), signal.SIGKILL), rank=0)
    settings = {"log": {"every": 1, "trackers": "tensorboard"}, "checkpoint": {"every": 4}}
    callbacks = [ts.EMA(0.9), ts.Norms(), kill]
    make_trainer(
        run_dir=run_dir, max_steps=12, valid_data=tagged(5), callbacks=callbacks, **settings
    ).fit()
    threads.PERIOD = period


@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_run_ends_with_the_log_the_curves_and_the_average_of_an_unbroken_one(size, ranks):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def curves(run_dir):
        events = reader.EventAccumulator(f"{run_dir}/tensorboard").Reload()
        names = [name for name in events.Tags()["scalars"] if not name.startswith("perf/")]
        return {name: [(each.step, each.value) for each in events.Scalars(name)] for name in names}

    with pytest.raises(RuntimeError):
        ranks(size, fit_until_killed, "killed", 11)
    for run_dir in ("killed", "whole"):
        ranks(size, fit_until_killed, run_dir, None)

    assert len(curves("whole")["train/loss"]) == 12
    assert curves("killed") == curves("whole")
    assert read_lines("killed") == read_lines("whole")
    assert_identical(ts.load_weights("killed"), ts.load_weights("whole"))
