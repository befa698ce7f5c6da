"""Each native engine beside a hand-written loop, FSDP's memory, and a layout for 1,024 ranks."""

import ctypes
import functools
import resource
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import truestep as ts
from benchmarks import harness
from benchmarks.contenders import Tick, without_onednn
from truestep.distributed.shards import local
from truestep.testing import RankPool

VOCABULARY, LENGTH, BATCH, WARM_UP = 512, 32, 32, 3
PLAN = {
    "0": "embedding_rowwise",
    "*.up": "colwise",
    "*.down": "rowwise",
    "5": "colwise_gather_output",
}
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def stack(width, depth=4):
    torch.manual_seed(0)
    blocks = (Block(width) for _ in range(depth))
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def tokens(samples, length=LENGTH):
    drawn = torch.randint(VOCABULARY, (samples, length), generator=torch.Generator().manual_seed(0))
    return TensorDataset(drawn, drawn.roll(1, 1))


def criterion(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def trainer_for(model, data, parallel, run_dir, callbacks=(), **settings):
    settings = {"batch_size": BATCH, "clip_norm": 1.0, "log": {"progress": False}, **settings}
    config = ts.Config(run_dir=run_dir, parallel=parallel, device="cpu", **settings)
    loss = ts.Supervised(criterion)
    return ts.Trainer(model, data, loss=loss, optimizer=adamw, callbacks=callbacks, config=config)


# Speed


def with_truestep(parallel, width, steps, run_dir):
    harness.quieten()
    watch = harness.Stopwatch(WARM_UP, steps)
    data = tokens(BATCH * watch.total)
    trainer = trainer_for(
        stack(width), data, parallel, run_dir, [Tick(watch)], max_steps=watch.total
    )
    with without_onednn():  # so that only the engines differ
        trainer.fit()
    return watch.seconds_a_step


def by_hand(wrap, width, steps, shares_data=False):
    harness.quieten()
    watch, model = harness.Stopwatch(WARM_UP, steps), wrap(stack(width))
    optimizer, data = adamw(model), tokens(BATCH * watch.total)
    for indices in torch.randperm(len(data)).split(BATCH):
        own = indices if shares_data else indices[dist.get_rank() :: dist.get_world_size()]
        inputs, labels = data[own]
        criterion(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        watch.tick()
    return watch.seconds_a_step


@functools.cache
def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def with_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    for module in (*model[1:-1], model):
        fully_shard(module, mesh=mesh())
    return model


def with_tensor_parallelism(model):
    from torch.distributed.tensor.parallel import parallelize_module

    from truestep.parallel.tensor_parallel import STYLES

    return parallelize_module(model, mesh(), {name: STYLES[x]() for name, x in PLAN.items()})


def compare(pool, title, parallel, hand_written, options):
    """`hand_written(width, steps)` runs on each of two ranks, and returns its seconds a step."""

    def ours():
        with tempfile.TemporaryDirectory() as run_dir:
            return max(pool(2, with_truestep, parallel, options.width, options.steps, run_dir))

    def theirs():
        return max(pool(2, hand_written, options.width, options.steps))

    results = harness.interleave({"truestep": ours, "hand-written": theirs}, options.rounds)
    harness.table(f"{title}, 2 ranks", results, "ms a step", scale=1e3, digits=1)


def speed(options):
    engines = {
        "DDP": ({}, with_ddp),
        "FSDP2": ({"engine": "fsdp", "wrap": "Block"}, with_fsdp),
        "Tensor parallelism": ({"tensor": 2, "tensor_plan": PLAN}, with_tensor_parallelism),
    }
    with RankPool() as pool:
        for title, (parallel, wrap) in engines.items():
            loop = functools.partial(by_hand, wrap, shares_data="tensor" in parallel)
            compare(pool, title, parallel, loop, options)


# Memory


_M_MMAP_THRESHOLD = -3


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def megabytes_to_train(parallel, depth, steps, folder):
    """How far a run raises this process's peak, beyond what a tiny run has loaded already."""
    # glibc would keep what is freed, and the peak would measure that and not the tensors.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    harness.quieten()
    for name, width in (("tiny", 8), ("large", 512)):
        before = peak_megabytes()
        with torch.device("meta"):
            model = stack(width, depth)
        settings = {"max_steps": steps, "batch_size": 4}
        trainer_for(model, tokens(16, 4), parallel, f"{folder}/{name}", **settings).fit()
    return peak_megabytes() - before


def memory_by_shards(title, parallel, depth):
    size = sum(p.numel() for p in Block(512).parameters()) * depth
    print(f"\n{title}: one rank's peak memory in MiB, {size / 1e6:.0f}M parameters, AdamW\n")
    print("| shards | initialise, train, save | load, train, save |\n|---:|---:|---:|")
    for shards in (1, 2, 4):
        peaks = []
        with tempfile.TemporaryDirectory() as folder:
            for steps in (2, 3):
                with RankPool() as pool:  # a process's peak never falls
                    peaks.append(
                        max(pool(shards, megabytes_to_train, parallel, depth, steps, folder))
                    )
        print(f"| {shards} | {peaks[0]:,.0f} | {peaks[1]:,.0f} |", flush=True)


def memory(options):
    memory_by_shards("FSDP2", {"engine": "fsdp", "wrap": "Block"}, options.depth)


# Scale


def lay_out(sizes, ranks, parallel):
    """One rank among many that do not exist: the parameters, its seconds and its state's bytes."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import LlamaConfig, LlamaForCausalLM

    import truestep.parallel.fsdp  # noqa: F401 (importing is not part of the time)

    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 3, world_size=ranks)
    try:
        began = time.perf_counter()
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(**sizes))
        engine = trainer_for(model, None, parallel, "never-written").engine
        seconds = time.perf_counter() - began
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        engine.optimizer_step(engine.optimizers, 1.0, torch.zeros(()), None)
        state = engine.state_dict()
        moments = [x for each in state["optimizer"].values() for x in each.values()]
        held = sum(local(x).nbytes for x in (*state["model"].values(), *moments))
        return sum(p.numel() for p in model.parameters()), seconds, held
    finally:
        dist.destroy_process_group()


def scale(options):
    layouts = {
        "1,024 shards": {},
        "8 replicas × 128 shards": {"replicate": 8},
        "128 shards × 8 tensor parts": {"tensor": 8},
    }
    sizes = LLAMA_7B | {"num_hidden_layers": options.layers}
    print("\nLlama on the meta device, one rank of 1,024 in torch's fake process group\n")
    print(
        "| layout | parameters | set-up, s | weights and AdamW state, MiB |\n|---|---:|---:|---:|"
    )
    for name, parallel in layouts.items():
        count, seconds, held = lay_out(sizes, 1024, {"engine": "fsdp", **parallel})
        print(f"| {name} | {count / 1e9:.2f}B | {seconds:.1f} | {held / 2**20:,.0f} |", flush=True)


def main():
    parts = {"speed": speed, "memory": memory, "scale": scale}
    sizes = {"width": 256, "steps": 10, "depth": 24, "layers": LLAMA_7B["num_hidden_layers"]}
    options = harness.arguments(__doc__, parts=list(parts), **sizes)
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
