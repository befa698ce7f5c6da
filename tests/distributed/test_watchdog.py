import contextlib
import ctypes
import importlib.util
import io
import os
import pdb
import signal
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn

from tests.distributed.jobs import Job, by_hand, wait_until
from truestep.distributed import stalls, watchdog
from truestep.distributed.group import Group
from truestep.distributed.init import connect
from truestep.distributed.watchdog import Watchdog
from truestep.errors import TrainingError

TIMEOUT = 1.0
LONG = 1.5 * TIMEOUT


def watched(work, timeout=TIMEOUT):
    """A rank that calls `work(dog, world)` between two collectives."""
    watchdog._GRACE_SECONDS = 0.5
    world, _ = connect("cpu")
    with Watchdog(world, timeout) as dog:
        world.all_gather_object(None)
        dog.heartbeat()
        print("watching", flush=True)
        work(dog, world)
        world.all_gather_object(None)


def stuck_here():
    time.sleep(600)


def test_a_stall_raises_with_the_stack():
    expected = pytest.raises(TrainingError, match=r"(?s)Rank 0 made no progress.*in stuck_here")
    with expected, Watchdog(Group(), 0.2):
        stuck_here()


def deadlock(library):
    """Lock a mutex twice, in C. No signal ends that."""
    mutex = ctypes.create_string_buffer(128)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["without GIL", "with GIL"])
def test_a_process_stuck_in_c_exits_with_its_stack(library):
    with Job(partial(watched, lambda *_: deadlock(library(None)), 0.4), [{}]) as job:
        assert job.exit_codes() != [0]
        assert "error: Rank 0" in job.output
        assert "in deadlock" in job.output


def test_the_stuck_rank_is_told_from_those_that_wait_for_it():
    def work(dog, world):
        model = nn.parallel.DistributedDataParallel(
            nn.Linear(2, 2), process_group=world.process_group
        )
        if world.rank == 2:
            stuck_here()
        if world.rank == 1:  # being patient while it waits excuses nobody
            with dog.patient("saving"):
                world.all_gather_object(None)
        model(torch.ones(2)).sum().backward()  # rank 0's stack shows no collective

    with Job(partial(watched, work), by_hand(3)) as job:
        assert job.exit_codes() == [1, 1, 1]
        assert job.output.count("Rank 2 made no progress for 1 seconds. Ranks 0, 1 waited.") == 1
        assert "in stuck_here" in job.output
        assert "Traceback" not in job.output


def test_a_frozen_rank_is_named_even_in_a_patient_phase():
    def work(dog, world):
        with dog.patient("saving"):
            if world.rank == 1:
                signal.raise_signal(signal.SIGSTOP)
            stuck_here()

    with Job(partial(watched, work), by_hand(2)) as job:
        wait_until(lambda: job.processes[0].exitcode == 1)
        assert "Rank 1 could not be heard by rank 0" in job.output


def test_an_exception_ends_a_rank_that_no_collective_would_tell():
    def work(dog, world):
        if world.rank == 1:
            raise KeyError("the cause")
        stuck_here()

    with Job(partial(watched, work, None), by_hand(2)) as job:
        assert job.exit_codes() == [1, 1]
        first, then = job.output.split("KeyError: 'the cause'")
        assert "error" not in first
        assert "Rank 0 stops because rank 1 failed with KeyError" in then


def compile_slowly():
    def backend(graph, _):
        time.sleep(LONG)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def sit_in_a_debugger():
    class SlowPerson(io.StringIO):
        def readline(self):
            time.sleep(LONG)
            return "continue\n"

    pdb.Pdb(stdin=SlowPerson(), stdout=io.StringIO(), nosigint=True).set_trace()
    return "continued"


def test_a_healthy_run_is_left_alone():
    def work(dog, world):
        if world.rank == 1:
            compile_slowly()
            dog.heartbeat()
            sit_in_a_debugger()
        world.all_gather_object(None)
        with dog.patient("saving"):
            time.sleep(LONG if world.rank == 0 else 0)
            world.all_gather_object(None)
        for _ in range(15 if world.rank == 0 else 0):  # one rank's progress counts for all
            time.sleep(TIMEOUT / 10)
            dog.heartbeat()
        world.all_gather_object(None)
        print("stepping", flush=True)
        for _ in range(10):
            time.sleep(TIMEOUT / 10)
            dog.heartbeat()

    with Job(partial(watched, work), by_hand(2)) as job:
        wait_until(lambda: "stepping" in job.output or "error" in job.output)
        job.send(signal.SIGSTOP)
        time.sleep(LONG)
        job.send(signal.SIGCONT)
        assert job.exit_codes() == [0, 0]


