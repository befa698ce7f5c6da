"""`ts.all_gather`, `ts.gather_objects` and BatchNorm over ranks, against one process."""

import copy
import pickle
import shutil
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import truestep as ts
from tests import support
from tests.parallel.layouts import BY_NAME, TENSOR
from truestep.distributed.collectives import MicroBatchScope, batch_group
from truestep.distributed.group import Group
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
    with MicroBatchScope(group, is_padding):
        yield (samples[:2] if is_padding else own).to(device), float(not is_padding)


@contextmanager
def synchronized(model):
    synchronizer = BatchNormSynchronizer(model, all_layers=True)
    synchronizer.enable()
    yield
    synchronizer.disable()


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


class Gatherer(ts.Callback):
    def __init__(self):
        self.seen = []

    def gather(self, trainer=None):
        rank = dist.get_rank()
        self.seen.append((ts.gather_objects(rank), ts.all_gather(torch.tensor([rank])).tolist()))

    on_fit_start = on_step_start = on_step_end = on_validation_end = on_fit_end = gather


def gather_everywhere():
    """Every second step has one sample, so rank 1 runs padding."""
    gatherer, data = Gatherer(), support.tagged(3)
    other = support.make_trainer(parallel=TENSOR, run_dir="other")
    evaluate_other = support.At(2, lambda _: other.evaluate(data))
    options = {"batch_size": 2, "max_steps": 4, "valid_data": data}
    trainer = support.make_trainer(data=data, callbacks=[evaluate_other, gatherer], **options)
    gatherer.gather()
    other.evaluate(data)
    trainer.fit()
    gatherer.gather()
    return gatherer.seen


def test_gathers_give_all_ranks_values_in_hooks_and_around_fit(ranks):
    for seen in ranks(2, gather_everywhere):
        assert seen == [([0, 1], [0, 1])] * 14


def normalised(model, images, shares, device):
    with share_of(images, shares, device) as (own, weight), synchronized(model):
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
    with synchronized(layer := copy.deepcopy(plain)), MicroBatchScope(Group(), False):
        assert torch.equal(layer(inputs), plain(inputs))
        assert torch.equal(layer.eval()(inputs), plain.eval()(inputs))


