"""The ways of losing checkpoints, as someone who calls `fit` meets them."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

import truestep as ts
from tests.checkpoint.support import file_of, flip, listing
from tests.support import (
    At,
    Crash,
    assert_close,
    assert_identical,
    crash_at,
    decay,
    make_trainer,
    plain_loop,
    read_lines,
    saved_steps,
    stop_at,
    tagged,
    tagger,
)
from truestep.checkpoint.lock import HOLDER
from truestep.checkpoint.storage import LocalStorage


def fit(*callbacks, **options):
    defaults = {"max_steps": 6, "checkpoint": {"every": 2}, "log": {"every": 1}}
    model = tagger(dropout=0.2, tied=True, frozen=True)
    return make_trainer(model, callbacks=callbacks, **defaults | options).fit()


def test_a_run_that_falls_back_past_damage_ends_as_an_unbroken_one(caplog):
    fit(run_dir="unbroken")
    with pytest.raises(Crash):
        fit(crash_at(5))
    flip(file_of(5, "state"))
    fit()
    assert "step 5 is damaged" in caplog.text
    assert_identical(ts.load_weights("run"), ts.load_weights("unbroken"))
    assert read_lines() == read_lines("unbroken")


def test_with_no_valid_checkpoint_the_run_and_its_log_stay_as_they_are():
    fit(stop_at(1))
    file_of(1, "manifest").unlink()
    before = listing("run")
    for _ in range(3):
        with pytest.raises(ts.CheckpointError, match=r"manifest\.json is missing"):
            fit()
    assert listing("run") == before


@pytest.mark.parametrize("failing", [4, 6])
def test_a_full_disk_in_the_writer_ends_the_run_and_older_checkpoints_stay(monkeypatch, failing):
    write = LocalStorage.write

    def fill(storage, path, *content):
        if f"step_00000{failing}/state" in path:
            storage.run("write", path, lambda: Path("/dev/full").write_bytes(b"x"))
        write(storage, path, *content)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "write", fill)
        with pytest.raises(ts.CheckpointError, match=f"Step {failing} was not saved.*No space"):
            fit()
    assert saved_steps() == list(range(2, failing, 2))
    assert not Path("run/summary.json").exists()
    assert fit().step == 6


def test_no_permission_is_found_before_the_first_step(monkeypatch):
    def refuse(path, *_):  # Permission bits would not stop root.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    Path("run").mkdir()
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(ts.CheckpointError, match=r"Cannot write run/.*Permission denied"):
        fit(crash_at(1))


def test_the_optimizer_steps_while_a_save_is_written(monkeypatch):
    go, write = threading.Event(), LocalStorage.write

    def held_back(storage, path, *content):
        assert "checkpoints" not in path or go.wait(60)
        write(storage, path, *content)

    monkeypatch.setattr(LocalStorage, "write", held_back)
    options = {"max_steps": 5, "checkpoint": {"every": 3}, "shuffle": False}
    make_trainer(callbacks=[At(5, lambda _: go.set())], **options).fit()
    assert_close(ts.load_weights("run", 3), plain_loop(tagger(), tagged(21), 8, 3))


def test_a_job_that_loses_its_folder_during_a_save_commits_nothing(monkeypatch):
    write = LocalStorage.write

    def taken_over(storage, path, *content):
        write(storage, path, *content)
        if "step_000004/weights" in path:
            write(storage, HOLDER, b'{"token": "theirs"}')

    monkeypatch.setattr(LocalStorage, "write", taken_over)
    with pytest.raises(ts.CheckpointError, match="in use by another job"):
        fit()
    assert not Path("run/checkpoints/step_000004/manifest.json").exists()


def test_a_second_trainer_is_refused_and_the_first_is_unharmed():
    def intrude(_):
        with pytest.raises(ts.CheckpointError, match=f"in use by .*process {os.getpid()}"):
            fit()

    assert fit(At(3, intrude)).step == 6
    assert [line["step"] for line in read_lines()] == [1, 2, 3, 4, 5, 6]


def test_the_best_checkpoints_are_the_same_after_a_crash_or_a_stop():
    options = {"valid_data": tagged(9, seed=1), "valid": {"every": 1, "mode": "max"}}
    options["checkpoint"] = {"every": 3, "keep_last": 1, "keep_best": 2}
    fit(run_dir="unbroken", **options)
    with pytest.raises(Crash):
        fit(crash_at(2), **options)
    fit(stop_at(4), **options)
    fit(**options)
    assert saved_steps() == saved_steps("unbroken") and len(saved_steps()) == 3
    assert_identical(ts.load_weights("run", "best"), ts.load_weights("unbroken", "best"))


def fit_version_1(**options):
    """`version_1` is this run with `callbacks=[stop_at(3)]`. It is never to be made again."""
    model = tagger(tied=True, frozen=True)
    return make_trainer(model, max_steps=6, shuffle=False, scheduler=decay, **options).fit()


def test_a_checkpoint_of_format_version_1_resumes(caplog):
    shutil.copytree(Path(__file__).with_name("version_1"), "run")
    steps = []
    fit_version_1(callbacks=[At(step, lambda t: steps.append(t.step)) for step in range(7)])
    assert steps == [4, 5, 6] and "damaged" not in caplog.text
    expected = plain_loop(tagger(tied=True, frozen=True), tagged(21), 8, 6, scheduler=decay)
    assert_close(ts.load_weights("run"), expected, 1e-5)
