"""Tensor parallelism, and what it shares with FSDP: parameters that are `DTensor`s on a mesh."""

import dataclasses
import math
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from truestep.distributed.group import Group
from truestep.distributed.shards import local
from truestep.errors import UsageError
from truestep.optim import gradients
from truestep.optim.optimizers import OptimizerSource, build_optimizers
from truestep.parallel.base import Engine
from truestep.parallel.ddp import replicate
from truestep.parallel.mesh import Mesh, cut_along
from truestep.parallel.meta_init import materialize
from truestep.parallel.sharded_optimizers import DTensorStepper, rebind
from truestep.parallel.tensor_plan import apply_plan

_BUCKET_BYTES = 2**28


class Sharded(Engine):
    """By itself, the engine of one tensor group. All its ranks see the same samples."""

    recovers_from_out_of_memory = False

    def place(self, model: nn.Module) -> nn.Module:
        parallel, world = self.config.parallel, self.world
        copies = parallel.replicate if parallel.engine == "fsdp" else world.size // parallel.tensor
        self.mesh = Mesh(world, copies, parallel.tensor, self.device)
        self.data, self.reports = self.mesh.data, self.mesh.tensor.rank == 0
        _make_shardable(model)
        _take_first_ranks_weights(model, world)
        before = {name: id(parameter) for name, parameter in model.named_parameters()}

        summed = []
        if parallel.tensor > 1:
            summed = apply_plan(model, parallel.tensor_plan, self.mesh.for_tensor_parts)
        self.shard(model)
        self.blank = materialize(model, self.device, self.config.seed)
        for tensor in (*model.parameters(), *model.buffers()):
            if not isinstance(tensor, DTensor):
                tensor.data = tensor.data.to(self.device)

        self._successors = {before[name]: p for name, p in model.named_parameters()}
        self._counted = {p for p in model.parameters() if self.mesh.is_first_holder(p)}
        self._partial = list(dict.fromkeys(p for module in summed for p in module.parameters()))
        self._uncut = {n: p for n, p in model.named_parameters() if "tensor" not in cut_along(p)}
        self._plan_is_checked = False
        return model

    def shard(self, model: nn.Module) -> None:
        """Spread the model over the data-parallel ranks, if there are several."""

    def describe(self) -> str:
        return f"tensor parallelism on {self.world.size} {self.device.type} ranks"

    def set_optimizers(self, source: OptimizerSource | None) -> None:
        def rebound(model: nn.Module) -> Any:
            made = source(model) if callable(source) else source
            for each in made if isinstance(made, list | tuple) else [made]:
                if isinstance(each, Optimizer):
                    rebind(each, self._successors)
            return made

        if source is not None:
            self.optimizers = build_optimizers(
                source if isinstance(source, type) else rebound, self.model
            )
        self._updaters = [DTensorStepper(each, self.config.clip_value) for each in self.optimizers]

    def differentiate(self, total: Tensor) -> None:
        if isinstance(total, DTensor):
            raise UsageError(
                "The loss is a DTensor. Let the tensor plan's last layer give a plain tensor, as "
                "'colwise_gather_output' does, and do not read sharded parameters in the loss: "
                "for a penalty on weights, use the optimizer's weight_decay."
            )
        super().differentiate(total)

    def synchronise(self, totals: Tensor) -> Tensor:
        totals = self.sum_over_data(totals)
        if self.mesh.tensor.size > 1:
            self._synchronise_tensor_group()
        return totals

    def sum_over_data(self, totals: Tensor) -> Tensor:
        """Finish the gradients' sum over data-parallel ranks, and sum `totals` over the world."""
        return super().synchronise(totals)

    def _synchronise_tensor_group(self) -> None:
        group: Any = self.mesh.tensor.process_group
        for parameter in self._parameters:
            gradient: Any = parameter.grad
            layout = getattr(parameter, "placements", None)
            if gradient is not None and layout and gradient.placements != layout:
                parameter.grad = gradient.redistribute(placements=layout)
        if partial := [local(p.grad) for p in self._partial if p.grad is not None]:
            _sum_in_place(partial, group)
        if self._plan_is_checked and self.device.type == "cpu":
            return
        uncut = {name: local(p.grad) for name, p in self._uncut.items() if p.grad is not None}
        if not self._plan_is_checked:
            self._check_plan(uncut)
        if uncut and self.device.type != "cpu":  # whose kernels may round differently on each rank
            dist._broadcast_coalesced(group, list(uncut.values()), _BUCKET_BYTES, 0)

    def _check_plan(self, uncut: dict[str, Tensor]) -> None:
        """A weight that all the group's ranks hold must get the same gradient on each."""
        own = {name: float(torch.linalg.vector_norm(gradient)) for name, gradient in uncut.items()}
        floor = 1e-5 * max(own.values(), default=0)
        first = self.mesh.tensor.broadcast(own)
        wrong = [
            name
            for name, norm in own.items()
            if math.isfinite(norm + first.get(name, 0))
            and not math.isclose(norm, first.get(name, 0), rel_tol=0.02, abs_tol=floor)
        ]
        if names := [name for theirs in self.world.all_gather_object(wrong) for name in theirs]:
            raise UsageError(
                f"The ranks of a tensor group get different gradients for {names[-1]}. If its "
                "module comes between a 'colwise' and a 'rowwise' one, give it the style "
                "'replicated_with_grad_allreduce'. Otherwise the plan does not fit the model."
            )
        self._plan_is_checked = True

    def gradient_norm(self) -> Tensor:
        counted = [p.grad for p in self._parameters if p in self._counted]
        square = self._norm(counted).square()
        dist.all_reduce(square, group=self.world.process_group)
        return square.sqrt_()

    def norms(self, kind: Literal["weights", "gradients"]) -> dict[str, Tensor]:
        tensors = {
            name: (p, tensor)
            for name, p in self.parameters().items()
            if (tensor := p.detach() if kind == "weights" else p.grad) is not None
        }
        if not tensors:
            return {}
        own = [self._norm([x] if p in self._counted else []) for p, x in tensors.values()]
        squares = torch.stack(own).square()
        dist.all_reduce(squares, group=self.world.process_group)
        norms = squares.sqrt() if kind == "weights" else squares.sqrt() / self.divisor
        return dict(zip(tensors, norms, strict=True))

    def _norm(self, tensors: list[Tensor | None]) -> Tensor:
        """Of this rank's elements. It has one dtype on all ranks, even on one that has none."""
        held = [gradients.elements(local(each)) for each in tensors if each is not None]
        held = [each for each in held if each.numel()]
        return gradients.norm(held).float() if held else torch.zeros((), device=self.device)


def _make_shardable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            for option in ("sparse", "max_norm"):
                if getattr(module, option):
                    raise UsageError(
                        f"The embedding {name} sets {option}, which FSDP and tensor parallelism "
                        "cannot honour. Leave it out, or use parallel.engine='ddp' alone."
                    )
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()


def _take_first_ranks_weights(model: nn.Module, world: Group) -> None:
    """Over the host's group, since the whole model may not fit on the device."""
    real = nn.Module()
    tensors = (*model.named_parameters(), *model.named_buffers())
    real._buffers.update({name: tensor for name, tensor in tensors if not tensor.is_meta})
    if any(world.all_reduce_ints([len(real._buffers)])):
        replicate(real, dataclasses.replace(world, process_group=world.cpu_group))


def _sum_in_place(tensors: list[Tensor], group: Any) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    for tensor, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))
