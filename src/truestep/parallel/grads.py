"""Arithmetic on an engine's gradients, however they are sharded. All ranks call these together."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.distributed.group import Group
from truestep.distributed.shards import local
from truestep.losses.contract import Number
from truestep.optim.gradients import elements, norm
from truestep.parallel.engine import Engine, Params, Shard


class Reducer(Protocol):
    """Sums gradients along some axes of the mesh. An engine has one for each kind in use."""

    def prepare(self, is_last: bool) -> None:
        """Called before each backward pass, and told whether that is the step's last."""

    def finish(self, scalars: Tensor) -> Tensor:
        """Complete the gradients' sums, and return `scalars` summed over the same ranks."""


def grad_norm(engine: Engine, params: Params) -> Tensor:
    """The global 2-norm of the gradients, in which each element counts once."""
    dims = engine.dims
    if dims.shards_model:
        grads = [s.grad for s in engine.local_shards(params) if s.is_owner and s.grad is not None]
    # Nothing is sharded, so skip `local_shards`, whose overhead matters for a small model.
    else:
        grads = [grad for grad in map(_grad_elements, params) if grad is not None]
    own = norm(grads) if grads else torch.zeros((), device=dims.device)
    if not dims.shards_model:
        return own
    return all_reduce(own.to(dims.device).square(), dims.world).sqrt_()


def parameter_norms(engine: Engine, kind: Literal["weights", "gradients"]) -> dict[str, Tensor]:
    """Each parameter's global norm. Gradients are divided by the engine's `grad_scale`."""
    norms = {}
    for shard in engine.local_shards(list(engine.params.values())):
        tensor = elements(shard.weight) if kind == "weights" else shard.grad
        if shard.is_owner and tensor is not None:
            norms[shard.name] = norm([tensor])
    dims = engine.dims
    # Gather the names along with the norms, since pipeline stages hold different parameters.
    if dims.shards_model:
        squares: Counter[str] = Counter()
        for theirs in dims.world.all_gather_object({n: float(x) ** 2 for n, x in norms.items()}):
            squares.update(theirs)
        norms = {name: torch.tensor(x**0.5, device=dims.device) for name, x in squares.items()}
    if kind == "weights":
        return norms
    return {name: value / engine.grad_scale for name, value in norms.items()}


def divide_grads(engine: Engine, params: Params, divisor: Number) -> None:
    grads = [shard.grad for shard in engine.local_shards(params) if shard.grad is not None]
    if grads:
        if isinstance(divisor, Tensor):  # offloaded gradients are on the host
            divisor = divisor.to(grads[0].device)
        torch._foreach_div_(grads, divisor)


def has_grads(engine: Engine, params: Params) -> bool:
    """Whether any rank has a gradient for any of the parameters."""
    own = any(shard.grad is not None for shard in engine.local_shards(params))
    return any(engine.dims.world.all_gather_object(own))


def dense_grads(engine: Engine, params: Params) -> list[Tensor]:
    """This rank's part of each gradient, with zeros where there is none. For reading only."""
    grads = []
    for shard in engine.local_shards(params):
        param = engine.params[shard.name]
        if param.grad is not None and param.grad.is_sparse:
            grads.append(param.grad.to_dense())
        elif shard.grad is not None:
            grads.append(shard.grad)
        else:
            grads.append(elements(torch.zeros_like(shard.weight)))
    return grads


def local_shard(name: str, param: Tensor, is_owner: bool) -> Shard:
    """Views of this rank's part of a plain tensor or a `DTensor`, and of its gradient."""
    return Shard(name, local(param).detach(), _grad_elements(param), is_owner)


def _grad_elements(param: Tensor) -> Tensor | None:
    grad = param.grad
    if grad is None:
        return None
    if grad.is_sparse:
        grad = param.grad = grad.coalesce()
    elif type(grad) is Tensor and not grad.is_complex():
        return grad
    return elements(local(grad))


def all_reduce(values: Tensor, group: Group) -> Tensor:
    """Sum `values` over the group. Use fp32, as ranks without a loss do not know its dtype."""
    values = values.float()
    if group.size > 1:
        dist.all_reduce(values, group=group.process_group)
    return values


def find_unused(
    params: Sequence[Tensor],
    unused_here: set[Tensor],
    scalars: Tensor,
    sum_over_ranks: Callable[[Tensor], Tensor],
    ranks: int,
) -> tuple[list[Tensor], Tensor]:
    """The parameters that no rank used, and `scalars` summed over the ranks, in one collective.

    Ranks sum zeros for the parameters that they did not use. If no rank used one, its gradient
    must become None again, as on one process, or weight decay and momentum would still move it.
    """
    # If this rank used every parameter, skip reading the counts, which would force a device sync.
    if not unused_here:
        return [], sum_over_ranks(nn.functional.pad(scalars, (len(params), 0)))[len(params) :]
    flags = scalars.new_tensor([param in unused_here for param in params])
    sums = sum_over_ranks(torch.cat([flags, scalars]))
    counts = zip(params, sums[: len(params)].tolist(), strict=True)
    return [param for param, count in counts if count == ranks], sums[len(params) :]
