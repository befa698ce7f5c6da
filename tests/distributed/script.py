"""A user's script, which knows of no launcher."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import truestep as ts

STEPS = 12


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size, fault=None):
        self._inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self._fault = fault

    def __len__(self):
        return len(self._inputs)

    def __getitem__(self, index):
        if self._fault:
            self._fault(index)
        return self._inputs[index] + 0.1 * torch.randn(4), self._inputs[index].argmax()


class At(ts.Callback):
    """Calls `action` on one rank, once this many steps are finished."""

    def __init__(self, step, action, rank=1):
        self._when, self._action = (step, rank), action

    def on_step_end(self, trainer):
        if (trainer.step, trainer.ranks.rank) == self._when:
            self._action()


def fit(*callbacks, data=None, valid_data=None, **settings):
    torch.manual_seed(0)
    settings = {"run_dir": "run", "batch_size": 6, "max_steps": STEPS, "device": "cpu"} | settings
    return ts.Trainer(
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4)),
        data or Noisy(29),
        loss=ts.Supervised(nn.CrossEntropyLoss()),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        valid_data=valid_data or Noisy(31),
        callbacks=callbacks,
        config=ts.Config(checkpoint={"every": 4}, log={"every": 2}, **settings),
    ).fit()


def pause():
    """Say which process this is, and wait for the test to remove that note."""
    Path("writing").write_text(str(os.getpid()))
    paused = Path("writing").rename("paused")
    while paused.exists():
        time.sleep(0.02)


if __name__ == "__main__":
    pauses = os.environ.get("PAUSE") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    fit(*[At(10, pause)] * bool(pauses), guard={"stall": os.environ.get("STALL", "10 minutes")})
