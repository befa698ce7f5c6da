"""Promise 1: any split of a step gives the whole batch's update."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import truestep as ts
from tests import support
from tests.support import (
    IGNORED,
    assert_close,
    assert_identical,
    make_trainer,
    plain_loop,
    read_lines,
    tagged,
    tagger,
)
from truestep.parallel import ddp


def fit(model=None, data=None, **options):
    trainer = make_trainer(model, data, **{"shuffle": False, **options})
    trainer.fit()
    return trainer.model.state_dict()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def random_split(seed):
    draw = random.Random(seed)
    batch_size = draw.randint(1, 9)
    samples = batch_size * draw.randint(1, 2) + draw.randint(1, max(1, batch_size - 1))
    model = {"tied": draw.random() < 0.5, "frozen": draw.random() < 0.5}
    options = draw.choice([{}, {"clip_norm": 0.5}, {"clip_value": 0.05}])
    options |= {"optimizer": draw.choice([support.adamw, sgd]), "scheduler": support.decay}
    micro_batch_size = draw.choice([None, *range(1, batch_size + 1)])
    traits = [name for name, is_set in model.items() if is_set]
    traits += [name for name in options if name.startswith("clip")]
    name = f"samples={samples} batch={batch_size} micro={micro_batch_size}"
    name = " ".join([name, options["optimizer"].__name__, *traits])
    return pytest.param(seed, samples, batch_size, micro_batch_size, model, options, id=name)


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize(
    ("seed", "samples", "batch_size", "micro_batch_size", "model", "options"),
    [random_split(seed) for seed in range(8)],
)
def test_any_split_gives_the_plain_loops_weights(
    ranks, world, seed, samples, batch_size, micro_batch_size, model, options
):
    expected = plain_loop(tagger(**model), tagged(samples, seed), batch_size, 7, **options)

    split = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "max_steps": 7}
    options = options | split
    for weights in ranks(world, lambda: fit(tagger(**model), tagged(samples, seed), **options)):
        assert_close(weights, expected)


@pytest.mark.parametrize("world", [1, 3])
def test_a_step_with_no_targets_and_one_with_fewer_samples_than_ranks(ranks, world):
    data = tagged(9, seed=3)
    data.tensors[1][4:8] = IGNORED
    data.tensors[1][8] = 1
    for weights in ranks(world, fit, None, data, batch_size=4, max_epochs=2):
        assert_close(weights, plain_loop(tagger(), data, 4, 6))
    assert read_lines()[-1]["train/skipped_steps"] == 0


def muon_and_adamw(model):
    matrices = [model[1].up.weight, model[2].down.weight]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, lr=1e-3), torch.optim.AdamW(rest, lr=0.01, eps=1e-3)]


OPTIMIZERS = {
    "Adam": {"amsgrad": True, "eps": 1e-3},
    "Adagrad": {"eps": 1e-3},
    "Adadelta": {},
    "Adafactor": {},
    "ASGD": {},
    "NAdam": {"eps": 1e-3},
    "RMSprop": {"eps": 1e-2, "momentum": 0.5},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimizers_give_their_own_result_across_a_resume(name):
    def optimizer(model):
        return getattr(torch.optim, name)(model.parameters(), lr=0.01, **OPTIMIZERS[name])

    options = {"optimizer": optimizer, "clip_norm": 0.5}
    fit(max_steps=2, micro_batch_size=3, **options)
    weights = fit(max_steps=5, micro_batch_size=3, **options)
    assert_close(weights, plain_loop(tagger(), tagged(21), 8, 5, **options))


def test_several_optimizers_step_together():
    options = {"optimizer": muon_and_adamw, "scheduler": support.decay, "clip_norm": 0.5}
    expected = plain_loop(tagger(), tagged(21), 8, 5, **options)
    # Muon orthogonalises in bf16, which magnifies any rounding.
    assert_close(fit(max_steps=5, micro_batch_size=3, **options), expected, 1e-4)


def test_lbfgs_reevaluates_the_whole_batch(ranks):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    model, (tokens, labels) = tagger().double(), tagged(8).tensors
    optimizer = lbfgs(model)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    for steps in (1, 3):
        options = {"optimizer": lbfgs, "max_steps": steps, "micro_batch_size": 3}
        weights = ranks(2, fit, tagger().double(), tagged(8), **options)[0]
    assert_close(weights, model.state_dict())


def test_a_ready_optimizer_and_scheduler():
    model = tagger()
    optimizer = support.adamw(model)
    weights = fit(model, optimizer=optimizer, scheduler=support.decay(optimizer, 4), max_steps=4)
    assert_close(weights, plain_loop(tagger(), tagged(21), 8, 4, scheduler=support.decay))


def test_a_scalar_loss_is_a_mean_over_the_samples(ranks):
    data = TensorDataset(torch.randn(7, 3), torch.randn(7, 1))
    model = nn.Linear(3, 1)

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    weights = ranks(2, fit, model, data, loss=loss, optimizer=sgd, micro_batch_size=3, max_steps=1)
    loss(model, data.tensors).backward()
    sgd(model).step()
    assert_close(weights[0], model.state_dict())


class Experts(nn.Module):
    """Which experts a batch uses depends on its samples, and the last is never used."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(support.VOCABULARY, 8, sparse=sparse)
        self.experts = nn.ModuleList(nn.Linear(8, support.VOCABULARY) for _ in range(7))

    def forward(self, tokens):
        return torch.stack([self.experts[row[0] % 6](self.embedding(row)) for row in tokens])


