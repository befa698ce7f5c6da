"""The engine protocol, written as the engine of one process. Other engines override parts of it.

A step calls `backward`, `synchronise`, `gradient_norm`, `update` and `discard`, in that order.
Gradients are sums throughout: over micro-batches, and after `synchronise` over ranks. Nothing is
divided until `update`. Every rank makes every call, so any method may be collective.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.config import Config
from truestep.data.batches import Batch, MicroBatch, map_tensors
from truestep.distributed import collectives
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards, TensorOrShards, local
from truestep.distributed.sync_batchnorm import convert_sync_batchnorm
from truestep.losses.contract import Loss, LossFunction, as_loss, lean
from truestep.optim import gradients
from truestep.optim.optimizers import (
    OptimizerSource,
    OptimizerStepper,
    build_optimizers,
)
from truestep.optim.state_dict import load_optimizer_state_dict, optimizer_state_dict
from truestep.parallel.buffers import Buffers
from truestep.parallel.meta_init import materialize, refuse_blank
from truestep.parallel.state_dict import load_model_state_dict, model_state_dict
from truestep.utils.modules import canonical_name

SchedulerSource = Callable[[Optimizer, Any], Any]

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Learned(NamedTuple):
    """What a step leaves on the device."""

    losses: list[Loss]
    norm: Tensor
    skipped: Tensor


class Engine:
    """Owns the model's place on the ranks, its passes, and its optimizers' state."""

    data: Group = Group()
    """The ranks that a step's samples are dealt out to."""
    reports = True
    """Whether this rank's losses count. Of ranks that share samples, only one's do."""
    blank: Set[str] = frozenset()
    """The weights from the meta device that have no values until they are loaded."""
    min_micro_batches = 1
    recovers_from_out_of_memory = True
    """Whether a rank can abandon its passes midway and still take part in `synchronise`."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        config: Config,
        world: Group,
        device: torch.device,
    ) -> None:
        self.config, self.world, self.device = config, world, device
        self.model = self.place(model)
        if config.parallel.sync_batch_norm and self.data.size > 1:
            convert_sync_batchnorm(self.model)
        self.loss = self.compiled(loss)
        self.buffers = Buffers(self.model, self.data)
        self.optimizers: list[Optimizer] = []
        self.divisor: Tensor | float = 1.0
        """What turns the gradients now held into the gradient of the mean loss."""
        self.before_write: Callable[[], None] = lambda: None
        """Waits for a save that is still copying the weights."""
        self._parameters = list(self.model.parameters())
        self._updaters: list[OptimizerStepper] = []

    # Setting up

    def place(self, model: nn.Module) -> nn.Module:
        """Lay the model out over the ranks, and set `data` and `reports` to match."""
        self.blank = materialize(model, self.device, self.config.seed)
        return model.to(self.device)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.config.compile:
            return function
        return torch.compile(lean(function), mode=self.compile_mode)

    @property
    def compile_mode(self) -> str:
        """Inductor's own CUDA graphs are left out: they overwrite results that are read later."""
        tuned = str(self.config.compile).startswith("max-autotune")
        return "max-autotune-no-cudagraphs" if tuned else "default"

    def set_optimizers(self, source: OptimizerSource | None) -> None:
        self.optimizers = [] if source is None else build_optimizers(source, self.model)
        self._updaters = [
            OptimizerStepper(each, self.config.clip_value) for each in self.optimizers
        ]

    def optimizer_kinds(self) -> list[str]:
        """The `torch.optim` classes whose state `optimizer_state` gives."""
        return [type(optimizer).__name__ for optimizer in self.optimizers]

    def scheduler(self, given: SchedulerSource | None) -> SchedulerSource | None:
        """The function that makes each optimizer's scheduler."""
        return given

    def describe(self) -> str:
        return f"one process on {self.device}"

    @property
    def seed_rank(self) -> int:
        """Ranks that must draw the same dropout masks share this number."""
        return self.data.rank

    # A step

    def perform(self, data: Batch, learn: Callable[[Batch], Learned], alone: bool) -> Learned:
        """Run a step. If `alone`, no hook interrupts it, so it may be recorded and replayed."""
        return learn(data)

    def backward(self, micro_batches: list[MicroBatch], scale: float) -> list[Loss]:
        """Add up the gradients of `scale` times each total. Return the losses that count."""
        losses = []
        for micro_batch in micro_batches:
            self.before_pass(last=micro_batch is micro_batches[-1])
            loss = as_loss(self.apply(self.loss, micro_batch), micro_batch.size)
            weight = 0.0 if micro_batch.is_padding else factor(scale, loss)
            self.differentiate(loss.total * weight)
            if self.reports and not micro_batch.is_padding:
                losses.append(loss.detached())
        return losses

    def before_pass(self, last: bool) -> None:
        """Gradients need to be synchronised only in a step's last pass."""

    def differentiate(self, total: Tensor) -> None:
        if total.requires_grad:  # a micro-batch with no targets may return a constant
            total.backward()

    def apply(self, function: Callable[[Any, Any], Any], micro_batch: MicroBatch) -> Any:
        """`function(model, batch)` in the run's precision. Used only where `reports` is set."""
        if self.blank:
            refuse_blank(self.blank)
        collectives.set_batch_group(self.data)
        collectives.context.is_padding = micro_batch.is_padding
        if self.config.compile and self._has_few_sizes(micro_batch):
            map_tensors(_keep_size_static, micro_batch.batch)
        with self.autocast():
            return function(self.model, micro_batch.batch)

    def _has_few_sizes(self, micro_batch: MicroBatch) -> bool:
        whole = self.config.micro_batch_size is None and isinstance(micro_batch.rows, range)
        return whole and torch.is_grad_enabled()

    def rest(self) -> None:
        """Called after passes that have no backward pass, to let go of what they gathered."""

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.config.precision)
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def synchronise(self, totals: Tensor) -> Tensor:
        """Finish summing the gradients, and sum `totals` over the world. Not called on one rank."""
        dist.all_reduce(totals, group=self.world.process_group)
        return totals

    def gradients(self) -> list[Tensor]:
        """This rank's gradient elements, as plain dense tensors to read or change in place."""
        held = []
        for parameter in self._parameters:
            gradient = parameter.grad
            if gradient is not None:
                if gradient.is_sparse:
                    gradient = parameter.grad = gradient.coalesce()
                    for updater in self._updaters:
                        updater.unfuse()
                held.append(gradients.elements(local(gradient)))
        return held

    def dense_gradients(self) -> list[Tensor]:
        """Like `gradients`, but to read only, and of the same shapes in every step."""
        held = (local(p.grad if p.grad is not None else p.detach() * 0) for p in self._parameters)
        return [gradients.elements(each.to_dense()) for each in held]

    def has_gradients(self) -> bool:
        return bool(self.gradients())

    def gradient_norm(self) -> Tensor:
        """The 2-norm of the whole summed gradient, each parameter counted once, on every rank."""
        held = self.gradients()
        return gradients.norm(held) if held else torch.zeros((), device=self.device)

    def divide_gradients(self, divisor: Tensor | float) -> None:
        if held := self.gradients():
            torch._foreach_div_(held, divisor)

    def update(self, divisor: Tensor, skip: Tensor, reevaluate: Callable[[], Tensor]) -> None:
        """Step on the gradients over `divisor`, clipped by value, unless `skip` is 1.0."""
        for updater in self._updaters:
            updater.step(divisor, skip, reevaluate)

    def discard(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    # State, under the names that the model had before any engine touched it

    def parameters(self) -> dict[str, nn.Parameter]:
        """This rank's parameters. A tied one appears once, under its first name in the model."""
        return {canonical_name(name): p for name, p in self.model.named_parameters()}

    def parameter_names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self.parameters().items()}

    def weights(self) -> dict[str, Any]:
        """Live master weights and buffers. Tied names share one object."""
        return model_state_dict(self.model)

    def weights_changed(self) -> None:
        """Called after a write to `weights()`, for engines that keep copies of them."""

    def load_weights(self, source: Mapping[str, Any]) -> None:
        """Fill the weights that `source` names, from stored or held tensors."""
        self.before_write()
        load_model_state_dict(self.model, self.weights(), source)
        if self.blank:
            weights = self.weights()
            loaded = {id(value) for name, value in weights.items() if name in source}
            self.blank = {name for name in self.blank if id(weights[name]) not in loaded}
        self.weights_changed()

    @contextmanager
    def using(self, weights: Mapping[str, Any]) -> Iterator[None]:
        """Hold other weights for a while."""
        own = {
            name: LocalShards.of(value).map(torch.clone)
            for name, value in self.weights().items()
            if name in weights and isinstance(value, TensorOrShards)
        }
        try:
            self.load_weights(weights)
            yield
        finally:
            self.load_weights(own)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Each parameter's live state, as `torch.optim` names and shapes it."""
        return optimizer_state_dict(self.optimizers, self.parameter_names())

    def load_optimizer_state(self, stored: Mapping[str, Mapping[str, Any]]) -> None:
        """Give each parameter exactly the state that was saved, which may be none."""
        load_optimizer_state_dict(self.optimizers, self.parameter_names(), stored)

    def norms(self, kind: Literal["weights", "gradients"]) -> dict[str, Tensor]:
        """Each parameter's global norm. Gradients are those of the mean loss, before clipping."""
        norms = {}
        for name, parameter in self.parameters().items():
            tensor = parameter.detach() if kind == "weights" else parameter.grad
            if tensor is not None:
                norm = gradients.norm([gradients.elements(tensor)])
                norms[name] = norm if kind == "weights" else norm / self.divisor
        return norms


def factor(scale: Any, loss: Loss) -> Any:
    return scale(loss) if callable(scale) else scale


def _keep_size_static(tensor: Tensor) -> Tensor:
    """Or an epoch's short last step would change the kernels of all later ones, until a resume."""
    if tensor.ndim:
        torch._dynamo.mark_static(tensor, 0)
    return tensor
