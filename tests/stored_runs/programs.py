"""The programs that wrote the stored runs. They use public names alone, and must not change.

Each run was stopped after step 3 by the release that wrote it. Beside it lie the weights and the
metrics that the same release reached when it resumed. To store the runs of a new format version:

    python -m tests.stored_runs.programs tests/stored_runs/format_N
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import truestep as ts
from truestep.testing import RankPool

STOP, END = 3, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(4, 6), nn.Linear(6, 4), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(x))))


def network(*extra_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), Block(), Block(), *extra_layers, nn.Linear(4, 2))


def points(count, seed=0):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


class Stream(IterableDataset):
    def __init__(self, count, seed=0):
        self.data = points(count, seed)

    def __iter__(self):
        for inputs, label in self.data:
            yield inputs + 0.1 * torch.randn(3), label


class StatefulStream(IterableDataset):
    def __init__(self, count):
        self.data, self.index = points(count), 0

    def __iter__(self):
        while self.index < len(self.data):
            self.index += 1
            yield self.data[self.index - 1]
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


class Stop(ts.Callback):
    def on_step_end(self, trainer):
        if trainer.step == STOP:
            trainer.request_stop()


class Unfreeze(ts.Callback):
    """Adds a frozen layer to the optimizer in mid-run, and keeps a state of its own."""

    calls = 0

    def on_step_end(self, trainer):
        self.calls += 1
        if self.calls == 2:
            trainer.model[0].requires_grad_(True)
            group = {"params": list(trainer.model[0].parameters()), "lr": 0.02}
            trainer.optimizers[0].add_param_group(group)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Recorder(ts.Tracker):
    def __init__(self):
        self.steps = []

    def start(self, run):
        self.run_id = run.id

    def log(self, step, values):
        if "train/loss" in values:
            self.steps.append(step)


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)


def frozen():
    model = network()
    model[0].requires_grad_(False)
    model[1].requires_grad_(False)
    return {"model": model, "callbacks": [Unfreeze()]}


def weighted():
    sampler = WeightedRandomSampler(torch.arange(1.0, 22.0), 21)
    return {"data": DataLoader(points(21), batch_size=8, sampler=sampler)}


def plateau(optimizer, total_steps):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1)


def zero(stage):
    settings = {"stage": stage, "reduce_bucket_size": 50, "stage3_param_persistence_threshold": 0}
    return {"deepspeed": {"zero_optimization": settings}}


def two_optimizers(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    return [torch.optim.SGD(matrices, 0.1, momentum=0.9), torch.optim.Adagrad(vectors, 0.05)]


TENSOR_PLAN = {"*.up": "colwise", "*.down": "rowwise"}
SCORED = {"every": 1, "mode": "max", "patience": 20, "load_best": True}

# By name: the number of ranks, and a function that gives the trainer's arguments.
PROGRAMS = {
    "ddp": (2, lambda: {"micro_batch_size": 3, "clip_norm": 0.5}),
    "fsdp": (
        2,
        lambda: {"parallel": {"engine": "fsdp", "wrap": "Block"}, "callbacks": [ts.EMA(0.5)]},
    ),
    "tensor": (2, lambda: {"parallel": {"tensor": 2, "tensor_plan": TENSOR_PLAN}}),
    "pipeline": (2, lambda: {"parallel": {"pipeline": 2}, "micro_batch_size": 2}),
    "zero1": (2, lambda: {"parallel": zero(1)}),
    "zero3": (2, lambda: {"parallel": zero(3)}),
    "stream": (1, lambda: {"data": Stream(37)}),
    "stateful_stream": (1, lambda: {"data": StatefulStream(37)}),
    "sharded_stream": (
        2,
        lambda: {"data": ts.Sharded(Stream(17, seed=torch.distributed.get_rank()))},
    ),
    "mixture": (1, lambda: {"data": ts.Mixture([points(21), points(5, 1)], weights=[3, 1])}),
    "stream_mixture": (1, lambda: {"data": ts.Mixture([Stream(13), points(5, 1)], weights=[3, 1])}),
    "weighted_sampler": (1, weighted),
    "ema": (1, lambda: {"model": network(nn.BatchNorm1d(4)), "callbacks": [ts.EMA(0.7)]}),
    "swa": (1, lambda: {"callbacks": [ts.SWA(start=2)]}),
    "adaptive_swa": (
        1,
        lambda: {
            "callbacks": [ts.AdaptiveSWA()],
            "valid_data": points(9, 1),
            "valid": {"every": 1},
        },
    ),
    "fp16": (1, lambda: {"precision": "fp16", "loss_scale": {"growth_window": 2}}),
    "frozen": (1, frozen),
    "scores": (1, lambda: {"valid_data": points(9, 1), "valid": SCORED, "scheduler": plateau}),
    "schedules": (1, lambda: {"scheduler": ts.schedules.cosine(warmup=2, floor=0.1)}),
    "optimizers": (1, lambda: {"optimizer": two_optimizers, "guard": {"spike": 10}}),
    "tracker": (1, lambda: {"log": {"every": 1, "trackers": [Recorder()]}}),
}


def build(name, run_dir, stop=False):
    options = PROGRAMS[name][1]()
    model, data = options.pop("model", None) or network(), options.pop("data", points(21))
    arguments = {"loss": ts.Supervised(nn.CrossEntropyLoss()), "optimizer": adamw, "callbacks": []}
    for key in ("optimizer", "scheduler", "valid_data", "callbacks"):
        if key in options:
            arguments[key] = options.pop(key)
    if stop:
        arguments["callbacks"].append(Stop())
    settings = {"batch_size": 8, "max_steps": END, "device": "cpu", "log": {"every": 2}}
    config = ts.Config(run_dir=run_dir, **(settings | options))
    return ts.Trainer(model, data, config=config, **arguments)


def fit(name, run_dir, stop=False):
    return build(name, run_dir, stop).fit().metrics


def store(target):
    target.mkdir()
    with RankPool() as ranks:
        for name, (size, _) in PROGRAMS.items():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                ranks(size, fit, name, "run", stop=True)
                shutil.copytree(
                    "run", target / name / "run", ignore=shutil.ignore_patterns("lock*")
                )
                metrics = ranks(size, fit, name, "run")[0]
                save_file(ts.load_weights("run"), target / name / "final.safetensors")
                (target / name / "final.json").write_text(json.dumps(metrics, indent=1) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
