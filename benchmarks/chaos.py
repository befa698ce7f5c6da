"""Kills a 2-rank run again and again, then compares it with an unbroken one.

    python -m benchmarks.chaos [--kills 200] [--seed 0]

The seed decides each kill's signal, its victims, the phase that it aims at and its delay. Ranks
are forked from this process, so a restart costs no imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, so the ranks inherit it
from torch import nn

import truestep as ts
from truestep import Trainer

RANKS = 2
PHASES = ("loading", "stepping", "validating", "saving", "retention")
SIGNALS = (signal.SIGKILL, signal.SIGTERM)
STEPS_PER_KILL = 10  # enough that the run outlasts its kills
DISK_DELAY = 0.002  # stretches each file operation, so that a kill can land between two
PATIENCE = 120

fork = multiprocessing.get_context("fork")


class Noisy(torch.utils.data.Dataset):
    """Augmentation that draws from torch's generator and from Python's."""

    def __init__(self, size):
        self.inputs = torch.randn(size, 16, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return inputs * random.uniform(0.9, 1.1) + 0.1 * torch.randn(16), inputs[:4].argmax()


class Phases(ts.Callback):
    """Shows the parent what rank 0's loop and its background writer are doing."""

    def __init__(self):
        self._doing = fork.RawArray("b", [-1, -1])

    @property
    def current(self):
        loop, writer = self._doing
        index = writer if writer >= 0 else loop
        return PHASES[index] if index >= 0 else None

    def _enter(self, phase, thread=0):
        if os.environ["RANK"] == "0":
            self._doing[thread] = PHASES.index(phase) if phase else -1

    def setup(self, trainer):
        sys.addaudithook(self._slow_disk)
        self._enter("loading")

    def on_step_start(self, trainer):
        self._enter("stepping")

    def on_validation_start(self, trainer):
        self._enter("validating")

    def on_save_start(self, trainer):
        self._enter("saving")

    def _slow_disk(self, event, arguments):
        removes = event in ("os.remove", "os.rmdir", "shutil.rmtree")
        if not (removes or event in ("open", "os.rename", "os.mkdir")):
            return
        if threading.current_thread() is not threading.main_thread():
            self._enter("retention" if removes else "saving", thread=1)
            time.sleep(DISK_DELAY)
            self._enter(None, thread=1)


def train(run_dir, steps, callbacks):
    torch.manual_seed(0)
    Trainer(
        nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4)),
        Noisy(101),
        loss=ts.Supervised(nn.CrossEntropyLoss()),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2),
        scheduler=lambda optimizer, total: torch.optim.lr_scheduler.LinearLR(
            optimizer, 1, 0, total
        ),
        valid_data=Noisy(37),
        callbacks=callbacks,
        config=ts.Config(
            run_dir=run_dir,
            device="cpu",
            batch_size=15,
            micro_batch_size=4,
            max_steps=steps,
            clip_norm=1.0,
            log={"every": 3, "progress": False},
            valid={"every": 5},
            checkpoint={"every": 4, "keep_last": 2, "keep_best": 1},
        ),
    ).fit()


class Attempt:
    """One start of both ranks."""

    def __init__(self, run_dir, steps, callbacks=()):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        self.log = run_dir.with_suffix(".log")
        self.log.write_text("")
        work = (port, run_dir, steps, callbacks)
        self.ranks = [
            fork.Process(target=self._rank, args=(n, *work), daemon=True) for n in range(RANKS)
        ]
        for rank in self.ranks:
            rank.start()

    def _rank(self, rank, port, *work):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        torch.set_num_threads(1)
        output = os.open(self.log, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(output, stream)
        train(*work)

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or not all(rank.is_alive() for rank in self.ranks):
                self.fail("The run ended or hung before its kill.")
            time.sleep(DISK_DELAY / 10)

    def expect(self, *codes, patience=None):
        for rank in self.ranks:
            rank.join(patience)
        found = [rank.exitcode for rank in self.ranks]
        if not set(found) <= set(codes):
            self.fail(f"The ranks' exit codes are {found}, not among {codes}.")

    def fail(self, reason):
        for rank in self.ranks:
            rank.kill()
        sys.exit(f"{reason} Its output:\n{self.log.read_text()}")


def kill_once(run_dir, steps, chance):
    """Start the run and kill it. Returns the phase that was hit, the signal and the victims."""
    target, number = chance.choice(PHASES), chance.choice(SIGNALS)
    victims = chance.choice([(0,), (1,), (0, 1)])
    delay = chance.uniform(0, DISK_DELAY * (10 if target in ("stepping", "saving") else 1))
    phases = Phases()
    attempt = Attempt(run_dir, steps, [phases])
    # Loading is over for good once another phase begins.
    attempt.wait_for(lambda: phases.current == target or (target == "loading" and phases.current))
    time.sleep(delay)
    phase = phases.current
    for victim in victims:
        os.kill(attempt.ranks[victim].pid, number)
    # A rank that outlives the other must notice by itself.
    codes = [128 + number] if number == signal.SIGTERM else [-number, 1]
    attempt.expect(*codes, patience=PATIENCE)
    return phase, number, victims


def logged(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if not k.startswith("perf/")} for line in lines]


def report(kills):
    hits = Counter((phase, number) for phase, number, _ in kills)
    print(f"{'':12}" + "".join(f"{number.name:>9}" for number in SIGNALS))
    for phase in PHASES:
        print(f"{phase:12}" + "".join(f"{hits[phase, number]:9}" for number in SIGNALS))
    both = sum(len(victims) == RANKS for _, _, victims in kills)
    print(f"{len(kills)} kills: {len(kills) - both} of one rank, {both} of both")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    steps, chance = STEPS_PER_KILL * (options.kills + 4), random.Random(options.seed)

    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
        reference = Attempt(unbroken, steps)
        kills = [kill_once(broken, steps, chance) for _ in range(options.kills)]
        Attempt(broken, steps).expect(0)
        reference.expect(0)
        report(kills)

        ours, theirs = ts.load_weights(broken), ts.load_weights(unbroken)
        same_weights = all(torch.equal(ours[name], theirs[name]) for name in theirs)
        same_log = logged(broken) == logged(unbroken)
        print(f"weights after {steps} steps: {'identical' if same_weights else 'DIFFERENT'}")
        print(
            f"{len(logged(unbroken))} lines of metrics: {'identical' if same_log else 'DIFFERENT'}"
        )
    sys.exit(0 if same_weights and same_log else 1)


if __name__ == "__main__":
    main()
