"""A live run whose folder is renamed, deleted or taken, and disks that have no `flock`."""

import errno
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import truestep as ts
from tests.checkpoint.support import listing, opened, resumed_step, save_steps, state_at, world
from tests.support import At, assert_identical, make_trainer, saved_steps, tagger
from truestep.checkpoint import lock
from truestep.checkpoint.run_dir import RunDirectory
from truestep.checkpoint.storage import LocalStorage
from truestep.distributed.group import Group


def fit(*callbacks, **options):
    defaults = {"max_steps": 6, "log": {"every": 1}}
    model = tagger(dropout=0.2, frozen=True)
    return make_trainer(model, callbacks=callbacks, **defaults | options).fit()


def rename():
    Path("run").rename("renamed")


def delete():
    shutil.rmtree("run")


@pytest.mark.parametrize("lose", [rename, delete])
def test_a_run_that_loses_its_folder_fails_and_its_state_is_saved_beside_it(lose):
    fit(run_dir="unbroken")
    with pytest.raises(ts.CheckpointError, match="run was renamed or deleted") as raised:
        fit(At(3, lambda _: lose()))
    assert not Path("run").exists()
    (rescued,) = Path().resolve().glob("run-rescued-*")
    assert f"saved to {rescued}" in str(raised.value)
    fit(run_dir=rescued)
    assert_identical(ts.load_weights(rescued), ts.load_weights("unbroken"))


@pytest.mark.parametrize("lose", [rename, delete])
def test_a_run_never_writes_into_the_new_run_that_took_its_name(lose):
    theirs = {}

    def take(_):
        lose()
        fit(max_steps=2, seed=1)
        theirs.update(listing("run"))

    with pytest.raises(ts.CheckpointError):
        fit(At(3, take))
    assert listing("run") == theirs and saved_steps() == [2]


def test_a_folder_that_is_lost_after_the_last_save_is_still_an_error():
    with pytest.raises(ts.CheckpointError, match="renamed or deleted"), opened() as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.wait()
        delete()
    assert not Path("run").exists()


@pytest.mark.parametrize("writes_before", range(7))
def test_a_folder_that_changes_hands_anywhere_in_a_save_is_left_alone(writes_before, monkeypatch):
    save_steps([1], "other")
    theirs, writes, write = listing("other"), iter(range(100)), LocalStorage.write

    def overtaken(storage, *arguments):
        if next(writes) == writes_before:
            rename()
            Path("other").rename("run")
        write(storage, *arguments)

    with pytest.raises(ts.CheckpointError), opened(keep_last=1) as checkpoints:
        monkeypatch.setattr(LocalStorage, "write", overtaken)
        for step in (1, 2):
            checkpoints.save(step, state_at(step + 5), frozen={"base"})
    assert listing("run") == theirs


def test_confirm_reads_no_file_while_the_folder_is_unchanged(monkeypatch):
    with pytest.raises(ts.CheckpointError), RunDirectory("run", Group()) as folder:
        folder.confirm()
        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "read", pytest.fail)
            folder.confirm()
        rename()
        with RunDirectory("run", Group()), pytest.raises(lock.LockLostError, match="in use by"):
            folder.confirm()


def save_after_a_rename():
    with pytest.raises(lock.LockLostError) as raised, opened() as checkpoints:
        world().run_on_rank0(rename)
        checkpoints.save(1, state_at(1), frozen={"base"})
    return str(raised.value)


def test_all_ranks_save_a_lost_run_to_the_same_folder(ranks):
    first, second = ranks(2, save_after_a_rename)
    assert first == second
    assert resumed_step(re.search(r"saved to (\S+)\.", first)[1]) == 1


NO_FLOCK = """
import fcntl, os, socket, sys
def unsupported(*_):
    raise OSError(int(sys.argv[1]), "no flock")
fcntl.flock, socket.gethostname = unsupported, lambda: "another-host"
from truestep.checkpoint import lock, storage
folder = storage.LocalStorage("run")
folder.write(".truestep/run", b"run")
lock.RENEW_SECONDS = 0.02
lock.Lock(folder).acquire()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("code", "has_flock"), [(errno.ENOSYS, False), (errno.ENOLCK, False), (errno.ENOSYS, True)]
)
def test_without_flock_a_live_job_is_respected_and_a_killed_one_is_not(
    code, has_flock, monkeypatch
):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.02)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NO_FLOCK, str(code)], **pipes) as job:
        job.stdout.readline()
        with pytest.raises(ts.CheckpointError, match=f"process {job.pid} on another-host"):
            fit()
        job.kill()
    assert json.loads(Path("run", lock.HOLDER).read_text())["host"] == "another-host"
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    assert fit().step == 6


def test_a_writer_that_outlives_the_lock_changes_nothing():
    with RunDirectory("run", Group()) as folder:
        pass
    with pytest.raises(lock.LockLostError):
        folder.storage.write("late")
    assert not Path("run/late").exists()


def test_a_folder_that_is_lost_while_the_last_save_is_written_is_rescued(monkeypatch):
    fit(run_dir="unbroken")
    write = LocalStorage.write

    def overtaken(storage, path, *content):
        if storage.url == "run" and "weights-" in path:
            delete()
        write(storage, path, *content)

    monkeypatch.setattr(LocalStorage, "write", overtaken)
    with pytest.raises(ts.CheckpointError, match="renamed or deleted"):
        fit()
    (rescued,) = Path().glob("run-rescued-*")
    assert_identical(ts.load_weights(rescued), ts.load_weights("unbroken"))


def fit_on_ranks_and_lose_the_folder():
    with pytest.raises(ts.CheckpointError, match="renamed or deleted"):
        fit(At(3, lambda _: rename(), rank=0))


def test_a_run_on_two_ranks_is_rescued(ranks):
    ranks(2, fit_on_ranks_and_lose_the_folder)
    (rescued,) = Path().glob("run-rescued-*")
    assert saved_steps(rescued) and not Path("run").exists()