def test_the_modules_that_count_as_compiling_exist():
    for name in ("compile_fx", "async_compile", "codecache", "autotune_process"):
        assert importlib.util.find_spec(f"torch._inductor.{name}")
    assert importlib.util.find_spec("torch._functorch.aot_autograd")


def test_code_that_has_been_compiled_is_no_excuse():
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: stuck_here())
    with pytest.raises(TrainingError, match="stuck_here"), Watchdog(Group(), 0.2):
        compiled(torch.ones(1))


def leftovers():
    threads = [thread for thread in threading.enumerate() if "watchdog" in thread.name]
    return threads, os.listdir("/dev/fd")  # noqa: PTH208


def test_many_calls_share_one_thread_and_nothing_is_left_behind():
    wait_until(lambda: not leftovers()[0])
    before, handler = leftovers(), signal.getsignal(signal.SIGURG)
    threads = set()
    for _ in range(1000):
        with Watchdog(Group(), 0.8) as dog, dog:
            threads.update(leftovers()[0])
    assert len(threads) == 1
    assert signal.getsignal(signal.SIGURG) == handler
    wait_until(lambda: leftovers() == before)


def test_the_outer_call_is_still_watched_after_an_inner_one():
    with pytest.raises(TrainingError, match="stuck_here"), Watchdog(Group(), 0.2) as dog:
        with dog, Watchdog(Group(), None):
            time.sleep(0.5)
        stuck_here()


def test_a_patient_process_may_hold_the_gil():
    def work(dog, _):
        with dog.patient("exporting"):
            ctypes.PyDLL(None).sleep(1)

    with Job(partial(watched, work, 0.2), [{}]) as job:
        assert job.exit_codes() == [0]


def test_a_rank_may_outlast_the_one_that_holds_the_store():
    def work():
        world, _ = connect("cpu")
        with Watchdog(world, TIMEOUT / 2) as dog, dog.patient("uploading"):
            time.sleep(LONG if world.rank else 0.1)

    with Job(work, by_hand(2)) as job:
        assert job.exit_codes() == [0, 0]


def test_a_swallowed_stall_ends_the_process():
    def work(*_):
        while True:
            with contextlib.suppress(Exception):
                stuck_here()

    with Job(partial(watched, work, 0.2), [{}]) as job:
        assert job.exit_codes() == [1]
        assert "in stuck_here" in job.output


def two_calls(between, slow_cleanup=False):
    """All ranks fail in a first call and carry on. Then they call `between`, and a second call."""
    watchdog._GRACE_SECONDS = 0.5
    world, _ = connect("cpu")
    dog = Watchdog(world, TIMEOUT / 2)
    with contextlib.suppress(KeyError), dog:
        world.all_gather_object(None)
        try:
            raise KeyError
        finally:
            for _ in range(20 if slow_cleanup and world.rank == 0 else 0):
                time.sleep(0.05)
                dog.heartbeat()
    between(dog, world.rank)
    with dog:
        world.all_gather_object(None)


def test_a_rank_may_be_late_because_of_its_cleanup_or_its_own_work():
    def between(dog, rank):
        if rank == 0:
            time.sleep(1)
            ctypes.PyDLL(None).sleep(1)  # holds the GIL

    with Job(partial(two_calls, between, slow_cleanup=True), by_hand(2)) as job:
        assert job.exit_codes() == [0, 0]


@pytest.mark.parametrize("how", ["waits in a barrier", "never comes"])
def test_a_call_that_one_rank_does_not_make_is_an_error(how):
    def between(dog, rank):
        if how == "never comes":
            stalls.LATE_SECONDS = 0.7
        if rank == 1:
            stuck_here() if how == "never comes" else torch.distributed.barrier()

    with Job(partial(two_calls, between), by_hand(2)) as job:
        wait_until(lambda: job.processes[0].exitcode == 1)
        assert "Rank 1 did not join the others" in job.output
