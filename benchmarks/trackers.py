"""What watching a run costs: trackers on the Shakespeare-size GPT, and a report on a long log.

    python -m benchmarks.trackers

W&B is offline, and MLflow is a server on loopback that shares this machine's cores.
"""

import contextlib
import functools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness  # isort: split

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import truestep as ts
from benchmarks.contenders import Tick
from truestep.metrics.report import write_report
from truestep.recipes.lm.gpt import GPT, Shape

VOCABULARY, CONTEXT, BATCH = 65, 64, 12
NAMES = ["loss", "lr", "grad_norm", "grad_norm_clipped", "epoch", "skipped_steps"]
RATES = ["samples_per_second", "targets_per_second", "step_time", "data_wait", "peak_memory"]


def loss(model, batch):
    tokens = batch[0]
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def seconds_a_step(options, home, trackers):
    stopwatch = harness.Stopwatch(options.warm_up, options.steps)
    config = ts.Config(
        run_dir=tempfile.mkdtemp(dir=home),
        device=options.device,
        batch_size=BATCH,
        max_steps=stopwatch.total,
        clip_norm=1.0,
        log={"every": 10, "trackers": trackers, "progress": False},
    )
    ts.Trainer(
        GPT(Shape(layers=4, heads=4, width=128, context=CONTEXT), VOCABULARY),
        TensorDataset(torch.randint(VOCABULARY, (10_000, CONTEXT + 1))),
        loss=loss,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
        callbacks=[Tick(stopwatch)],
        config=config,
    ).fit()
    return stopwatch.seconds_a_step


@contextlib.contextmanager
def mlflow_server(home):
    environment = os.environ | {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{home}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": f"{home}/artifacts",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app"]
        command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
        server = subprocess.Popen(command, env=environment, cwd=home, pass_fds=[listener.fileno()])
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        import mlflow

        mlflow.search_experiments()  # returns once the server is up
        yield
    finally:
        server.kill()
        server.wait()


def seconds_a_report(home, lines):
    names = [*(f"train/{name}" for name in NAMES), *(f"perf/{name}" for name in RATES)]
    with Path(home, "metrics.jsonl").open("w") as file:
        for step in range(1, lines + 1):
            print(json.dumps({"step": step} | {name: random.random() for name in names}), file=file)
    began = time.perf_counter()
    write_report(home, Path(home, "report.html"))
    return time.perf_counter() - began


def main():
    options = harness.arguments(__doc__, warm_up=100, steps=300, lines=1_000_000)
    os.environ.update(WANDB_SILENT="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
    with tempfile.TemporaryDirectory() as home, mlflow_server(home):
        measure = functools.partial(seconds_a_step, options, home)
        contenders = {
            "no tracker": lambda: measure([]),
            "TensorBoard, W&B and MLflow": lambda: measure(["tensorboard", "wandb", "mlflow"]),
        }
        results = harness.interleave(contenders, options.rounds)
        title = "A line every 10 steps"
        harness.table(title, results, "ms a step", scale=1e3, ours="no tracker", digits=2)
        seconds = seconds_a_report(home, options.lines)
        print(f"\nA report on {options.lines:,} lines of 11 values: {seconds:.1f} s")


if __name__ == "__main__":
    main()
