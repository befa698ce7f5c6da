"""Loaders opened as any rank of any layout would open them, and plain views of their steps."""

import itertools
import json
import random
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

import truestep as ts
from truestep.data.batches import Position
from truestep.data.build import build_loader
from truestep.data.from_dataloader import adopt_settings
from truestep.distributed.group import Group
from truestep.distributed.init import connect

CPU = torch.device("cpu")


@dataclass(frozen=True)
class AmongEquals(Group):
    """One rank of a group whose other ranks would all say the same. Enough for map-style data."""

    def all_gather_object(self, value):
        return [value] * self.size


def loader_of(data, collate=None, *, rank=0, size=1, training=True, passes=1, **settings):
    """With `size=None`, on the real ranks of this process."""
    ranks = connect("cpu")[0] if size is None else AmongEquals(rank, size)
    device = torch.device(settings.pop("device", "cpu"))
    config = ts.Config(**settings)
    config = adopt_settings(data, config) if training else config
    return build_loader(
        data,
        collate,
        config,
        ranks,
        device,
        training=training,
        name="data",
        min_micro_batches=passes,
    )


def take(loader, count=None, position=None, step=0):
    with closing(loader):
        return list(itertools.islice(loader.steps(position or Position(), step), count))


def stored(loader, position):
    """The loader's state, after a trip through a file."""
    return json.loads(json.dumps(loader.state_dict(position)))


def real(step):
    return [micro for micro in step.micro_batches if not micro.is_padding]


def joined(*steps_of_ranks):
    """Each step's samples over all ranks, in the step's order. Batches are tensors."""
    result = []
    for steps in zip(*steps_of_ranks, strict=True):
        pairs = [
            pair
            for step in steps
            for micro in real(step)
            for pair in zip(micro.rows, micro.batch.tolist(), strict=True)
        ]
        assert sorted(row for row, _ in pairs) == list(range(steps[0].samples))
        result.append([sample for _, sample in sorted(pairs)])
    return result


def assert_in_step(*steps_of_ranks):
    """All ranks run as many passes, and rank 0 is the last to be given padding."""
    for steps in zip(*steps_of_ranks, strict=True):
        assert len({(len(s.micro_batches), s.samples, s.ends_epoch) for s in steps}) == 1
        for slot in zip(*(step.micro_batches for step in steps), strict=True):
            assert not slot[0].is_padding or all(micro.is_padding for micro in slot)


def noisy(number):
    """A number, and a draw from each global generator."""
    draws = int(torch.randint(10**9, ())), np.random.randint(10**9), random.randrange(10**9)
    return torch.tensor([number, *draws])


class Noisy:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return noisy(index)
