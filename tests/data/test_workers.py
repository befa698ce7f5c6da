import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import truestep as ts
from tests.data.feeds import Noisy, feed_of, joined, take
from truestep.data.batches import Position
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
    feed = feed_of(Logged(4), training=training, batch_size=2, shuffle=False, num_workers=2)
    Path("reads").write_text("")
    steps = feed.steps(Position(), 0)
    first = readers([next(steps), next(steps)])
    wait_until(lambda: Path("reads").read_text().count("3") >= 2)
    steps = steps if training else feed.steps(Position(), 0)
    assert readers([next(steps), next(steps)]) == first
    assert len(first - {os.getpid()}) == 2
    feed.close()
    assert not any(map(alive, first))


def test_an_abandoned_pass_starts_again_from_the_first_sample():
    expected = joined(take(feed_of(Noisy(9), training=False, batch_size=2)))
    feed = feed_of(Noisy(9), training=False, batch_size=2, num_workers=2)
    next(feed.steps(Position(), 0))
    assert joined(take(feed)) == expected
    assert joined(take(feed)) == expected  # after close


@pytest.mark.parametrize("data", [Noisy(5), ts.Sharded(Noisy(5))], ids=["indexed", "stream"])
def test_workers_need_not_be_forked(data):
    loader = DataLoader(data, 2, num_workers=1, multiprocessing_context=warm_context())
    assert joined(take(feed_of(loader), 4)) == joined(take(feed_of(DataLoader(data, 2)), 4))


def test_the_training_process_reads_nothing_itself():
    class Lazy(Noisy):
        opened = False

        def __getitem__(self, index):
            self.opened = True
            return index

    data = Lazy(4)
    take(feed_of(data, num_workers=1), 1)
    assert not data.opened


def test_a_workers_exception_comes_with_its_traceback_and_sample():
    class Broken(Noisy):
        def __getitem__(self, index):
            return 1 / (index - 3)

    with pytest.raises(ZeroDivisionError, match=r"(?s)1 / \(index - 3\).*reading sample 3"):
        take(feed_of(Broken(4), num_workers=1), 1)


def test_workers_outlast_the_signals_that_stop_a_job():
    feed = feed_of(Logged(4), batch_size=1, num_workers=2)
    steps = feed.steps(Position(), 0)
    workers = readers([next(steps), next(steps)])
    for worker in workers:
        for number in STOP_SIGNALS:
            os.kill(worker, number)
    assert readers(next(steps) for _ in range(20)) == workers
    feed.close()
    assert not set(STOP_SIGNALS) & signal.pthread_sigmask(signal.SIG_BLOCK, [])


def get_stuck(method=None):
    if method:
        multiprocessing.set_start_method(method, force=True)
    feed = feed_of(Stuck(100), batch_size=1, shuffle=False, num_workers=2)
    steps = feed.steps(Position(), 0)
    workers = readers([next(steps), next(steps)])
    wait_until(lambda: Path("stuck-4").exists() and Path("stuck-5").exists())
    return feed, workers


def test_close_ends_workers_in_the_middle_of_a_read():
    feed, workers = get_stuck()
    feed.close()
    assert not any(map(alive, workers))


def get_stuck_and_end(folder, how):
    os.chdir(folder)
    get_stuck_and_end.feed, workers = get_stuck("fork")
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
