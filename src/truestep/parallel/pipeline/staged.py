"""What every pipeline does, whichever library orders its passes.

The model keeps all its modules and names, but other stages' tensors go to the meta device. Ranks
are numbered stage by stage, so that a stage's replicas, which exchange the most, are neighbours.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from truestep.data.batches import MicroBatch, map_tensors
from truestep.distributed import collectives
from truestep.distributed.group import Group
from truestep.distributed.init import split
from truestep.errors import UsageError
from truestep.losses.choose import missing_loss
from truestep.losses.contract import Loss, as_loss
from truestep.losses.supervised import Supervised
from truestep.parallel.base import factor
from truestep.parallel.ddp import replicate
from truestep.parallel.meta_init import materialize, refuse_blank
from truestep.parallel.parted import Parted
from truestep.parallel.pipeline.cutting import Cut, Split
from truestep.parallel.pipeline.link import Link
from truestep.utils.modules import canonical_name, on_reuse, refuse_reuse, unwrap

# With four micro-batches for each stage, a stage waits for less than a fifth of the step.
_MICRO_BATCHES_A_STAGE = 4


class Staged(Parted):
    # Setting up

    def place(self, model: nn.Module) -> nn.Module:
        count, config = self.config.parallel.pipeline, self.config
        grid = torch.arange(self.world.size, device="cpu").view(count, -1)
        self._replicas, self._pipelines = grid.tolist(), grid.T.tolist()
        self.data = split(self.world, self._replicas)
        self.stages = split(self.world, self._pipelines)
        self.link = Link(self.stages, self.device) if count > 1 else None
        self.reports = self.stages.rank == count - 1
        self.min_micro_batches = count
        if config.micro_batch_size is None and count > 1:
            size = math.ceil(config.batch_size / (self.world.size * _MICRO_BATCHES_A_STAGE))
            self.config = config.model_copy(update={"micro_batch_size": size})
        model = unwrap(model)
        if self.world.size > 1:  # over the host's group, as the model may not fit on the device
            replicate(model, dataclasses.replace(self.world, process_group=self.world.cpu_group))
        self.cut = Cut(model, count, self.split_method())
        return model

    def split_method(self) -> Split:
        return self.config.parallel.pipeline_split

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The loss stays as it is, to be taken apart. The stage is compiled in its place."""
        if not _is_supervised(function) and function is not missing_loss:
            raise UsageError(
                "A pipeline needs loss=ts.Supervised(criterion) and (inputs, targets) batches: "
                "the first stage takes the inputs, and only the last has outputs to compare."
            )
        self._compiled = functools.cache(super().compiled)
        return function

    def keep_own_part(self) -> None:
        model, holders = self.model, self.cut.holders()
        own = {each for each, stages in holders.items() if self.stages.rank in stages}
        for optimizer in self.optimizers:
            _restrict(optimizer, own)
        self._ties = self._connect_ties({p: holders[p] for p in model.parameters()})
        self._other_layers = {
            canonical_name(name) for name, m in model.named_modules() if m not in own
        }
        self._place_tensors(own)
        self._parameters = list(self.parameters().values())
        super().keep_own_part()
        if self.link:
            model.forward = self._forward_on_all_stages
            on_reuse(model, refuse_reuse)

    def _place_tensors(self, own: set[Tensor | nn.Module]) -> None:
        tensors = [each for each in own if isinstance(each, Tensor)]
        self.blank = materialize(self.model, self.device, self.config.seed, tensors)
        for tensor in tensors:
            tensor.data = tensor.data.to(self.device)
        blank = functools.cache(_blank_like)
        for module in self.model.modules():
            holders: list[dict[str, Any]] = [module._parameters, module._buffers]
            for holder in holders:
                others = {key: x for key, x in holder.items() if x is not None and x not in own}
                holder.update({key: blank(tensor) for key, tensor in others.items()})
            if isinstance(module, nn.RNNBase):  # keeps a list of its weights, as they were
                module._init_flat_weights()

    def _connect_ties(self, holders: dict[Tensor, list[int]]) -> list[tuple[Tensor, Group]]:
        """Each parameter that this stage shares, and the ranks that hold it in this pipeline."""
        ties = []
        for parameter, stages in holders.items():
            if len(stages) > 1:
                groups = [[pipeline[stage] for stage in stages] for pipeline in self._pipelines]
                alone = set(range(self.world.size)).difference(*groups)
                ranks = split(self.world, groups + [[rank] for rank in sorted(alone)])
                ties += [(parameter, ranks)] * (self.stages.rank in stages)
        return ties

    def bucket_channel(self) -> Group:
        return split(self.world, self._replicas, "buckets")

    def describe_stages(self) -> str:
        cuts = f", cut before {', '.join(name for name, _ in self.cut.starts)}"
        copies = f", {self.data.size} replicas" * (self.data.size > 1)
        return f"{self.stages.size} stage(s) on {self.device.type}{cuts * bool(self.link)}{copies}"

    @property
    def seed_rank(self) -> int:
        """Stages draw their own dropout masks, but a `predict` function draws alike on all."""
        return self.world.rank if self.model.training else self.data.rank

    # Passes

    def enter(self, micro_batch: MicroBatch) -> None:
        if self.blank:
            refuse_blank(self.blank)
        collectives.set_batch_group(self.data)
        collectives.context.is_padding = micro_batch.is_padding

    def weigh(
        self, outputs: Any, micro_batch: MicroBatch, scale: float, losses: list[Loss]
    ) -> Tensor:
        """On the last stage: what to differentiate. A loss that counts is added to `losses`."""
        loss = _compare(self.loss, outputs, micro_batch)
        if micro_batch.is_padding:
            return loss.total * 0
        losses.append(loss.detached())
        return loss.total * factor(scale, loss)  # type: ignore[no-any-return]

    def run_stage(self, carried: tuple[Any, ...]) -> Any:
        return self._compiled(self.cut.stage(self.stages.rank))(*carried)

    def apply(self, function: Callable[[Any, Any], Any], micro_batch: MicroBatch) -> Any:
        if not _is_supervised(function):
            return super().apply(function, micro_batch)
        # Only the last stage needs the outputs, so the others go on to the next micro-batch.
        self.enter(micro_batch)
        with self.autocast():
            outputs = self._relay(inputs_of(micro_batch))
            return _compare(function, outputs, micro_batch) if self.reports else None

    def _relay(self, inputs: Any) -> Any:
        """A forward pass through all stages. The last returns the outputs."""
        carried, link = (inputs,), self.link
        if link and self.stages.rank:
            parcel = link.expect()
            link.finish(parcel.operations)
            carried = link.unpack(parcel)
        outputs = self.run_stage(carried)
        if link and not self.reports:
            link.finish(link.send(outputs).operations)
            return None
        return outputs

    @torch.no_grad()
    def _forward_on_all_stages(self, *inputs: Any, **keywords: Any) -> Any:
        """The model's `forward` from now on: all stages call it, and all get the outputs."""
        if len(inputs) != 1 or keywords:
            raise UsageError("A pipeline's model takes one argument: call it as model(inputs).")
        on_host = map_tensors(lambda tensor: tensor.to("cpu", copy=True), self._relay(*inputs))
        outputs = self.stages.broadcast(on_host, self.stages.size - 1)
        return map_tensors(lambda tensor: tensor.to(self.device), outputs)

    def sum_tied_gradients(self) -> None:
        for parameter, holders in self._ties:
            gradient = parameter.grad
            if parameter.requires_grad and holders.all_reduce_ints([gradient is not None]) != [0]:
                gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                dist.all_reduce(gradient, group=holders.process_group)
                parameter.grad = gradient

    def share_ties(self) -> None:
        """Give each tied parameter the values that its first stage has."""
        for parameter, holders in self._ties:
            dist.broadcast(parameter.detach(), group=holders.process_group, group_src=0)

    def sum_over_stages(self, totals: Tensor) -> Tensor:
        totals = totals.float()  # a loss in float64 is so on the last stage alone
        if self.link:
            dist.all_reduce(totals, group=self.stages.process_group)
        return totals

    # State

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in super().parameters().items() if not p.is_meta}

    def repeated(self) -> set[str]:
        """The names of tied parameters that an earlier stage holds too."""
        later = {parameter for parameter, holders in self._ties if holders.rank}
        return {name for name, parameter in self.parameters().items() if parameter in later}

    def parts(self) -> dict[str, Tensor]:
        repeated = self.repeated()
        return {name: part for name, part in super().parts().items() if name not in repeated}

    def sharers(self) -> Group:
        return self.stages

    def weights(self) -> dict[str, Any]:
        live = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        return {
            name: value
            for name, value in super().weights().items()
            if not getattr(value, "is_meta", False)
            if id(value) in live or name.rpartition(".")[0] not in self._other_layers
        }


def inputs_of(micro_batch: MicroBatch) -> Any:
    return Supervised.split(micro_batch.batch)[0]


def _compare(supervised: Any, outputs: Any, micro_batch: MicroBatch) -> Loss:
    return as_loss(supervised.compare(outputs, micro_batch.batch[1]), micro_batch.size)


def _is_supervised(function: Callable[..., Any]) -> bool:
    return type(function).__call__ is Supervised.__call__


def _restrict(optimizer: Optimizer, own: set[Any]) -> None:
    if isinstance(optimizer, LBFGS):
        raise UsageError("LBFGS needs all parameters on one rank, so it cannot train a pipeline.")
    for group in optimizer.param_groups:
        kept = [at for at, parameter in enumerate(group["params"]) if parameter in own]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [group[key][at] for at in kept]
    for parameter in optimizer.state.keys() - own:
        del optimizer.state[parameter]


def _blank_like(tensor: Tensor) -> Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank
