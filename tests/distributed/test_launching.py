import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.distributed.jobs import Job, free_port, is_running, listening_addresses, wait_until
from truestep.distributed import agent
from truestep.distributed.init import connect
from truestep.distributed.launch import launch_command
from truestep.distributed.placement import restart_count

# Ranks that do without torch start in no time.
PRELUDE = """
import os, signal, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def note(text): os.write(os.open("notes", os.O_WRONLY | os.O_CREAT | os.O_APPEND), f"{text}\\n".encode())
"""  # noqa: E501


def run(program, **options):
    return launch_command(["-c", PRELUDE + program], **{"nproc": 2, **options})


def notes():
    return sorted(Path("notes").read_text().splitlines()) if Path("notes").exists() else []


def test_a_failure_is_restarted_until_the_limit(capfd):
    program = "note(f'{attempt} {rank}'); sys.exit(7 if rank == 1 and attempt < 2 else 0)"
    assert run(program, max_restarts=1) == 7
    assert notes() == ["0 0", "0 1", "1 0", "1 1"]
    assert run(program, max_restarts=5) == 0
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("code", [2, 75, 128 + signal.SIGTERM])
def test_a_usage_error_or_a_deliberate_stop_is_not_restarted(code):
    assert run(f"note(attempt); sys.exit({code})", max_restarts=3) == code
    assert notes() == ["0", "0"]


def test_the_code_of_the_cause_is_reported_even_if_its_rank_exits_last():
    assert run("time.sleep(0.3 * rank); sys.exit(1 + rank)") == 2


def test_a_killed_rank_is_named_and_takes_the_others_with_it(monkeypatch, caplog):
    monkeypatch.setattr(agent, "_SECONDS_AFTER_FAILURE", 0.1)
    assert run("signal.raise_signal(9) if rank else time.sleep(600)") == 128 + 9
    assert "Rank 1 was ended by SIGKILL" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
@pytest.mark.usefixtures("default_sighup")
def test_a_signal_is_forwarded_and_ranks_have_time_to_save(number, monkeypatch):
    monkeypatch.setattr(agent, "_SECONDS_AFTER_FAILURE", 0)
    before = signal.getsignal(number)
    program = f"""
signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
note("ready")
while open("notes").read().count("ready") < 2: time.sleep(0.01)
if rank == 0: os.kill(os.getppid(), {number})
signal.sigwait([{number}])
time.sleep(0.3 * rank)
note("saved")
sys.exit(128 + {number})
"""
    assert run(program, max_restarts=1) == 128 + number
    assert notes().count("saved") == 2
    assert signal.getsignal(number) is before


def test_nohup_reaches_the_ranks():
    def launcher():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os._exit(run("os.killpg(0, signal.SIGHUP); time.sleep(0.1); note('alive')"))

    with Job(launcher, [{}]) as job:
        assert job.exit_codes() == [0]
    assert notes() == ["alive", "alive"]


def test_one_host_listens_on_loopback_alone_and_a_closed_output_is_harmless():
    def work():
        connect("cpu")
        print("more than a pipe holds" * 10_000)
        return listening_addresses(), listening_addresses(os.getppid())

    def launcher():
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        assert ts.launch(work, nproc=2) == ({"127.0.0.1"}, {"127.0.0.1"})

    with Job(launcher, [{}]) as job:
        assert job.exit_codes() == [0]


def test_ranks_do_not_outlive_a_killed_launcher():
    with Job(lambda: run("note(os.getpid()); time.sleep(600)"), [{}]) as job:
        wait_until(lambda: len(notes()) == 2)
        job.processes[0].kill()
        wait_until(lambda: not any(map(is_running, notes())))


def test_nodes_number_their_ranks_in_order():
    program = "note([os.environ[name] for name in ('RANK', 'LOCAL_RANK', 'WORLD_SIZE')])"
    meeting = {"nnodes": 2, "rendezvous": f"127.0.0.1:{free_port()}"}
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda n: run(program, node_rank=n, **meeting), (1, 0))) == [0, 0]
    assert notes() == [str([str(rank), str(rank % 2), "4"]) for rank in range(4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nproc": 0}, "nproc must be"),
        ({"max_restarts": -1}, "max_restarts must be"),
        ({"nnodes": 2}, "rendezvous must be"),
        ({"nnodes": 2, "rendezvous": "127.0.0.1"}, "rendezvous must be"),
        ({"nnodes": 2, "node_rank": 2}, "not one of the nodes"),
    ],
)
def test_impossible_flags_are_refused(options, message):
    with pytest.raises(ts.UsageError, match=message):
        run("", **options)


def test_launch_runs_a_closure_restarts_it_and_returns_rank_0s_result(capfd):
    weights = torch.ones(2, requires_grad=True)
    (3 * weights).sum().backward()  # a process that has run autograd cannot be forked
    gradient = weights.grad

    def work(scale):
        world, _ = connect("cpu")
        if world.rank == 1 and restart_count() == 0:
            raise KeyError("the cause")
        return world.all_gather_object(scale * world.rank * gradient)

    assert torch.stack(ts.launch(work, 2, nproc=2, max_restarts=1)).tolist() == [[0, 0], [6, 6]]
    output = capfd.readouterr().err
    assert output.count("Traceback") == 1
    assert output.index("the cause") < output.index("Rank 0 stops because another rank has gone")


def test_launch_raises_what_the_rank_raised():
    def work():
        raise ts.Interrupted(75, step=12)

    with pytest.raises(ts.Interrupted) as stop:
        ts.launch(work, nproc=1, max_restarts=1)
    assert (stop.value.code, stop.value.step) == (75, 12)
    assert "in work" in stop.value.__notes__[0]


def test_launch_names_what_it_cannot_copy():
    with pytest.raises(ts.UsageError, match=r"cannot copy.*lock"):
        ts.launch(print, threading.Lock(), nproc=2)


def test_launch_inside_a_launcher_just_calls(ranks):
    assert ranks(2, ts.launch, os.getpid, nproc=4) == ranks(2, os.getpid)
