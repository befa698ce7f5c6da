import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.distributed.jobs import listening_addresses
from truestep.distributed.failures import PeerFailure
from truestep.testing import RankPool


def sum_of_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return total


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_ranks_form_a_world(ranks, size):
    assert ranks(size, sum_of_ranks) == [size * (size + 1) // 2] * size


def test_processes_are_reused(ranks):
    assert ranks(2, os.getpid) == ranks(2, os.getpid)


def test_ranks_take_the_callers_folder_environment_and_streams(ranks, monkeypatch, capfd):
    def look():
        print("hello from", os.environ["RANK"])
        return Path.cwd(), os.environ["COLOUR"]

    monkeypatch.setenv("COLOUR", "green")
    assert ranks(2, look) == [(Path.cwd(), "green")] * 2
    assert "hello from 1" in capfd.readouterr().out


def test_ranks_can_start_loader_workers(ranks):
    def load():
        return torch.cat(list(DataLoader(range(4), batch_size=2, num_workers=1))).tolist()

    assert ranks(2, load) == [[0, 1, 2, 3]] * 2


def test_a_pool_listens_on_loopback_alone(ranks):
    assert ranks(2, listening_addresses) == [{"127.0.0.1"}] * 2
    assert not listening_addresses() & {"::", "0.0.0.0"}  # the store is in this process


def test_the_cause_is_raised_even_if_its_consequence_comes_first():
    def work():
        if dist.get_rank() == 0:
            raise PeerFailure("rank 1 failed")
        time.sleep(0.2)
        raise_error()

    with RankPool() as pool, pytest.raises(KeyError, match="only here"):
        pool(2, work)


def raise_error():
    raise KeyError("only here")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (raise_error, KeyError, "(?s)On rank 1.*in raise_error"),
        (lambda: signal.raise_signal(signal.SIGKILL), RuntimeError, "exit code -9|by peer"),
        (lambda: time.sleep(60), TimeoutError, "took over"),
    ],
)
def test_a_fault_on_one_rank_is_raised_and_harms_no_later_call(fault, error, message):
    def work():
        if dist.get_rank() == 1:
            fault()
        dist.barrier()

    with RankPool() as pool:
        pool(2, sum_of_ranks)
        pool.timeout = 0.5 if error is TimeoutError else 60
        with pytest.raises(error, match=message):
            pool(2, work)
        pool.timeout = 60
        assert pool(2, sum_of_ranks) == [3, 3]
