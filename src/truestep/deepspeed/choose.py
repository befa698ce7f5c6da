"""From a DeepSpeed configuration to the settings and the engine that it asks for."""

import torch

from truestep.config import Config
from truestep.deepspeed.file import adopt_file, uses_pipeline
from truestep.deepspeed.library import import_deepspeed
from truestep.distributed.group import Group
from truestep.errors import UsageError
from truestep.parallel.base import Engine


def configure(model: object, config: Config, world: Group, device: torch.device) -> Config:
    if config.parallel.tensor > 1:
        raise UsageError(
            "parallel.tensor cuts weights into DTensors, which DeepSpeed cannot partition. "
            "Combine it with parallel.engine='fsdp'."
        )
    if isinstance(model, import_deepspeed(device).PipelineModule):
        raise UsageError(
            "A PipelineModule holds one stage under names of its own. Give the trainer "
            "nn.Sequential(*layers), on the meta device if it is large, and set parallel.pipeline."
        )
    return adopt_file(config, world.size)


def engine_class(config: Config) -> type[Engine]:
    """These modules import DeepSpeed, so `configure` comes first."""
    from truestep.deepspeed.pipeline import DeepSpeedPipeline
    from truestep.deepspeed.zero import Zero

    return DeepSpeedPipeline if uses_pipeline(config) else Zero