@pytest.mark.parametrize("bucket_bytes", [500, 2**20])
@pytest.mark.parametrize("optimizer", [support.adamw, sgd])
def test_parameters_that_only_some_batches_use(ranks, bucket_bytes, optimizer):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ddp, "_BUCKET_BYTES", bucket_bytes)
            return fit(
                Experts(), batch_size=5, micro_batch_size=1, max_steps=8, optimizer=optimizer
            )

    for weights in ranks(3, run):
        assert_close(weights, plain_loop(Experts(), tagged(21), 5, 8, optimizer=optimizer))


@pytest.mark.parametrize("world", [1, 2])
def test_sparse_gradients(ranks, world):
    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), lr=0.01, eps=1e-3)

    options = {"optimizer": adagrad, "clip_norm": 0.5}
    weights = ranks(world, fit, Experts(sparse=True), micro_batch_size=3, max_steps=4, **options)
    assert_close(weights[0], plain_loop(Experts(), tagged(21), 8, 4, **options))


def test_channels_last_weights_on_several_ranks(ranks):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(6, 3, 4, 4), torch.randint(2, (6,)))
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten()).to(memory_format=torch.channels_last)
    weights = ranks(2, fit, model, data, loss=ts.Supervised(F.cross_entropy), max_steps=1)[0]
    F.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
    support.adamw(model).step()
    assert_close(weights, model.state_dict())


def test_ranks_start_from_the_first_ones_weights(ranks):
    for weights in ranks(2, lambda: fit(tagger(seed=dist.get_rank()), max_steps=2)):
        assert_close(weights, plain_loop(tagger(), tagged(21), 8, 2))


class Watch(ts.Callback):
    """Turns a context on for some steps."""

    passive = True

    def __init__(self, context, first, last):
        self.context, self.first, self.last = context, first, last

    def on_step_start(self, trainer):
        if trainer.step + 1 == self.first:
            self.context.__enter__()
        if trainer.step == self.last:
            self.context.__exit__(None, None, None)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*arguments, **(keywords or {}))


