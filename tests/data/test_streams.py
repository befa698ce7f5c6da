import itertools
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import truestep as ts
from tests.data.support import Noisy, assert_in_step, joined, loader_of, noisy, real, stored, take
from truestep.data.batches import Position


class Plain(IterableDataset):
    """Shuffles and augments from the global generators."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __iter__(self):
        for number in torch.randperm(self.size).tolist():
            yield noisy(self.first + number)


class Stateful(Plain):
    """Its place lasts from one `__iter__` to the next, and it counts its own epochs."""

    place = laps = reads = 0

    def __iter__(self):
        order = torch.randperm(self.size).tolist()
        while self.place < self.size:
            self.place += 1
            Stateful.reads += 1
            yield noisy(1000 * self.laps + order[self.place - 1])
        self.place, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"place": self.place, "laps": self.laps}

    def load_state_dict(self, state):
        self.place, self.laps = state["place"], state["laps"]


class Forgetful(Plain):
    """Its state is of no use."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Counting:
    def __init__(self, *bounds):
        self.numbers = range(*bounds)

    def __iter__(self):
        return iter(self.numbers)

    def __len__(self):
        return len(self.numbers)


@pytest.fixture(autouse=True)
def _states_as_often_as_possible(monkeypatch):
    monkeypatch.setattr("truestep.data.resumable._SNAPSHOT_INTERVAL", 0)


@pytest.mark.parametrize(("size", "drop_last"), [(7, False), (6, False), (7, True)])
def test_an_epochs_end_is_known_at_its_last_step(size, drop_last):
    loader = loader_of(Counting(size), batch_size=3, drop_last=drop_last)
    epoch = [[0, 1, 2], [3, 4, 5], [6]][: 2 if drop_last or size == 6 else 3]
    steps = take(loader, 2 * len(epoch))
    assert joined(steps) == 2 * epoch == [list(step.indices) for step in steps]
    assert [step.ends_epoch for step in steps] == 2 * [*[False] * (len(epoch) - 1), True]
    for done, step in enumerate(steps, 1):
        assert loader.total_steps(2, done, step.position) == len(steps)


def mixed():
    return ts.Mixture([Stateful(9), Plain(5, 100), Noisy(7)], [2, 1, 1], size=22)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Plain(22),
        lambda: Stateful(22),
        lambda: Forgetful(22),
        mixed,
        lambda: ts.Sharded(Noisy(22)),
    ],
    ids=["plain", "stateful", "forgetful", "mixed", "sharded indices"],
)
def test_a_stream_resumes_at_every_step_with_the_same_draws(make, caplog):
    loader = loader_of(make(), batch_size=4)
    steps = take(loader, 14)
    expected = joined(steps)
    assert len({sample[1] for step in expected for sample in step}) == 52
    for done in range(1, 14):
        resumed = loader_of(make(), batch_size=4)
        position = resumed.load_state_dict(stored(loader, steps[done - 1].position))
        rest = take(resumed, 14 - done, position, done)
        assert joined(rest) == expected[done:]
        # Back to an earlier place in the same process, as after a rollback.
        assert joined(take(resumed, 14 - done, position, done)) == expected[done:]
        again = loader_of(make(), batch_size=4)
        position = again.load_state_dict(stored(resumed, rest[0].position))
        assert joined(take(again, 13 - done, position, done + 1)) == expected[done + 1 :]
    assert "warning" not in caplog.text.lower()


def test_a_state_saves_the_replay():
    loader = loader_of(Stateful(500), batch_size=10)
    state = stored(loader, take(loader, 40)[-1].position)
    resumed, Stateful.reads = loader_of(Stateful(500), batch_size=10), 0
    take(resumed, 1, resumed.load_state_dict(state), 40)
    assert Stateful.reads < 35


