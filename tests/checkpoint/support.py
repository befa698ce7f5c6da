"""A run's checkpoints without a trainer around them."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from truestep.checkpoint.manager import CheckpointManager
from truestep.checkpoint.manifest import prepend_hash
from truestep.checkpoint.run_dir import RunDirectory
from truestep.config import CheckpointConfig
from truestep.distributed.init import connect


def world():
    return connect("cpu")[0]


@contextmanager
def opened(url="run", **settings):
    with (
        RunDirectory(url, world()) as folder,
        closing(CheckpointManager(folder, CheckpointConfig(**settings), world())) as checkpoints,
    ):
        yield checkpoints


def state_at(step):
    return {
        "model": {"weight": torch.full((3, 4), float(step)), "base": torch.arange(50.0)},
        "optimizer": {"weight": {"momentum": torch.full((3, 4), -float(step))}},
        "loop": {"step": step},
    }


def save_steps(steps, url="run", scores=None, **settings):
    with opened(url, **settings) as checkpoints:
        checkpoints.latest()
        for step in steps:
            checkpoints.save(step, state_at(step), score=(scores or {}).get(step), frozen={"base"})


def resumed_step(url="run", **settings):
    with opened(url, **settings) as checkpoints:
        checkpoint = checkpoints.latest()
        if checkpoint is None:
            return None
        for name, tensor in state_at(checkpoint.step)["model"].items():
            assert torch.equal(checkpoint.tree["model"][name].read(), tensor)
        return checkpoint.step


def file_of(step, start, run="run"):
    (path,) = Path(run, "checkpoints", f"step_{step:06d}").glob(f"{start}*")
    return path


def listing(root="run/checkpoints"):
    """Every file's content and every folder, by relative path."""
    paths = sorted(Path(root).rglob("*"))
    return {str(p.relative_to(root)): p.read_bytes() if p.is_file() else None for p in paths}


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def with_hash(fields):
    """A manifest with any content, and the right hash for it."""
    return prepend_hash(json.dumps({k: v for k, v in fields.items() if k != "xxh3"})[1:].encode())


def edit_manifest(step, change):
    path = file_of(step, "manifest")
    fields = json.loads(path.read_bytes())
    change(fields)
    path.write_bytes(with_hash(fields))