def operations_between_log_lines(**options):
    """What steps 2 to 9 dispatch, with `tolist`, which bypasses the dispatcher."""
    seen, model = Operations(), tagger(dropout=0.1)
    model.insert(1, nn.BatchNorm1d(support.LENGTH))
    unchecked = {"guard": {"verify": False}, "parallel": {"sync_batch_norm": False}}
    tolist, steps = torch.Tensor.tolist, Watch(seen, 2, 9)
    trainer = make_trainer(
        model, max_steps=12, callbacks=[steps], scheduler=support.decay, **unchecked, **options
    )

    def watched_tolist(tensor):
        if 1 < trainer.step < 9:
            seen.names.append("tolist")
        return tolist(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", watched_tolist)
        trainer.fit()
    return seen.names


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_between_log_lines_reads_nothing_back(ranks, world, precision):
    options = {"precision": precision, "clip_norm": 1.0, "micro_batch_size": 2}
    for names in ranks(world, operations_between_log_lines, **options):
        assert names.count("_fused_adamw_") == 8
        assert not {"_local_scalar_dense", "is_nonzero", "nonzero", "equal", "tolist"} & set(names)


def test_the_spy_does_see_the_read_that_fp16_needs():
    assert "_local_scalar_dense" in operations_between_log_lines(precision="fp16")


def test_gradients_are_synchronised_once_a_step(ranks):
    for names in ranks(2, operations_between_log_lines, micro_batch_size=1):
        assert names.count("allreduce_") == 8


def test_bf16_computes_in_bf16_on_fp32_master_weights():
    seen = set()

    def loss(model, batch):
        logits = model(batch[0])
        seen.add(logits.dtype)
        return support.criterion(logits, batch[1])

    weights = fit(tagger().bfloat16(), loss=loss, precision="bf16", max_steps=4)
    assert seen == {torch.bfloat16}
    assert_close(weights, plain_loop(tagger().bfloat16().float(), tagged(21), 8, 4), 2e-2)


@pytest.mark.parametrize("world", [1, 2])
def test_an_fp16_overflow_repeats_the_batch_at_a_lower_scale(ranks, world):
    def run(name, initial):
        model = tagger(dropout=0.1)
        model.insert(1, nn.BatchNorm1d(support.LENGTH))
        options = {"precision": "fp16", "max_steps": 4, "clip_norm": 0.5, "log": {"every": 1}}
        return fit(model, run_dir=name, loss_scale={"initial": initial}, **options)

    overflowing, calm = (ranks(world, run, *x)[0] for x in [("high", 2.0**30), ("low", 2.0**10)])
    assert_close(overflowing, calm, 1e-3)
    assert overflowing["1.num_batches_tracked"] == 4
    for high, low in zip(read_lines("high"), read_lines("low"), strict=True):
        assert high.pop("train/loss_scale", 0) < 2**30
        low.pop("train/loss_scale", 0)
        assert high == pytest.approx(low, rel=1e-2)


def test_fp16_matches_fp32_and_its_scale_grows():
    scale = {"initial": 4, "growth_window": 2}
    weights = fit(precision="fp16", loss_scale=scale, max_steps=5, clip_norm=0.5, log={"every": 1})
    assert_close(weights, plain_loop(tagger(), tagged(21), 8, 5, clip_norm=0.5), 2e-3)
    assert [line["train/loss_scale"] for line in read_lines()] == [4, 8, 8, 16, 16]


def test_an_overflow_at_the_floor_is_an_error():
    with pytest.raises(ts.TrainingError, match="step 1 overflows fp16 even at the lowest"):
        fit(precision="fp16", loss_scale={"initial": 2.0**40, "floor": 2.0**38}, max_steps=2)


def test_the_log_holds_the_plain_loops_numbers(ranks):
    ranks(2, fit, max_steps=1, clip_norm=0.25, scheduler=support.decay, micro_batch_size=3)
    model, batch = tagger(), tagged(21)[:8]
    loss = support.loss(model, batch)
    (loss.total / loss.count).backward()
    assert read_lines() == [
        pytest.approx(
            {
                "step": 1,
                "train/loss": loss.total.item() / loss.count.item(),
                "train/accuracy": loss.metrics["accuracy"].item() / loss.count.item(),
                "train/grad_norm": nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(),
                "train/grad_norm_clipped": 0.25,
                "train/lr": 0.01,
                "train/epoch": 0,
                "train/skipped_steps": 0,
            },
            rel=1e-5,
        )
    ]


def test_hooks_see_and_may_change_the_whole_batchs_gradient(ranks):
    class Clip(ts.Callback):
        def on_backward_end(self, trainer):
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.3)

    weights = ranks(2, fit, callbacks=[Clip()], micro_batch_size=2, max_steps=4)[0]
    assert_close(weights, plain_loop(tagger(), tagged(21), 8, 4, clip_norm=0.3))


def test_a_compiled_model_is_saved_under_its_own_names():
    fit(torch.compile(tagger(), backend="eager"), max_steps=2)
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(21), 8, 2))


def test_a_model_wrapped_in_ddp_is_unwrapped(ranks):
    ranks(2, lambda: fit(nn.parallel.DistributedDataParallel(tagger()), max_steps=2))
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(21), 8, 2))


def test_compile_gives_the_same_weights_and_does_not_keep_recompiling(monkeypatch):
    graphs, compile_ = [], torch.compile

    def counting(graph, inputs):
        graphs.append(inputs)
        return graph.forward

    # The real code generator needs a C++ compiler and a minute.
    monkeypatch.setattr(torch, "compile", lambda fn, **_: compile_(fn, backend=counting))
    torch.compiler.reset()
    options = {"scheduler": support.decay, "clip_norm": 0.5}
    weights = fit(compile=True, max_epochs=5, log={"every": 2}, **options)
    assert_close(weights, plain_loop(tagger(), tagged(21), 8, 15, **options))
    assert len(graphs) == 2  # the whole batch, and the short one
    assert not any(isinstance(each, torch.SymInt) for inputs in graphs for each in inputs)


@pytest.mark.parametrize("world", [1, 2])
def test_logging_validating_and_saving_never_change_the_weights(ranks, world):
    def run(name, **options):
        model = tagger(dropout=0.2)
        model.insert(1, nn.BatchNorm1d(support.LENGTH))
        return fit(model, support.Augmented(21), run_dir=name, shuffle=True, max_steps=7, **options)

    class Peek(ts.Callback):
        def on_step_start(self, trainer):
            trainer.evaluate(support.Augmented(3))

    often = {section: {"every": 1} for section in ("log", "valid", "checkpoint")}
    callbacks = [Peek(), ts.Norms()]
    busy = ranks(world, run, "busy", valid_data=support.Augmented(5), callbacks=callbacks, **often)
    assert_identical(busy[-1], ranks(world, run, "quiet")[0])


def test_each_step_and_each_rank_draws_its_own_random_numbers(ranks):
    def run():
        draws = []

        def loss(model, batch):
            draws.append(torch.rand(()).item())
            return support.loss(model, batch)

        make_trainer(loss=loss, max_steps=4, guard={"verify": False}).fit()
        return draws

    assert len({draw for draws in ranks(2, run) for draw in draws}) == 8
