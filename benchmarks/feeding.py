"""What it costs to get a step's batch, beside torch's DataLoader and the bare indexed reads."""

import itertools
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from benchmarks.harness import arguments, interleave, table
from truestep.data.batches import Position
from truestep.data.build import build_loader
from truestep.distributed.group import Group

BATCH = 64


def timed(batches, steps, device):
    def measure():
        began = time.perf_counter()
        for _ in itertools.islice(batches, steps):
            pass
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    return measure


def truestep_batches(data, device, position):
    config = ts.Config(batch_size=BATCH)
    loader = build_loader(data, None, config, Group(), device, training=True, name="data")
    return loader.steps(position, position.offset // BATCH)


def loaded(data, device):
    loader = DataLoader(data, BATCH, shuffle=True, pin_memory=device.type == "cuda")
    while True:
        for batch in loader:
            yield [tensor.to(device, non_blocking=True) for tensor in batch]


def indexed(data, device):
    while True:
        for rows in torch.randperm(len(data)).split(BATCH):
            yield [tensor.index_select(0, rows).to(device) for tensor in data.tensors]


def first_batch(step):
    began = time.perf_counter()
    next(truestep_batches(range(10**8), torch.device("cpu"), Position(0, step * BATCH)))
    return time.perf_counter() - began


def main():
    options = arguments(__doc__, steps=2000, samples=60_000)
    device = torch.device(options.device)
    data = TensorDataset(torch.randn(options.samples, 784), torch.randint(10, (options.samples,)))
    sources = {
        "truestep": truestep_batches(data, device, Position()),
        "index_select alone": indexed(data, device),
        "DataLoader": loaded(data, device),
    }
    contenders = {name: timed(each, options.steps, device) for name, each in sources.items()}
    results = interleave(contenders, options.rounds)
    table("A batch of 64 by 784 from a TensorDataset", results, "µs", scale=1e6, digits=1)

    seeks = {"step 10": lambda: first_batch(10), "step 1,000,000": lambda: first_batch(10**6)}
    title = "Opening 100 million samples and reading one batch"
    table(title, interleave(seeks, options.rounds), "ms", scale=1e3, ours="step 10", digits=1)


if __name__ == "__main__":
    main()
