import pytest
import torch

from tests.data.feeds import Noisy, feed_of, joined, noisy, take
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
    expected = joined(take(feed_of(make(), batch_size=4, training=training), 3))
    loader = feed_of(make(), batch_size=4, training=training, num_workers=workers)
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
