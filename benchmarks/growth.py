"""Time and memory must grow no faster than the job."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import truestep as ts
from benchmarks import contenders, harness
from truestep.checkpoint.export import export_weights
from truestep.checkpoint.inspection import inspect_run


class Resident(ts.Callback):
    """Notes the process's resident memory at some steps."""

    passive = True

    def __init__(self, steps):
        self.steps, self.mebibytes = steps, {}

    def on_step_end(self, trainer):
        if trainer.step in self.steps:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.mebibytes[f"step {trainer.step:,}"] = [pages * os.sysconf("SC_PAGE_SIZE") / 2**20]


def trainer_for(model, folder, callbacks=(), **settings):
    data = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0))
    return ts.Trainer(
        model,
        data,
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=contenders.adamw,
        valid_data=data[:32],
        callbacks=callbacks,
        config=ts.Config(run_dir=folder, device="cpu", **settings),
    )


def memory(steps):
    resident = Resident({steps // 10, steps // 2, steps})
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": steps, "checkpoint": {"every": 1000}, "log": {"progress": False}}
        trainer_for(nn.Linear(4, 4), folder, [resident], **settings).fit()
    title = "Resident memory of a run that logs, validates and saves"
    harness.table(title, resident.mebibytes, "MiB", ours=next(iter(resident.mebibytes)), digits=1)


class Wide(nn.ModuleList):
    def forward(self, inputs):
        return sum(layer(inputs) for layer in self)


def many_tensors(tensors):
    """Seconds for each thing that a user does with a run."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:

        def fit(steps):
            trainer_for(model, folder, max_steps=steps, log={"progress": False}).fit()

        model = Wide(nn.Linear(4, 4) for _ in range(tensors // 2))
        for name, work in {
            "three steps and a save": partial(fit, 3),
            "a resume, a step and a save": partial(fit, 4),
            "load_weights": partial(ts.load_weights, folder),
            "export": partial(export_weights, folder, Path(folder, "weights.safetensors")),
            "inspect": lambda: list(inspect_run(folder)),
        }.items():
            began = time.perf_counter()
            work()
            seconds[name] = time.perf_counter() - began
    return seconds


def main():
    options = harness.arguments(__doc__, steps=100_000, tensors=10_000)
    memory(options.steps)
    _, small, large = map(many_tensors, (2, options.tensors // 10, options.tensors))
    print(f"\n| seconds | {options.tensors // 10:,} tensors | {options.tensors:,} tensors |")
    print("|---|---:|---:|")
    for name in small:
        print(f"| {name} | {small[name]:.2f} | {large[name]:.2f} |")


if __name__ == "__main__":
    main()