def test_a_slow_state_is_seldom_taken(monkeypatch):
    class Slow(Stateful):
        taken = 0

        def state_dict(self):
            Slow.taken += 1
            monkeypatch.setattr(time, "perf_counter", lambda: 60.0 * Slow.taken)
            return super().state_dict()

    monkeypatch.setattr("truestep.data.resumable._SNAPSHOT_INTERVAL", 50)
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    take(loader_of(Slow(200), batch_size=2), 100)
    assert Slow.taken == 1


def test_workers_change_neither_order_nor_draws_even_of_a_stream_that_splits_itself():
    class ByWorker(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            assert worker is None or worker.dataset is self
            start, step = (worker.id, worker.num_workers) if worker else (0, 1)
            return map(noisy, range(start, 10, step))

    expected = joined(take(loader_of(ByWorker(), batch_size=4), 7))
    loader = loader_of(DataLoader(ByWorker(), 4, num_workers=2))
    steps = take(loader, 7)
    assert joined(steps) == expected
    assert joined(take(loader, 3, steps[3].position, 4)) == expected[4:]


@pytest.mark.parametrize("workers", [0, 1])
def test_halving_repeats_the_step(workers):
    expected = joined(take(loader_of(Plain(12), batch_size=4), 4))
    loader = loader_of(Plain(12), batch_size=4, micro_batch_size="auto", num_workers=workers)
    steps = loader.steps(Position(), 0)
    taken = [next(steps), loader.halve(next(steps)), next(steps), next(steps)]
    loader.close()
    assert joined(taken) == expected
    assert [len(step.micro_batches) for step in taken] == [1, 2, 2, 2]


def test_halving_gives_a_collate_that_edits_its_samples_the_originals():
    def collate(samples):
        return torch.stack([sample.add_(100) for sample in samples])

    loader = loader_of(iter(torch.arange(8)), collate, batch_size=4, micro_batch_size="auto")
    steps = loader.steps(Position(), 0)
    next(steps)
    assert joined([loader.halve(next(steps))]) == [[104, 105, 106, 107]]


def test_an_evaluation_of_one_step_reads_the_stream_each_time():
    loader = loader_of(stream := Counting(3), training=False)
    assert joined(list(loader.steps(Position(), 0))) == [[0, 1, 2]]
    stream.numbers = range(1, 4)
    assert joined(take(loader)) == [[1, 2, 3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_every_evaluation_is_the_same_whole_pass(workers):
    loader = loader_of(Stateful(10), training=False, batch_size=3, num_workers=workers)
    first = joined(list(loader.steps(Position(), 0)))
    assert sorted(sample[0] for step in first for sample in step) == list(range(10))
    assert joined(list(loader.steps(Position(), 0))) == first
    next(loader.steps(Position(), 0))
    assert joined(take(loader)) == first


def test_an_endless_generator_trains_and_a_new_one_resumes():
    loader = loader_of(itertools.count(), batch_size=3, num_workers=1)
    assert loader.total_steps(1, 0, Position()) is None
    resumed = loader_of(itertools.count(), batch_size=2)
    position = resumed.load_state_dict(stored(loader, take(loader, 5)[-1].position))
    assert joined(take(resumed, 1, position, 5)) == [[15, 16]]


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (iter(range(3)), {}, "only once"),
        (iter(range(99)), {"max_epochs": 2}, "only once"),
        (Counting(0), {}, "data is empty"),
        (Counting(3), {"drop_last": True}, "drop_last leaves nothing"),
        (ts.Mixture([Counting(0)], [1]), {}, "Part 0 of data is empty"),
    ],
)
def test_a_stream_that_cannot_give_the_next_step_says_why(data, settings, message):
    with pytest.raises(ts.UsageError, match=message):
        take(loader_of(data, **settings), 2)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (Counting(1, 99), "its samples are different"),
        (Counting(6), "ends after 6 samples"),
        (ts.Sharded(Counting(99)), "only one of them is ts.Sharded"),
        (list(range(99)), "that was a stream"),
    ],
)
def test_a_changed_stream_is_refused(stream, message):
    loader, resumed = loader_of(Counting(99), batch_size=4), loader_of(stream)
    state = stored(loader, take(loader, 2)[-1].position)
    with pytest.raises(ts.UsageError, match=message):
        take(resumed, 1, resumed.load_state_dict(state), 2)


