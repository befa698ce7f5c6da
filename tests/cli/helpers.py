"""A user's own project: a recipe and a config file."""

import subprocess
import sys
from pathlib import Path

RECIPE = """
import torch
from torch.utils.data import TensorDataset

import truestep as ts


def points(count):
    inputs = torch.linspace(-1, 1, 3 * count).view(count, 3)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def build(spec):
    if spec.model.get("fault") == "bug":
        return 1 / 0
    if spec.model.get("fault") == "usage":
        raise ts.UsageError("the width is wrong")
    if spec.model.get("fault") == "stall":
        raise ts.TrainingError("no progress")
    width = spec.model.width
    model = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Linear(width, 1))
    return spec.make_trainer(
        model,
        points(20),
        loss=ts.Supervised(torch.nn.MSELoss()),
        valid_data=points(7),
        test_data=points(spec.data.test_size),
    )


def forgetful(spec):
    return ts.Trainer(
        torch.nn.Linear(3, 1),
        points(4),
        loss=ts.Supervised(torch.nn.MSELoss()),
        optimizer=lambda model: torch.optim.SGD(model.parameters()),
        config={"max_steps": 1},
    )


def nothing(spec):
    pass
"""
CONFIG = """
recipe: my_recipe:build
model: {width: 4}
data: {test_size: 5}
optimizer: {name: SGD, lr: 1e-1, schedule: cosine}
trainer: {run_dir: run, batch_size: 4, max_steps: 10}
"""
TRAIN = ("train", "project/config.yaml")


def truestep(*arguments, **options):
    command = [sys.executable, "-m", "truestep", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
