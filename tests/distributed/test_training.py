"""Whole runs in real processes, which are signalled, killed and made to fail."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
from torch.testing import assert_close

import truestep as ts
from tests.distributed import script
from tests.distributed.jobs import (
    ROOT,
    SOURCE,
    Command,
    Job,
    by_hand,
    free_port,
    is_running,
    wait_until,
)
from tests.distributed.script import At, Noisy, fit, pause
from truestep.distributed.launch import launch_command

PAUSED = Path("paused")


def events(kind):
    lines = map(json.loads, Path("run/events.jsonl").read_text().splitlines())
    return [line for line in lines if kind in line.values()]


@pytest.fixture
def assert_unbroken(ranks):
    """Checks that `run` has ended where two undisturbed ranks end."""

    def check():
        ranks(2, fit, run_dir="unbroken")
        assert_close(ts.load_weights("run"), ts.load_weights("unbroken"), rtol=0, atol=0)

    return check


def stopped_at(*callbacks, **settings):
    with pytest.raises(ts.Interrupted) as stop:
        fit(*callbacks, **settings)
    return stop.value.code, stop.value.step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_stops_all_at_one_step(ranks, number, assert_unbroken):
    stops = ranks(2, stopped_at, At(6, partial(signal.raise_signal, number)))
    assert stops == [(128 + number, 6)] * 2
    assert Path("run/checkpoints/step_000006").is_dir()
    ranks(2, fit)
    assert_unbroken()


def test_a_signal_to_one_rank_during_validation(ranks, assert_unbroken):
    armed = []

    def fault(index):
        if armed and index > 12:
            signal.raise_signal(signal.SIGTERM)

    arm = At(5, lambda: armed.append(True))
    assert ranks(2, stopped_at, arm, valid_data=Noisy(31, fault)) == [(143, 5)] * 2
    ranks(2, fit)
    assert_unbroken()
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "valid/loss" in line] == [5, 10, 12]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_every_process_spares_the_loader_workers(ranks, number, assert_unbroken):
    with Job(partial(fit, At(6, pause), num_workers=1), by_hand(2)) as job:
        wait_until(PAUSED.exists)
        job.send(number)
        PAUSED.unlink()
        assert job.exit_codes() == [128 + number] * 2
        assert "Traceback" not in job.output
    ranks(2, fit)
    assert_unbroken()


def test_a_killed_rank_ends_the_job_and_the_run_resumes(ranks, assert_unbroken):
    die = At(10, partial(signal.raise_signal, signal.SIGKILL), rank=0)
    with Job(partial(fit, die, num_workers=1), by_hand(2)) as job:
        assert job.exit_codes() == [-signal.SIGKILL, 1]
        assert "Traceback" not in job.output
        ranks(2, fit)  # whatever has become of the dead rank's workers
    assert events("resume")
    assert_unbroken()


def go_wrong(*_):
    if os.environ["RANK"] == "1":
        raise KeyError("the cause")


@pytest.mark.parametrize(
    "work",
    [partial(fit, At(4, go_wrong)), partial(fit, data=Noisy(29, go_wrong), num_workers=1)],
    ids=["beside a save", "in a worker"],
)
def test_an_exception_on_one_rank_is_shown_first_and_ends_all(work):
    with Job(work, by_hand(2)) as job:
        assert job.exit_codes() == [1, 1]
        assert job.output.index("in go_wrong") < job.output.index("Rank 0 stops because")
        assert "by peer" not in job.output


def test_a_stalled_rank_is_named():
    with Job(partial(fit, At(6, pause), guard={"stall": "1 second"}), by_hand(2)) as job:
        assert job.exit_codes() == [1, 1]
        assert "Rank 1 made no progress for 1 seconds. Rank 0 waited." in job.output
        assert "in pause" in job.output


def stuck_here(*_):
    time.sleep(60)


@pytest.mark.parametrize(
    "call",
    [
        lambda make: make(optimizer=stuck_here),
        lambda make: make(loss=stuck_here).evaluate(Noisy(4)),
        lambda make: make().predict(Noisy(4), stuck_here),
    ],
    ids=["Trainer", "evaluate", "predict"],
)
def test_a_hang_outside_fit_is_an_error(call):
    loss = ts.Supervised(torch.nn.CrossEntropyLoss())
    make = partial(
        ts.Trainer, torch.nn.Linear(4, 4), loss=loss, config={"guard": {"stall": "1 second"}}
    )
    with pytest.raises(ts.TrainingError, match="in stuck_here"):
        call(make)


def test_a_hangup_saves_and_exits_with_its_code_after_the_output_has_closed():
    def hang_up():
        reader, writer = os.pipe()
        os.close(reader)
        for stream in (1, 2):
            os.dup2(writer, stream)
        os.killpg(0, signal.SIGHUP)

    def launcher():
        os._exit(launch_command(["-c", program], nproc=2))

    program = f"import pickle; pickle.loads({cloudpickle.dumps(partial(fit, At(6, hang_up, 0)))})()"
    with Job(launcher, [{"PYTHONPATH": f"{SOURCE}:{ROOT}"}]) as job:
        assert job.exit_codes() == [128 + signal.SIGHUP]
    assert list(Path("run/checkpoints").glob("step_00000[67]"))


def test_slow_validation_and_saving_are_no_stall(ranks):
    class SlowSave(ts.Callback):
        def on_save_start(self, trainer):
            time.sleep(1.5 * trainer.ranks.rank)

    slow = Noisy(31, lambda _: time.sleep(0.1))
    results = ranks(2, fit, SlowSave(), valid_data=slow, max_steps=2, guard={"stall": "1 second"})
    assert [result.step for result in results] == [2, 2]


def test_max_restarts_resumes_after_a_kill(monkeypatch, assert_unbroken):
    monkeypatch.setenv("PAUSE", "1")
    launcher = lambda: os._exit(launch_command([script.__file__], nproc=2, max_restarts=1))  # noqa: E731
    with Job(launcher, [{}]) as job:
        wait_until(PAUSED.exists)
        os.kill(int(PAUSED.read_text()), signal.SIGKILL)
        assert job.exit_codes() == [0]
    assert events("resume")
    assert_unbroken()


def test_torchruns_orphans_end_by_themselves(ranks, assert_unbroken):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    with Command(*torchrun, script.__file__, PAUSE="1") as command:
        wait_until(PAUSED.exists)
        command.process.kill()
        wait_until(lambda: not is_running(PAUSED.read_text()))
        wait_until(lambda: command.output.count("stops because") == 2)
    ranks(2, fit)
    assert events("resume")
    assert_unbroken()


@pytest.mark.parametrize(
    "launcher",
    [
        "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={port}",
        "deepspeed.launcher.runner --hostfile=none --num_accelerators=2 --master_port={port}",
    ],
    ids=["accelerate", "deepspeed"],
)
def test_other_launchers(launcher, assert_unbroken):
    pytest.importorskip(launcher.partition(".")[0])
    with Command("-m", *launcher.format(port=free_port()).split(), script.__file__) as command:
        assert command.exit_code() == 0
    assert_unbroken()


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The names of two network namespaces, joined by a link that is called `wire` in each."""
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("needs root and iproute2")
    names = [f"truestep-{os.getpid()}-{node}" for node in range(2)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], *f"link add wire type veth peer name wire netns {names[1]}".split())
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode()}")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_cut_link_is_an_error_and_the_restart_resumes(hosts, assert_unbroken):
    def node(number):
        program = (
            "import sys; from truestep.distributed.launch import launch_command; "
            f"sys.exit(launch_command([{script.__file__!r}], nproc=1, nnodes=2, "
            f"node_rank={number}, rendezvous='192.0.2.1:29500', max_restarts=1))"
        )
        variables = {"PAUSE": "1", "STALL": "2 seconds"}
        return Command("-c", program, prefix=("ip", "netns", "exec", hosts[number]), **variables)

    with node(0) as first, node(1) as second:
        wait_until(PAUSED.exists)
        ip("-n", hosts[1], "link", "set", "wire", "down")
        PAUSED.unlink()
        wait_until(lambda: "Restarting" in first.output and "Restarting" in second.output)
        assert "Rank 1 could not be heard by rank 0 for 2 seconds" in first.output
        assert "Rank 0 could not be heard by rank 1 for 2 seconds" in second.output
        ip("-n", hosts[1], "link", "set", "wire", "up")
        assert [first.exit_code(), second.exit_code()] == [0, 0]
    assert events("resume")
    assert_unbroken()


def test_gloo_finds_its_interface_where_the_masters_name_is_loopback_on_the_master(hosts):
    def work():
        with Path("/run/netns", hosts[int(os.environ["RANK"])]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        assert fit(max_steps=1).step == 1

    first, second = by_hand(2)
    variables = [first | {"MASTER_ADDR": "127.0.1.1"}, second | {"MASTER_ADDR": "192.0.2.1"}]
    with Job(work, variables) as job:
        assert job.exit_codes() == [0, 0]


def test_a_run_survives_chaos():
    with Command("-m", "benchmarks.chaos", "--kills=8") as command:
        assert command.exit_code() == 0
        assert command.output.count("identical") == 2


@pytest.mark.parametrize(("code", "requeued"), [(0, False), (1, False), (75, True), (138, True)])
def test_the_slurm_example_requeues_only_a_saved_run(code, requeued):
    for name, body in {"srun": f"exit {code}", "scontrol": 'echo "$@"'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    variables = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "81"}
    done = subprocess.run([ROOT / "examples/slurm.sh"], env=variables, capture_output=True)
    assert (done.returncode, done.stdout) == (code, b"requeue 81\n" * requeued)


def contrastive_weights(run_dir):
    def loss(model, batch):
        queries, keys = model(torch.cat(batch)).chunk(2)
        keys, offset = ts.all_gather(keys, return_offset=True)
        targets = offset + torch.arange(len(queries))
        return torch.nn.functional.cross_entropy(queries @ keys.T, targets)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.BatchNorm1d(3))
    ts.Trainer(
        model,
        torch.utils.data.TensorDataset(*torch.randn(2, 16, 4)),  # the last step has two samples
        loss=loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        config=ts.Config(
            run_dir=run_dir, batch_size=7, max_epochs=2, parallel={"sync_batch_norm": True}
        ),
    ).fit()
    return model.state_dict()


def test_gathers_and_batch_norm_train_as_on_one_process(ranks):
    expected = contrastive_weights("one")
    for weights in ranks(3, contrastive_weights, "three"):
        assert_close(weights, expected)