class BatchNormAct(nn.BatchNorm1d):
    """Like timm's, it calls the function itself and then applies an activation."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training).tanh()


class SyncBatchNormAct(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


def with_batch_norms():
    model = support.tagger()
    for block, kind in zip(model[1:3], (BatchNormAct, SyncBatchNormAct), strict=True):
        block.dropout = kind(support.LENGTH)
    return model.append(nn.BatchNorm1d(support.LENGTH))


def loss_or_constant(model, batch):
    result = support.loss(model, batch)
    return result if result.count else ts.Loss(torch.zeros(()), 0)


def without_targets_in_one_half():
    data = support.tagged(9)
    data.tensors[1][2:4] = support.IGNORED
    return data


def train_with_batch_norms(parallel):
    model = with_batch_norms()
    kinds = [type(module) for module in model.modules()]
    options = {"batch_size": 4, "max_steps": 3, "shuffle": False, "parallel": parallel}
    support.make_trainer(
        model, without_targets_in_one_half(), loss=loss_or_constant, **options
    ).fit()
    if not parallel and dist.get_rank() == 0:  # no other rank takes part, and nothing waits for it
        assert [type(module) for module in model.modules()] == kinds
        assert b"truestep" not in pickle.dumps(model)
        model[4](torch.randn(2, support.LENGTH, 3))


@pytest.mark.parametrize("name", ["ddp", "hybrid", "tensor", "zero2-offload", "zero3-offload"])
def test_batch_norm_and_its_subclasses_see_all_ranks_by_default(ranks, name):
    BY_NAME[name].run(ranks, train_with_batch_norms)
    expected = support.plain_loop(with_batch_norms(), without_targets_in_one_half(), 4, 3)
    support.assert_close(ts.load_weights("run"), expected, 2e-5)


def penalty_gradients(model, samples, shares):
    with share_of(samples, shares, "cpu") as (own, _), synchronized(model):
        own = own.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(own).sin().sum(), own, create_graph=True)
        slope.square().sum().backward()
        return summed_gradients(model)


def test_a_gradient_penalty_through_batch_norm_equals_one_processes(ranks):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double()
    samples = torch.randn(5, 3).double()
    results = ranks(2, penalty_gradients, model, samples, [2, 3])
    (slope,) = torch.autograd.grad(
        model(samples.requires_grad_()).sin().sum(), samples, create_graph=True
    )
    slope.square().sum().backward()
    assert_close(results, [[parameter.grad for parameter in model.parameters()]] * 2)


def attack_and_train(model, samples):
    def loss(model, batch):
        batch = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(batch).sin().sum(), batch)
        return ts.Loss(model(batch.detach() + 0.1 * slope).sin().sum(), len(batch))

    support.make_trainer(model, samples, loss=loss, max_steps=2).fit()
    return model.state_dict()


def test_the_loss_may_differentiate_through_batch_norm_and_free_that_graph(ranks):
    torch.manual_seed(0)
    model, samples = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(8, 3)
    weights = ranks(2, attack_and_train, model, samples)[0]
    shutil.rmtree("run")
    support.assert_close(weights, attack_and_train(model, samples), 1e-5)


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - x.mean(0)) * self.weight[:, None]


def train_with_statistics_by_hand():
    options = {"max_steps": 1, "guard": {"verify": False}}
    with pytest.raises(ts.UsageError, match="ByHand computes its statistics without"):
        support.make_trainer(support.tagger().append(ByHand(support.LENGTH)), **options).fit()
    options |= {"parallel": {"sync_batch_norm": False}, "run_dir": "cured"}
    return (
        support.make_trainer(support.tagger().append(ByHand(support.LENGTH)), **options).fit().step
    )


def test_statistics_that_cannot_be_synchronised_are_refused_and_the_cure_works(ranks):
    assert ranks(2, train_with_statistics_by_hand) == [1, 1]


class SkipsALayer(nn.Sequential):
    def forward(self, x):
        for index, layer in enumerate(self):
            if index != self.skipped or dist.get_rank() == 0:
                x = layer(x)
        return x


def skip_a_batch_norm(skipped):
    first, *others = support.tagger()
    norms = [nn.BatchNorm1d(support.LENGTH) for _ in range(2)]
    model = SkipsALayer(first, *norms, *others)
    model.skipped = skipped
    with pytest.raises(ts.UsageError, match=r"sync_batch_norm=False") as error:
        support.make_trainer(model, max_steps=1).fit()
    return str(error.value)


@pytest.mark.parametrize(("skipped", "other"), [(1, "runs 2"), (2, "has finished")])
def test_a_batch_norm_layer_that_one_rank_skips_is_named(ranks, skipped, other):
    first, second = ranks(2, skip_a_batch_norm, skipped)
    assert f"This rank runs {skipped} while another {other}" in first
    assert f"This rank {other} while another runs {skipped}" in second


def run_different_layers_late():
    model = nn.ModuleList(nn.BatchNorm1d(3) for _ in range(2))
    synchronizer = BatchNormSynchronizer(model, all_layers=True)
    synchronizer.enable()
    with MicroBatchScope(connect("cpu")[0], False):
        for _ in range(50):
            synchronizer.call(lambda model, x: model[0](x), model, torch.eye(3))
        with pytest.raises(ts.UsageError, match=r"ran different layers.*sync_batch_norm=False"):
            synchronizer.call(lambda model, x: model[dist.get_rank()](x), model, torch.eye(3))


def test_statistics_of_different_layers_are_never_mixed_later_in_a_run(ranks):
    ranks(2, run_different_layers_late)


def fail_once_on_one_rank():
    model = nn.BatchNorm1d(3)
    synchronizer = BatchNormSynchronizer(model, all_layers=True)

    def loss(model, fails):
        total = model(torch.eye(3)).sum()
        if fails:
            raise KeyError
        return total

    failures = 0
    synchronizer.enable()
    with MicroBatchScope(connect("cpu")[0], False):
        for fails in (dist.get_rank() == 0, False):
            try:
                synchronizer.call(loss, model, fails)
            except KeyError:
                failures += 1
    return failures, int(model.num_batches_tracked)


def test_a_loss_that_fails_on_one_rank_leaves_no_other_waiting_for_its_check(ranks):
    assert ranks(3, fail_once_on_one_rank) == [(1, 2), (0, 2), (0, 2)]
