"""Random small programs. Each matches a plain loop, or is refused for a reason that applies."""

import os
import random
import signal
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import truestep as ts
from tests.support import Crash, assert_close, make_trainer
from truestep.distributed.failures import PeerFailure

WIDTH, CLASSES, TOKENS, STEPS = 6, 3, 4, 7


class Warmup(nn.Module):
    """Its output depends on a counter that is a plain attribute."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls)


class Center(nn.Module):
    """Its output depends on a buffer that every forward pass updates, in any mode."""

    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("center", torch.zeros(WIDTH), persistent=persistent)

    def forward(self, x):
        centered = x - self.center
        self.center = 0.5 * self.center + ts.all_gather(x.detach()).mean((0, 1))
        return centered


class ModeDependent(nn.Module):
    def forward(self, x):
        return x * (1.0 if self.training else 0.5)


class Inspected(nn.Module):
    def forward(self, x):
        self.last_input = x
        return x


# Each layer, and what a refusal must name when micro-batches make it inexact.
LAYERS = {
    "batch norm": (lambda: nn.BatchNorm1d(TOKENS), "BatchNorm"),
    "counter": (Warmup, "Warmup"),
    "buffer": (lambda: Center(True), "Center"),
    "non-persistent buffer": (lambda: Center(False), "Center"),
    "mode": (ModeDependent, None),
    "inspected": (Inspected, None),
    "layer norm": (lambda: nn.LayerNorm(WIDTH), None),
}


def token_sum(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


# Each loss, and whether it adds up over the parts of a batch.
LOSSES = {
    "sum and count": (lambda x, y: ts.Loss(token_sum(x, y), (y != -100).sum()), True),
    "mean over samples": (lambda x, y: F.cross_entropy(x[:, 0], y[:, 0]), True),
    "bare sum": (lambda x, y: 0.1 * token_sum(x, y), False),
    "bare mean over tokens": (lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()), False),
}
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9},
    "AdamW": {"lr": 0.01, "eps": 1e-3},
    "RMSprop": {"lr": 0.01, "eps": 1e-2},
    "Adagrad": {"lr": 0.05, "eps": 1e-2},
}


def switch_mode(model, optimizer):
    for layer in model.modules():
        if isinstance(layer, ModeDependent | nn.BatchNorm1d):
            layer.eval()


def halve_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def freeze(model, optimizer):
    model[0].requires_grad_(False)


ACTIONS = {action.__name__: action for action in (switch_mode, halve_rate, freeze)}


@dataclass
class Program:
    world: int
    batch_size: int
    micro_batch_size: int | None
    layers: list[str]
    loss: str
    optimizer: str
    clip_norm: float | None
    clamps_a_gradient: bool
    actions: dict[int, str]
    """What a hook does after some steps."""
    endings: list[tuple[int, str]]
    """After which steps, and how, the run ends before it is started again."""
    cadences: dict[str, dict[str, int]]

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        ways = ["request", "signal", "error in the loss", "error in a hook"]
        return cls(
            world=draw.choice([1, 1, 2]),
            batch_size=draw.choice([6, 8]),
            micro_batch_size=draw.choice([None, None, 2]),
            layers=draw.sample(sorted(LAYERS), draw.randint(0, 3)),
            loss=draw.choices(sorted(LOSSES), [1, 1, 4, 4])[0],
            optimizer=draw.choice(sorted(OPTIMIZERS)),
            clip_norm=draw.choice([None, 0.3]),
            clamps_a_gradient=draw.random() < 0.3,
            actions={draw.randint(1, 5): name for name in draw.sample(sorted(ACTIONS), 2)},
            endings=[(step, draw.choice(ways)) for step in sorted(draw.sample(range(1, 7), 2))],
            cadences={key: {"every": draw.randint(1, 4)} for key in ("log", "valid", "checkpoint")},
        )

    def build(self):
        torch.manual_seed(0)
        middle = [LAYERS[name][0]() for name in self.layers]
        model = nn.Sequential(nn.Linear(3, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, CLASSES))
        if self.clamps_a_gradient:
            model[-1].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        kind = getattr(torch.optim, self.optimizer)
        return model, kind(model.parameters(), **OPTIMIZERS[self.optimizer])

    def acceptable_refusals(self):
        """What a refusal may name. If there is anything, the run must be refused."""
        names = []
        if (self.micro_batch_size or self.world > 1) and not LOSSES[self.loss][1]:
            names.append("ts.Loss(total, count)")
        if self.micro_batch_size:
            names += filter(None, (LAYERS[name][1] for name in self.layers))
        return names


def samples(count):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, TOKENS, 3, generator=generator)
    labels = torch.randint(CLASSES, (count, TOKENS), generator=generator)
    lengths = torch.randint(1, TOKENS + 1, (count, 1), generator=generator)
    return TensorDataset(inputs, labels.masked_fill(torch.arange(TOKENS) >= lengths, -100))


def plain_loop(program):
    model, optimizer = program.build()
    batches = torch.arange(20).split(program.batch_size)
    for step in range(1, STEPS + 1):
        inputs, labels = samples(20)[batches[(step - 1) % len(batches)]]
        loss = LOSSES[program.loss][0](model(inputs), labels)
        optimizer.zero_grad()
        (loss.total / loss.count if isinstance(loss, ts.Loss) else loss).backward()
        if program.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), program.clip_norm)
        optimizer.step()
        if step in program.actions:
            ACTIONS[program.actions[step]](model, optimizer)
    return model.state_dict()


def run(program, ending=(None, None)):
    class Script(ts.Callback):
        def on_step_end(self, trainer):
            way = ending[1] if trainer.step == ending[0] else None
            if way == "error in a hook":
                raise Crash
            if way == "request":
                trainer.request_stop()
            if way == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            if trainer.step in program.actions:
                ACTIONS[program.actions[trainer.step]](trainer.model, optimizer)

    def loss(model, batch):
        logits = model(batch[0])
        if (trainer.step, "error in the loss") == ending and model.training:
            raise Crash
        return LOSSES[program.loss][0](logits, batch[1])

    model, optimizer = program.build()
    settings = {
        key: getattr(program, key) for key in ("batch_size", "micro_batch_size", "clip_norm")
    }
    settings |= {"max_steps": STEPS, "shuffle": False, "valid_data": samples(5), **program.cadences}
    trainer = make_trainer(
        model, samples(20), loss=loss, optimizer=optimizer, callbacks=[Script()], **settings
    )
    try:
        trainer.fit()
    except (Crash, PeerFailure, ts.Interrupted):
        return None
    except ts.UsageError as refusal:
        assert trainer.step == 0
        return str(refusal)
    return None


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", 40))))
def test_a_random_program_matches_a_plain_loop_or_is_refused(ranks, seed):
    program = Program.draw(seed)
    if names := program.acceptable_refusals():
        refusal = ranks(program.world, run, program)[0]
        assert any(name in (refusal or "") for name in names), (program, refusal)
        return
    for ending in [*program.endings, (None, None)]:
        assert ranks(program.world, run, program, ending)[0] is None, program
    assert_close(ts.load_weights("run"), ranks(1, plain_loop, program)[0], 2e-5)
