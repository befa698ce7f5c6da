"""From settings to an engine."""

import torch
from torch import nn

from truestep.config import Config
from truestep.distributed.group import Group
from truestep.distributed.shards import is_dtensor
from truestep.errors import UsageError
from truestep.losses.contract import LossFunction
from truestep.parallel.activation_checkpoint import recompute_blocks
from truestep.parallel.base import Engine
from truestep.parallel.ddp import DataParallel
from truestep.utils.modules import adopt_model, refuse_reuse


def create_engine(
    model: nn.Module, loss: LossFunction, config: Config, world: Group, device: torch.device
) -> Engine:
    """Refuse what cannot work, and set up the engine that the settings ask for."""
    if config.parallel.engine == "deepspeed":
        from truestep.deepspeed.choose import configure

        config = configure(model, config, world, device)
    parallel = config.parallel
    shared = parallel.tensor * parallel.pipeline * parallel.replicate
    if world.size % shared:
        raise UsageError(
            f"parallel.tensor={parallel.tensor}, pipeline={parallel.pipeline} and replicate="
            f"{parallel.replicate} need a multiple of {shared} ranks, but the job has "
            f"{world.size}. Start it with --nproc {shared}, or under torchrun."
        )
    kind = _engine_class(config, world, device)
    if config.micro_batch_size == "auto" and not kind.recovers_from_out_of_memory:
        raise UsageError(
            "micro_batch_size='auto' needs one process or DDP: ranks that share a model cannot "
            "repeat a step that one of them abandoned. Give a number."
        )
    if config.precision == "auto":
        config = config.model_copy(update={"precision": "bf16" if _has_bf16(device) else "fp32"})
    model = adopt_model(model, config.precision)
    if any(map(is_dtensor, model.parameters())):
        refuse_reuse()
    if parallel.activation_checkpointing:
        recompute_blocks(model, parallel.wrap)
    return kind(model, loss, config, world, device)


def _engine_class(config: Config, world: Group, device: torch.device) -> type[Engine]:
    """Engines are imported when chosen: some take seconds."""
    parallel = config.parallel
    if parallel.engine == "deepspeed":
        from truestep.deepspeed.choose import engine_class

        return engine_class(config)
    if parallel.pipeline > 1:
        if parallel.engine == "fsdp" or parallel.tensor > 1:
            raise UsageError(
                "A pipeline's stages can be replicated, but not sharded by FSDP or tensor "
                "parallelism. To shard their optimizer state, set parallel.engine='deepspeed'."
            )
        from truestep.parallel.pipeline.native import Pipeline

        return Pipeline
    waits = config.precision == "fp16" or config.guard.spike or config.micro_batch_size == "auto"
    if world.size == 1 and device.type == "cuda" and config.compile and not waits:
        from truestep.parallel.replay import Replaying

        return Replaying
    if world.size == 1:
        return Engine
    if world.size == parallel.tensor:
        from truestep.parallel.sharded import Sharded

        return Sharded
    if parallel.engine == "fsdp" or parallel.tensor > 1:
        from truestep.parallel.fsdp import FullySharded

        return FullySharded
    return DataParallel


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
