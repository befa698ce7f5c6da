"""`ts.all_gather`, `ts.gather_objects` and BatchNorm over ranks, against one process."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import truestep as ts
from truestep.distributed.collectives import MicroBatchScope, batch_group, use_batch_group
from truestep.distributed.init import connect
from truestep.distributed.sync_batchnorm import BatchNormSynchronizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PADDING = None  # in a list of shares, a rank that has only a copy of others' samples


@contextmanager
def share_of(samples, shares, device):
    """This rank's samples and the weight of its loss, as an engine would set them up."""
    group, device = connect(device)
    is_padding = shares[group.rank] is PADDING
    own = samples.split([share or 0 for share in shares])[group.rank]
    with use_batch_group(group), MicroBatchScope(is_padding):
        yield (samples[:2] if is_padding else own).to(device), float(not is_padding)


def summed_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=batch_group().process_group)
    return [parameter.grad.cpu() for parameter in model.parameters()]


def contrastive_gradients(model, pairs, shares, device):
    with share_of(pairs, shares, device) as (own, weight):
        queries, keys = model.to(own.device)(own).unbind(1)
        keys, offset = ts.all_gather(keys, return_offset=True)
        targets = offset + torch.arange(len(queries), device=own.device)
        (weight * F.cross_entropy(queries @ keys.T, targets, reduction="sum")).backward()
        return summed_gradients(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shares", [[3, 3], [4, 1, 2], [2, 0, 3], [3, PADDING, 2], [3, PADDING]])
def test_a_contrastive_loss_has_one_processes_gradient(ranks, shares, device):
    torch.manual_seed(0)
    model = nn.Linear(4, 3).double()
    pairs = torch.randn(sum(filter(None, shares)), 2, 4).double()
    results = ranks(len(shares), contrastive_gradients, model, pairs, shares, device)

    queries, keys = model(pairs).unbind(1)
    F.cross_entropy(queries @ keys.T, torch.arange(len(pairs)), reduction="sum").backward()
    for gradients in results:
        assert_close(gradients, [parameter.grad for parameter in model.parameters()])


def test_padding_is_seen_only_by_its_own_rank(ranks):
    def gather():
        with share_of(torch.arange(10, 13), [1, PADDING, 2], "cpu") as (own, _):
            scalars = ts.all_gather(own[0] > 10).tolist()
            return ts.all_gather(own).tolist(), scalars, ts.gather_objects(f"r{dist.get_rank()}")

    real = ([10, 11, 12], [False, True], ["r0", "r2"])
    is_padding = ([10, 10, 11, 11, 12], [False, False, True], ["r0", "r1", "r2"])
    assert ranks(3, gather) == [real, is_padding, real]


def test_rows_of_different_shapes_are_refused_by_all(ranks):
    def gather():
        with share_of(torch.arange(2), [1, 1], "cpu"), pytest.raises(ts.UsageError) as refusal:
            ts.all_gather(torch.zeros(2, 3 + dist.get_rank()))
        return str(refusal.value)

    assert all("(2, 3) torch.float32, (2, 4)" in message for message in ranks(2, gather))


def test_one_process_gathers_its_own():
    rows = torch.ones(2, 3)
    assert ts.all_gather(rows) is rows
    assert ts.gather_objects("only") == ["only"]


def normalised(model, images, shares, device):
    synchronizer = BatchNormSynchronizer(model, all_layers=True)
    with share_of(images, shares, device) as (own, weight), synchronizer.enabled():
        model.to(own.device)
        for scale in (1, 2):
            (weight * model(scale * own).sin().sum()).backward()
        return summed_gradients(model), model.cpu().state_dict()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shares", [[4, 1], [2, 0, 3], [1, 1, PADDING]])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_batch_norm_equals_one_processes(ranks, shares, options, device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, **options), nn.Flatten(), nn.Linear(12, 2)]
    model = nn.Sequential(*layers, nn.BatchNorm1d(2, **options)).double()
    images = 5 + torch.randn(sum(filter(None, shares)), 2, 3, 3).double()
    results = ranks(len(shares), normalised, model, images, shares, device)

    for scale in (1, 2):
        model(scale * images).sin().sum().backward()
    for gradients, state in results:
        assert_close(gradients, [parameter.grad for parameter in model.parameters()])
        assert_close(state, model.state_dict())


def test_batch_norm_on_one_process_is_unchanged():
    plain, inputs = nn.BatchNorm1d(3), torch.randn(5, 3)
    synchronized = copy.deepcopy(plain)
    with BatchNormSynchronizer(synchronized, all_layers=True).enabled():
        assert torch.equal(synchronized(inputs), plain(inputs))
        assert torch.equal(synchronized.eval()(inputs), plain.eval()(inputs))
