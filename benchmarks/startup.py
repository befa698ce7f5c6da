"""Start-up: whole processes, timed from outside."""

import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks import harness

SETUP = """
import torch
model, data = torch.nn.Linear(4, 2), torch.utils.data.TensorDataset(torch.randn(8, 4))
optimizer = torch.optim.AdamW(model.parameters())
"""
PLAIN_STEP = (
    SETUP
    + """
import os
model(*next(iter(torch.utils.data.DataLoader(data, 8)))).sum().backward()
optimizer.step()
os._exit(0)
"""
)
OUR_STEP = (
    SETUP
    + """
import os, truestep as ts
class Leave(ts.Callback):
    def on_step_end(self, trainer):
        os._exit(0)
loss, config = lambda model, batch: model(*batch).sum(), ts.Config(max_steps=2, device="cpu")
ts.Trainer(model, data, loss=loss, optimizer=optimizer, callbacks=[Leave()], config=config).fit()
"""
)
TABLES = {
    "Import": {
        "truestep": ["-c", "from truestep import Config, Trainer; import os; os._exit(0)"],
        "torch": ["-c", "import torch, os; os._exit(0)"],
        "Lightning": ["-c", "import lightning, os; os._exit(0)"],
        "transformers": ["-c", "from transformers import Trainer; import os; os._exit(0)"],
    },
    "To the end of the first step": {"truestep": ["-c", OUR_STEP], "torch": ["-c", PLAIN_STEP]},
    "truestep --help": {"truestep": ["-m", "truestep", "--help"]},
}


def seconds(arguments):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)
        return time.perf_counter() - began


def main():
    options = harness.arguments(__doc__)
    for title, commands in TABLES.items():
        runs = {name: partial(seconds, arguments) for name, arguments in commands.items()}
        harness.table(title, harness.interleave(runs, options.rounds), "seconds", digits=2)


if __name__ == "__main__":
    main()
