"""From settings to an engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep.config import Config
from truestep.data.batches import MicroBatch
from truestep.distributed.group import Group
from truestep.distributed.shards import is_dtensor, local
from truestep.errors import UsageError
from truestep.losses.choose import missing_loss
from truestep.losses.contract import Loss, LossFunction, Number, lean
from truestep.losses.supervised import Supervised
from truestep.optim.optimizers import OptimizerSource
from truestep.parallel import engine as protocol
from truestep.parallel.activation_checkpoint import recompute_blocks
from truestep.parallel.base import Engine, SchedulerSource
from truestep.parallel.ddp import DataParallel
from truestep.parallel.dims import ParallelDims
from truestep.parallel.engine import Params, Shard
from truestep.utils.modules import adopt_model, refuse_reuse


def resolve_config(config: Config, model: nn.Module, world: Group, device: torch.device) -> Config:
    """The settings with nothing left open. Raises if they cannot work on these ranks."""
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
    if config.micro_batch_size is None and parallel.pipeline > 1:
        size = math.ceil(config.batch_size / (world.size * 4))
        config = config.model_copy(update={"micro_batch_size": size})
    return config


def create_engine(
    model: nn.Module, loss: LossFunction, config: Config, world: Group, device: torch.device
) -> Engine:
    return _create(model, loss, resolve_config(config, model, world, device), world, device)


def build_engine(
    model: nn.Module,
    optimizer: OptimizerSource | None,
    config: Config,
    world: Group,
    device: torch.device,
    before_write: Callable[[], None],
) -> protocol.Engine:
    """Lay the model out over the ranks and build its optimizers. `config` must be resolved."""
    inner = _create(model, missing_loss, config, world, device)
    inner.set_optimizers(optimizer)
    inner.before_write = before_write
    return _Adapter(inner)


def prepare_loss(loss: LossFunction, config: Config) -> LossFunction:
    """The loss as the engine should be given it: compiled, if the settings say so."""
    pipelined = config.parallel.pipeline > 1
    if config.parallel.engine == "deepspeed":
        from truestep.deepspeed.file import uses_pipeline

        pipelined = uses_pipeline(config)
    if pipelined:
        if type(loss).__call__ is not Supervised.__call__ and loss is not missing_loss:
            raise UsageError(
                "A pipeline needs loss=ts.Supervised(criterion) and (inputs, targets) batches: "
                "the first stage takes the inputs, and only the last has outputs to compare."
            )
        return loss
    return torch.compile(lean(loss)) if config.compile else loss


def resolve_scheduler(config: Config, given: SchedulerSource | None) -> SchedulerSource | None:
    """The function that makes each optimizer's scheduler. DeepSpeed's file may name one."""
    if config.parallel.engine != "deepspeed":
        return given
    from truestep.deepspeed.file import read_file
    from truestep.deepspeed.sections import scheduler_from

    return scheduler_from(read_file(config), given)


class _Adapter:
    def __init__(self, inner: Engine) -> None:
        self.inner, self.model, self.optimizers = inner, inner.model, inner.optimizers
        self.params = inner.parameters()
        self.grad_scale: Number = 1.0
        self.dims = ParallelDims(
            inner.world,
            inner.device,
            inner.data,
            inner.reports,
            inner.world.rank if hasattr(inner, "stages") else inner.data.rank,
            inner.min_micro_batches,
            not inner.recovers_from_out_of_memory,
            inner.describe(),
        )

    def forward(self, fn: Callable[[Any, Any], Any], micro_batches: list[MicroBatch]) -> list[Any]:
        results = [self.inner.apply(fn, each) for each in micro_batches]
        self.inner.rest()
        return results

    def forward_backward(
        self, loss_fn: LossFunction, micro_batches: list[MicroBatch], params: Params, scale: Any
    ) -> list[Loss]:
        self.inner.loss = loss_fn
        return self.inner.backward(micro_batches, scale)

    def reduce_gradients(self, params: Params, scalars: Tensor) -> Tensor:
        return self.inner.synchronise(scalars)

    def local_shards(self, params: Params) -> list[Shard]:
        return [
            Shard(name, local(p.detach()), None if p.grad is None else local(p.grad), True)
            for name, p in self.params.items()
        ]

    def optimizer_step(
        self, optimizers: Any, grad_scale: Number, found_inf: Tensor, closure: Any
    ) -> None:
        self.inner.before_write()
        self.inner.update(torch.as_tensor(grad_scale, device=found_inf.device), found_inf, closure)

    def zero_grad(self, params: Params) -> None:
        self.inner.discard()

    def state_dict(self, *, optimizer: bool = True) -> dict[str, Any]:
        state: dict[str, Any] = {"model": self.inner.weights()}
        if optimizer:
            state["optimizer"] = self.inner.optimizer_state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.inner.load_weights(state["model"])
        if "optimizer" in state:
            self.inner.load_optimizer_state(state["optimizer"])

    def norms(self, kind: Literal["weights", "gradients"]) -> dict[str, Tensor]:
        self.inner.divisor = self.grad_scale
        return self.inner.norms(kind)


def _create(
    model: nn.Module, loss: LossFunction, config: Config, world: Group, device: torch.device
) -> Engine:
    parallel, kind = config.parallel, _engine_class(config, world, device)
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
