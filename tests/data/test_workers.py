import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, get_worker_info

import truestep as ts
from tests.data.support import Noisy, joined, loader_of, stored, take
from truestep.data.batches import Position
from truestep.distributed.heartbeat import heartbeat_count
from truestep.distributed.signals import STOP_SIGNALS
from truestep.testing import warm_context


class Logged(Noisy):
    """Gives the reading process's id, and notes each read in a file."""

    def __getitem__(self, index):
        with Path("reads").open("a") as file:
            file.write(f"{index}\n")
        return os.getpid()


class Stuck(Noisy):
    def __getitem__(self, index):
        if index in (4, 5):
            Path(f"stuck-{index}").touch()
            time.sleep(600)
        return os.getpid()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def readers(steps):
    return {process for step in joined(list(steps)) for process in step}


@pytest.mark.parametrize("training", [True, False])
def test_the_same_workers_are_already_reading_the_next_pass(training):
    loader = loader_of(Logged(4), training=training, batch_size=2, shuffle=False, num_workers=2)
    Path("reads").write_text("")
    steps = loader.steps(Position(), 0)
    first = readers([next(steps), next(steps)])
    wait_until(lambda: Path("reads").read_text().count("3") >= 2)
    steps = steps if training else loader.steps(Position(), 0)
    assert readers([next(steps), next(steps)]) == first
    assert len(first - {os.getpid()}) == 2
    loader.close()
    assert not any(map(alive, first))


def test_an_abandoned_pass_starts_again_from_the_first_sample():
    expected = joined(take(loader_of(Noisy(9), training=False, batch_size=2)))
    loader = loader_of(Noisy(9), training=False, batch_size=2, num_workers=2)
    next(loader.steps(Position(), 0))
    assert joined(take(loader)) == expected
    assert joined(take(loader)) == expected  # after close


@pytest.mark.parametrize("data", [Noisy(5), ts.Sharded(Noisy(5))], ids=["map-style", "stream"])
def test_workers_need_not_be_forked(data):
    loader = DataLoader(data, 2, num_workers=1, multiprocessing_context=warm_context())
    assert joined(take(loader_of(loader), 4)) == joined(take(loader_of(DataLoader(data, 2)), 4))


def test_the_training_process_reads_nothing_itself():
    class Lazy(Noisy):
        opened = False

        def __getitem__(self, index):
            self.opened = True
            return index

    data = Lazy(4)
    take(loader_of(data, num_workers=1), 1)
    assert not data.opened


def test_a_workers_exception_comes_with_its_traceback_and_sample():
    class Broken(Noisy):
        def __getitem__(self, index):
            return 1 / (index - 3)

    with pytest.raises(ZeroDivisionError, match=r"(?s)1 / \(index - 3\).*reading sample 3"):
        take(loader_of(Broken(4), num_workers=1), 1)


def test_workers_outlast_the_signals_that_stop_a_job():
    loader = loader_of(Logged(4), batch_size=1, num_workers=2)
    steps = loader.steps(Position(), 0)
    workers = readers([next(steps), next(steps)])
    for worker in workers:
        for number in STOP_SIGNALS:
            os.kill(worker, number)
    assert readers(next(steps) for _ in range(20)) == workers
    loader.close()
    assert not set(STOP_SIGNALS) & signal.pthread_sigmask(signal.SIG_BLOCK, [])


def get_stuck(method=None):
    if method:
        multiprocessing.set_start_method(method, force=True)
    loader = loader_of(Stuck(100), batch_size=1, shuffle=False, num_workers=2)
    steps = loader.steps(Position(), 0)
    workers = readers([next(steps), next(steps)])
    wait_until(lambda: Path("stuck-4").exists() and Path("stuck-5").exists())
    return loader, workers


def test_close_ends_workers_in_the_middle_of_a_read():
    loader, workers = get_stuck()
    loader.close()
    assert not any(map(alive, workers))


def get_stuck_and_end(folder, how):
    os.chdir(folder)
    get_stuck_and_end.loader, workers = get_stuck("fork")
    Path("workers").write_text(" ".join(map(str, workers)))
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("how", ["killed", "returned"])
def test_workers_end_with_a_parent_that_never_closed_them(how, tmp_path):
    parent = warm_context().Process(target=get_stuck_and_end, args=(tmp_path, how))
    parent.start()
    wait_until(lambda: not parent.is_alive())
    workers = Path("workers").read_text().split()
    assert len(workers) == 2
    wait_until(lambda: not any(map(alive, workers)))


def test_workers_run_as_on_windows_and_leave_the_start_method_unset(monkeypatch):
    monkeypatch.delattr(signal, "pthread_sigmask")
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    loader = DataLoader(range(4), 2, num_workers=1, multiprocessing_context="spawn")
    assert joined(take(loader_of(loader, training=False))) == [[0, 1], [2, 3]]
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_a_stream_that_needs_its_worker_info_gets_it():
    class ByWorker:
        def __iter__(self):
            return iter(range(get_worker_info().id, 4))

    assert joined(take(loader_of(ByWorker(), num_workers=1), 1)) == [[0, 1, 2, 3]]


def test_a_replay_in_a_worker_counts_as_progress():
    class UntilNoticed:
        def __iter__(self):
            while not Path("noticed").exists():
                time.sleep(0.01)
                yield 0

    loader = loader_of(UntilNoticed(), batch_size=10**6, num_workers=1)
    before = heartbeat_count()
    with ThreadPoolExecutor() as pool:
        noticed = pool.submit(wait_until, lambda: heartbeat_count() > before)
        noticed.add_done_callback(lambda _: Path("noticed").touch())
        take(loader, 1)
        assert noticed.exception() is None


class Failing(Noisy):
    def __getitem__(self, index):
        if index == 9 and Path("fail").exists():
            raise OSError("The disk has gone.")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "data", [Failing(12), ts.Sharded(Failing(12))], ids=["map-style", "stream"]
)
def test_the_last_finished_step_can_be_saved_after_a_failed_read(data, workers):
    settings = {"batch_size": 2, "shuffle": False, "num_workers": workers}
    expected = joined(take(loader_of(data, **settings), 8))
    loader, steps = loader_of(data, **settings), []
    Path("fail").touch()
    with pytest.raises(OSError, match="disk has gone"):
        steps.extend(loader.steps(Position(), 0))
    state = stored(loader, steps[-1].position)
    Path("fail").unlink()
    for resumed in (loader, loader_of(data, **settings)):
        rest = take(resumed, 8 - len(steps), resumed.load_state_dict(state), len(steps))
        assert joined(steps + rest) == expected
