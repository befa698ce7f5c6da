from collections import deque

import pytest
import torch
import torch.distributed as dist

import truestep as ts
from tests.data.support import Noisy, joined, loader_of, noisy, take
from truestep.data.batches import Position


class Stream:
    def __iter__(self):
        return map(noisy, range(10))


class Batched(Noisy):
    def __getitems__(self, indices):
        return torch.tensor(indices)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("after_the_read", [True, False])
@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (lambda: torch.arange(10), 0),
        (lambda: Noisy(10), 0),
        (lambda: Noisy(10), 1),
        (lambda: Batched(10), 0),
        (Stream, 0),
        (Stream, 1),
        (lambda: iter(Stream()), 0),
    ],
)
def test_a_probe_has_the_steps_samples_and_changes_nothing(make, workers, after_the_read, training):
    expected = joined(take(loader_of(make(), batch_size=4, training=training), 3))
    loader = loader_of(make(), batch_size=4, training=training, num_workers=workers)
    steps = loader.steps(Position(), 0)
    taken = [next(steps)] if after_the_read else []
    generator_state = torch.get_rng_state()
    probe = loader.probe(Position(), 0, 3)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert len(probe) == 3
    probe.collate([2]).zero_()
    assert probe.collate([2, 0, 2]).tolist() == [expected[0][row] for row in (2, 0, 2)]
    taken += [next(steps) for _ in range(3 - len(taken))]
    loader.close()
    assert joined(taken) == expected


def test_all_ranks_get_the_same_samples_of_sharded_data(ranks):
    def probe():
        own = ts.Sharded(range(4 * dist.get_rank()))
        loader = loader_of(own, size=None, batch_size=4, shuffle=False)
        return loader.probe(Position(), 0, 3).collate([1, 0]).tolist()

    assert ranks(2, probe) == [[1, 0], [1, 0]]


@pytest.mark.parametrize(("convert", "workers"), [(list, 0), (list, 1), (iter, 0), (deque, 1)])
def test_after_a_probe_the_step_can_still_be_kept_whole(convert, workers):
    data = convert([{"input_ids": [1] * length} for length in (90, 90, 2)])
    data = ts.Sharded(data) if convert is deque else data
    loader = loader_of(data, ts.TokenCollator(pack=True), num_workers=workers)
    assert loader.splits_by_length
    assert "position_ids" in loader.probe(Position(), 0, 2).collate([0, 1])
    loader.keep_whole()
    assert [m.batch["input_ids"].shape for m in take(loader, 1)[0].micro_batches] == [(3, 90)]


def test_a_reload_after_a_probe_loses_no_sample_and_still_sees_a_change():
    class Wrapper:
        offset = passes = 0

        def __init__(self, source):
            self.source = source

        def __iter__(self):
            self.passes += 1
            return (self.offset + number for number in self.source)

    for source, offset in [(iter(range(9)), None), (range(9), 100)]:
        loader = loader_of(stream := Wrapper(source), batch_size=2)
        loader.reload()
        loader.probe(Position(), 0, 2)
        if offset:
            stream.offset = offset
        loader.reload()
        assert joined(take(loader, 1)) == [[stream.offset, stream.offset + 1]]
