"""Starts DeepSpeed on the job's own ranks, quietly, and so that other engines can follow it."""

import functools
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from truestep.deepspeed.file import File
from truestep.distributed import failures
from truestep.distributed.group import Group
from truestep.distributed.init import COLLECTIVE_TIMEOUT
from truestep.errors import UsageError, require
from truestep.utils.messages import warn

# The trainer does these itself, in the one way for all engines.
_TAKEN_OVER = (
    *("optimizer", "scheduler", "bf16", "bfloat16", "fp16", "torch_autocast", "data_types"),
    *("train_batch_size", "managed_gradient_accumulation"),
    "steps_per_print",
)
_MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet")


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed settles on one kind of device when it is first imported."""
    with patch.dict(os.environ, {"DS_ACCELERATOR": device.type}):
        deepspeed = require("deepspeed", "deepspeed")
        kind = deepspeed.get_accelerator().device_name()
    if kind != device.type:
        raise UsageError(
            f"DeepSpeed was imported for {kind}, but the device is {device.type}. "
            f"Set DS_ACCELERATOR={device.type} in the environment."
        )
    return deepspeed


@contextmanager
def quietly() -> Iterator[None]:
    logger = logging.getLogger("DeepSpeed")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def starting(world: Group, device: torch.device) -> Iterator[Any]:
    """Gives the module `deepspeed`, ready to build an engine."""
    deepspeed = import_deepspeed(device)
    backend = dist.Backend.default_device_backend_map[device.type]
    if world.process_group is not None:
        backend = dist.get_backend(world.process_group)
    elif not dist.is_initialized():  # DeepSpeed needs a process group even on one process
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        failures.destroy_groups_at_exit()
    if device.index is not None or "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(device.index or 0)  # to DeepSpeed, the device's index
    with quietly():
        # This extension serves inference alone. Building it takes a compiler and a minute, and
        # a killed build leaves a lock on which every later start waits for ever.
        with patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None):
            deepspeed.init_distributed(backend)
        groups = deepspeed.utils.groups
        groups.mpu = groups._WORLD_GROUP = None  # those of an earlier engine

        def new_group(ranks: Any) -> Any:
            return _group(dist.group.WORLD, tuple(ranks), backend)

        with patch.object(sys.modules["deepspeed.comm.comm"].cdb, "new_group", new_group):
            yield deepspeed


@functools.cache
def _group(default_group: Any, ranks: tuple[int, ...], backend: str) -> Any:
    """DeepSpeed's own groups would time out during a long save, and pile up engine by engine."""
    return dist.new_group(list(ranks), COLLECTIVE_TIMEOUT, backend)


def engine_settings(deepspeed: Any, file: File, model: nn.Module) -> File:
    """What DeepSpeed itself gets: how to partition and communicate, and nothing that rescales."""
    if monitors := [key for key in _MONITORS if file.get(key, {}).get("enabled")]:
        warn(f"DeepSpeed's {monitors[0]} section is left out. Use log.trackers in its place.")
    settings = {key: x for key, x in file.items() if key not in (*_TAKEN_OVER, *_MONITORS)}
    settings |= {
        "zero_optimization": _zero_settings(file["zero_optimization"], model),
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # DeepSpeed's default is 1.0
        "gradient_allreduce_op": "mean" if file["zero_optimization"]["stage"] == 3 else "sum",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},
    }
    try:
        zero = deepspeed.DeepSpeedConfig(settings).zero_config
    except (deepspeed.DeepSpeedConfigError, AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"DeepSpeed refuses its configuration: {error}") from None
    # A bucket is allocated whole, however small the model.
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    settings["zero_optimization"]["reduce_bucket_size"] = min(zero.reduce_bucket_size, size + 1)
    return settings


def _zero_settings(given: File, model: nn.Module) -> File:
    # What "auto" means to transformers. DeepSpeed's own default is a bucket of 2 GB.
    width = getattr(getattr(model, "config", None), "hidden_size", None) or 2048
    zero = {"reduce_bucket_size": width * width, **given}
    if zero["stage"] == 3:
        for key, size in {
            "prefetch_bucket_size": int(0.9 * width * width),
            "param_persistence_threshold": 10 * width,
        }.items():
            if key not in zero:
                zero.setdefault(f"stage3_{key}", size)
    if zero["stage"] == 1:  # or it would leave out a parameter that the last pass did not use
        zero["overlap_comm"] = False
    if isinstance(offload := zero.get("offload_optimizer"), dict):
        zero["offload_optimizer"] = {**offload, "ratio": 1.0}
    # Left on, it replaces torch's `linear` for the whole process. The engine does so in passes.
    return {**zero, "memory_efficient_linear": False}


class Idle(Optimizer):
    """Stands in DeepSpeed's engine for the user's optimizers, which step just before it."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """DeepSpeed's step around this one sends out the new weights and frees the gradients."""
