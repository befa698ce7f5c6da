"""ComplEx with KvsAll beside dicee: time and peak memory of training and a test pass.

    python -m venv dicee && dicee/bin/pip install torch==2.13.0 dicee==0.3.3 "pyarrow<21"
    python -m benchmarks.kge --data data/wn18rr --dicee dicee/bin/python

dicee pins an old NumPy, so it needs an environment of its own. Each side is one whole command, from
start to exit, with the same model size, loss, optimizer, batch and threads. truestep also scores
the validation set and saves a checkpoint with the optimizer's state. dicee runs on the CPU only.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness

LEARNING_RATE = 0.1
# At start, dicee downloads a vocabulary that KvsAll never uses.
DICEE = """
import tiktoken, types
tiktoken.get_encoding = lambda name: types.SimpleNamespace(n_vocab=1, encode=lambda text: [0])
from dicee.scripts.run import main
main()
"""


def truestep(options, run):
    config = {
        "recipe": "kge",
        "model": {"dim": options.dim, "training": "KvsAll", "loss": "binary", "init_std": 1},
        "data": {name: f"{options.data}/{name}.txt" for name in ("train", "valid", "test")},
        "optimizer": {"name": "adam", "lr": LEARNING_RATE},
        "trainer": {
            "run_dir": str(run),
            "device": options.device,
            "batch_size": options.batch_size,
            "max_epochs": options.epochs,
            "valid": {"every": f"{options.epochs} epochs"},
        },
    }
    file = run.with_suffix(".yaml")
    file.write_text(json.dumps(config))
    return [sys.executable, "-m", "truestep", "train", str(file)]


def dicee(options, run):
    settings = {
        "dataset_dir": options.data,
        "path_to_store_single_run": run,
        "model": "ComplEx",
        "embedding_dim": options.dim,
        "scoring_technique": "KvsAll",
        "optim": "Adam",
        "lr": LEARNING_RATE,
        "batch_size": options.batch_size,
        "num_epochs": options.epochs,
        "eval_model": "test",
        "trainer": "torchCPUTrainer",
    }
    python = Path(options.dicee).absolute()
    return [python, "-c", DICEE, *(f"--{key}={value}" for key, value in settings.items())]


def test_mrr(run):
    if (run / "summary.json").exists():
        return json.loads((run / "summary.json").read_text())["metrics"]["test/mrr"]
    return json.loads((run / "eval_report.json").read_text())["Test"]["MRR"]


def measure(side, options):
    """Seconds, peak MiB and test MRR."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(options.threads))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        run = Path(folder, "run")
        command, start = side(options, run), time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | threads, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            sys.exit(f"{side.__name__} failed:\n{log.read()[-3000:]}")
        return seconds, usage.ru_maxrss / 1024, test_mrr(run)


def main():
    options = harness.arguments(
        __doc__, data="data/wn18rr", dicee="", dim=32, batch_size=1024, epochs=1, rounds=3
    )
    options.data = Path(options.data).absolute()
    sides = [truestep, dicee] if options.dicee and options.device == "cpu" else [truestep]
    contenders = {side.__name__: functools.partial(measure, side, options) for side in sides}
    results = harness.interleave(contenders, options.rounds)
    seconds, memory, scores = (
        {name: [run[column] for run in runs] for name, runs in results.items()}
        for column in range(3)
    )
    harness.table(f"{options.epochs} epoch(s) and a test pass", seconds, "seconds", digits=1)
    harness.table("Peak memory", memory, "MiB")
    harness.table("Filtered test MRR", scores, "MRR", digits=4)


if __name__ == "__main__":
    main()
