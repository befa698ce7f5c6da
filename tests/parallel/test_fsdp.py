"""What FSDP must get right beyond the suite that all engines share."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truestep as ts
from tests import support
from tests.parallel.layouts import BY_NAME, FSDP, TOLERANCE, trainer_on
from tests.support import WIDTH, assert_close, plain_loop, tagged, tagger
from truestep.distributed.group import Group
from truestep.distributed.shards import is_dtensor


class Block(support.Block):
    """One of its weights serves few samples, and one serves none."""

    def __init__(self):
        super().__init__(0.0)
        self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.gain = nn.Parameter(torch.tensor(0.9))

    def forward(self, x, chosen):
        x = super().forward(x) * self.gain
        return x + self.rare(x) * chosen[:, None, None] if chosen.any() else x


class Awkward(nn.Module):
    """It has no forward method. Two of its blocks share a weight, and one weight has one row."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(12, WIDTH), nn.Linear(WIDTH, 12)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.blocks[2].up.weight = self.blocks[1].up.weight
        self.heat, self.idle = nn.Parameter(torch.tensor(1.1)), nn.Parameter(torch.tensor(1.0))
        self.shift = nn.Parameter(torch.zeros(1, WIDTH))

    def encode(self, tokens, chosen):
        x = self.embed(tokens) + self.shift
        for block in self.blocks:
            x = block(x, chosen)
        return x


def awkward_loss(model, batch):
    tokens, labels = batch
    chosen = labels[:, -1] != support.IGNORED
    hidden = model.encode(tokens, chosen) + model.encode(tokens.flip(1), chosen)
    logits = model.head(hidden) * model.heat
    if not (labels != support.IGNORED).any():
        return ts.Loss(torch.zeros(()), 0)
    return support.criterion(logits, labels)


def train_awkward(parallel, room, run_dir="run", **options):
    from truestep.parallel import fsdp

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fsdp, "_SPARE_BYTES_ON_CPU", room)
        model = Awkward(seed=dist.get_rank() if dist.is_initialized() else 0)
        options |= {"loss": awkward_loss, "max_steps": 4, "run_dir": run_dir}
        trainer_on(parallel, model, **options).fit()


@pytest.mark.parametrize(("name", "room"), [("fsdp", 2**30), ("hybrid", 0)])
def test_an_awkward_model_and_loss_give_one_processes_result(ranks, name, room):
    BY_NAME[name].run(ranks, train_awkward, room, micro_batch_size=1)
    train_awkward({}, room, "alone", micro_batch_size=None)
    assert_close(ts.load_weights("run"), ts.load_weights("alone"), TOLERANCE)
    assert ts.load_weights("run")["idle"] == 1