def test_a_stream_that_never_repeats_resumes_with_a_warning(caplog):
    class Live:
        def __iter__(self):
            return iter(random.Random().random, None)

    loader, resumed = loader_of(Live()), loader_of(Live())
    position = resumed.load_state_dict(stored(loader, take(loader, 1)[0].position))
    assert take(resumed, 1, position, 1)[0].position == Position(0, 64)
    assert "does not repeat its samples" in caplog.text


def test_a_stream_is_split_over_ranks_and_continues_on_another_number_of_ranks(ranks):
    def start():
        loader = loader_of(Plain(9), size=None, batch_size=4, micro_batch_size=1)
        steps = take(loader, 4)
        return steps, stored(loader, steps[-1].position)

    steps, states = zip(*ranks(3, start), strict=True)
    expected = joined(take(loader_of(Plain(9), batch_size=4), 6))
    assert joined(*steps) == expected[:4]
    assert_in_step(*steps)
    assert states[0] == states[2]
    resumed = loader_of(Plain(9), batch_size=4)
    assert joined(take(resumed, 2, resumed.load_state_dict(states[0]), 4)) == expected[4:]


@pytest.mark.parametrize(
    "bounds", [lambda r: (r, 20), lambda r: (0, 40, r + 1), lambda r: (30 + r,)]
)
def test_streams_that_differ_by_rank_are_refused(ranks, bounds):
    def read():
        with pytest.raises(ts.UsageError, match=r"differs between ranks.*ts\.Sharded"):
            take(loader_of(Counting(*bounds(dist.get_rank())), size=None, batch_size=4), 9)

    ranks(2, read)


@pytest.mark.parametrize("sizes", [(2, 11), (9, 4), (0, 7, 3), (5, 0, 8)])
def test_uneven_shards_all_train_and_resume_at_every_step(ranks, sizes):
    def build_loader(**settings):
        own = Plain(sizes[dist.get_rank()], 100 * dist.get_rank())
        return loader_of(ts.Sharded(own), size=None, batch_size=7, micro_batch_size=2, **settings)

    def run():
        loader = build_loader()
        steps = take(loader, 9)
        states = [stored(loader, step.position) for step in steps]
        rests = []
        for done, state in enumerate(states, 1):
            resumed = build_loader()
            rests.append(take(resumed, 9 - done, resumed.load_state_dict(state), done))
        return steps, rests, take(build_loader(training=False)), states[0]

    steps, rests, passes, states = zip(*ranks(len(sizes), run), strict=True)
    assert_in_step(*steps)
    everything = [100 * rank + n for rank, size in enumerate(sizes) for n in range(size)]
    end = [step.ends_epoch for step in steps[0]].index(True) + 1
    for epoch in (joined(*steps)[:end], joined(*steps)[end : 2 * end], joined(*passes)):
        assert sorted(sample[0] for step in epoch for sample in step) == everything
    for done, rest in enumerate(zip(*rests, strict=True), 1):
        assert joined(*rest) == joined(*steps)[done:]
    assert all(micro.size <= 2 for step in steps[0] for micro in real(step))
    with pytest.raises(ts.UsageError, match=f"over 1 ranks.*saved with {len(sizes)}"):
        loader_of(ts.Sharded(Plain(3))).load_state_dict(states[0])


def test_sharded_lengths_give_the_total_steps(ranks):
    def totals():
        loader = loader_of(ts.Sharded(Counting(3 + 6 * dist.get_rank())), size=None, batch_size=4)
        return [loader.total_steps(2, n, s.position) for n, s in enumerate(take(loader, 10), 1)]

    assert ranks(2, totals) == [[10] * 10] * 2
