"""From a DeepSpeed configuration to the settings and the engine that it asks for."""

import torch

from truestep.cluster.ranks import Ranks
from truestep.config import Config
from truestep.engines.base import Engine
from truestep.engines.deepspeed.file import adopt_file, uses_pipeline
from truestep.engines.deepspeed.library import import_deepspeed
from truestep.errors import UsageError


def configure(config: Config, world: Ranks, device: torch.device) -> Config:
    if config.parallel.tensor > 1:
        raise UsageError(
            "parallel.tensor cuts weights into DTensors, which DeepSpeed cannot partition. "
            "Combine it with parallel.engine='fsdp'."
        )
    import_deepspeed(device)
    return adopt_file(config, world.size)


def engine_class(config: Config) -> type[Engine]:
    """These modules import DeepSpeed, so `configure` comes first."""
    from truestep.engines.deepspeed.pipeline import DeepSpeedPipeline
    from truestep.engines.deepspeed.zero import Zero

    return DeepSpeedPipeline if uses_pipeline(config) else Zero