class Sign(torch.optim.Optimizer):
    """Another library's optimizer: it takes a norm, and has state of two shapes."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p] or {"mean": torch.zeros_like(p), "count": torch.zeros(1)}
            self.state[p] = state
            state["count"] += 1
            state["mean"].lerp_(p.grad, 0.5)
            p.sub_(0.01 * state["mean"] / (state["mean"].norm() + 0.1) / state["count"])


def muon(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p.ndim != 2]
    # Without Newton-Schulz steps, bf16 rounds once. It still divides by the matrix's norm.
    return [torch.optim.Muon(matrices, lr=0.01, ns_steps=0), torch.optim.SGD(rest, 0.1, 0.9)]


OPTIMIZERS = {
    "muon": muon,
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), eps=1e-3, foreach=True),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, 0, 0, 0.1),
    "other": lambda model: Sign(model.parameters()),
}


def train_with_ready_optimizers(parallel):
    for name, build in OPTIMIZERS.items():
        for steps in (2, 3):
            model = tagger()
            options = {"optimizer": build(model), "clip_norm": None, "clip_value": 0.05}
            trainer_on(parallel, model, run_dir=name, max_steps=steps, **options).fit()
    with pytest.raises(ts.UsageError, match="LBFGS cannot work on sharded weights"):
        trainer_on(parallel, optimizer=lambda model: torch.optim.LBFGS(model.parameters()))


@pytest.mark.parametrize("layout", ["fsdp", "tensor-fsdp"])
def test_optimizers_built_before_sharding_train_and_resume(ranks, layout):
    BY_NAME[layout].run(ranks, train_with_ready_optimizers)
    for name, build in OPTIMIZERS.items():
        expected = plain_loop(tagger(), tagged(21), 10, 3, optimizer=build, clip_value=0.05)
        assert_close(ts.load_weights(name), expected, 5e-5 if name == "muon" else TOLERANCE)


def train_in_half_precision(parallel, prefix):
    for precision in ("bf16", "fp16"):
        options = {"precision": precision, "loss_scale": {"initial": 2.0**24}, "max_steps": 3}
        options |= {"run_dir": prefix + precision, "batch_size": 4, "micro_batch_size": 1}
        metrics = trainer_on(parallel, **options).fit().metrics
    return metrics["train/loss_scale"]


def test_precision_is_that_of_one_process(ranks):
    scales = ranks(2, train_in_half_precision, FSDP, "")
    assert scales[0] == train_in_half_precision({}, "alone-") < 2**24
    for precision in ("bf16", "fp16"):
        assert_close(ts.load_weights(precision), ts.load_weights(f"alone-{precision}"), TOLERANCE)


def with_norms():
    """The second block is frozen, and a callback unfreezes it."""
    model = tagger()
    for block in model[1:3]:
        block.dropout = nn.Sequential(nn.LayerNorm(WIDTH), nn.BatchNorm1d(support.LENGTH).eval())
    model[2].requires_grad_(False)
    return model


def train_with_norms(parallel, run_dir):
    model, dtypes = with_norms(), {}
    layers = {"linear": model[1].up, "norm": model[1].dropout[0], "head": model[3]}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda x, *_, name=name: dtypes.update({name: x.weight.dtype}))
    unfreeze = support.At(1, lambda trainer: trainer.model.requires_grad_())
    options = {"precision": "bf16", "batch_size": 4, "micro_batch_size": 1, "max_steps": 3}
    trainer_on(parallel, model, run_dir=run_dir, callbacks=[unfreeze], **options).fit()
    return dtypes


def test_blocks_are_gathered_in_16_bits_except_what_autocast_leaves_in_fp32(ranks):
    expected = {"linear": torch.bfloat16, "norm": torch.float32, "head": torch.float32}
    assert ranks(2, train_with_norms, FSDP, "run") == [expected] * 2
    train_with_norms({}, "alone")
    assert_close(ts.load_weights("run"), ts.load_weights("alone"), TOLERANCE)


def train_compiled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
        trainer = trainer_on(FSDP, compile=True, max_steps=2, batch_size=8)
    trainer.fit()
    with pytest.raises(ts.UsageError, match="sharded already"):
        trainer_on(FSDP, trainer.model)
    return trainer.model(tagged(3)[:][0])


def test_a_compiled_model_trains_and_can_then_be_called(ranks):
    outputs, model = ranks(2, train_compiled), tagger()
    expected = plain_loop(model, tagged(21), 8, 2, clip_norm=0.5)
    assert_close(ts.load_weights("run"), expected, TOLERANCE)
    torch.testing.assert_close(outputs, [model(tagged(3)[:][0])] * 2)


def reach_into_a_block(model, batch):
    return model[1].up(model[0](batch[0])).sum()


def penalise_weights(model, batch):
    return model(batch[0]).sum() + model[1].up.weight.square().sum()


def penalise_gathered_weights(model, batch):
    return model(batch[0]).sum() + model[1].up.weight.full_tensor().square().sum()


def choose_a_block_by_rank(model, batch):
    return model[1 + dist.get_rank()](model[0](batch[0])).sum()


MISUSES = {
    reach_into_a_block: "used outside that block's forward",
    penalise_weights: "The loss is a DTensor",
    penalise_gathered_weights: "used outside that block's forward",
    choose_a_block_by_rank: r"This rank runs \d while another runs \d",
}


def refuse_and_cure(loss):
    options = {"loss": loss, "max_steps": 1, "guard": {"verify": False}}
    with pytest.raises(ts.UsageError, match=MISUSES[loss]):
        trainer_on(FSDP, **options).fit()
    if loss is not penalise_gathered_weights:
        assert trainer_on({"engine": "fsdp", "wrap": []}, **options).fit().step == 1


@pytest.mark.parametrize("loss", MISUSES, ids=lambda loss: loss.__name__)
def test_a_loss_that_cannot_work_is_refused_and_the_cure_works(ranks, loss):
    ranks(2, refuse_and_cure, loss)


@pytest.mark.parametrize(
    ("message", "parallel", "options"),
    [
        (
            "The embedding 0 sets sparse",
            FSDP,
            {"model": nn.Sequential(nn.Embedding(2, 2, sparse=True))},
        ),
        ("micro_batch_size='auto' needs", FSDP, {"micro_batch_size": "auto"}),
        ("need a multiple of 3 ranks", FSDP | {"replicate": 3}, {}),
    ],
    ids=["sparse", "auto", "replicate"],
)
def test_settings_that_cannot_work_are_refused(ranks, message, parallel, options):
    def build():
        with pytest.raises(ts.UsageError, match=message):
            trainer_on(parallel, **options)

    ranks(2, build)


def test_fsdp_on_one_process_just_runs():
    trainer_on(FSDP, max_steps=2).fit()
    assert_close(ts.load_weights("run"), plain_loop(tagger(), tagged(21), 10, 2, clip_norm=0.5))


def train_in_a_group_of_one(device, precision):
    from truestep.parallel import dims

    def train(run_dir, steps):
        with torch.device("meta"):
            model = tagger(dropout=0.1, tied=True)
        parallel = FSDP | {"activation_checkpointing": True}
        options = {"precision": precision, "valid_data": tagged(7), "callbacks": [ts.EMA(0.5)]}
        trainer = trainer_on(parallel, model, run_dir=run_dir, max_steps=steps, **options)
        trainer.fit()
        return trainer

    train("alone", 4)
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.MonkeyPatch.context() as patch:
            world = Group(0, 1, dist.group.WORLD, dist.group.WORLD)
            patch.setattr(sys.modules[ts.Trainer.__module__], "connect", lambda *_: (world, device))
            patch.setattr(dims, "uses_fsdp", lambda *_: True)
            train("run", 2)
            assert is_dtensor(train("run", 4).model[1].up.weight)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "bf16"),
        *(pytest.param("cuda:0", each, marks=pytest.mark.gpu) for each in ("fp32", "bf16", "fp16")),
    ],
)
def test_fsdp_runs_in_a_group_of_one_so_that_one_gpu_can_test_it(device, precision):
    train_in_a_group_of_one(torch.device(device), precision)
    tolerance = TOLERANCE if precision == "fp32" else 1e-3
    assert_close(ts.load_weights("run"), ts.load_weights("alone"), tolerance)
