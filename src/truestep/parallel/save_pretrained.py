"""Makes a Hugging Face model's `save_pretrained` write whole weights when the model is sharded."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.distributed.group import Group
from truestep.distributed.heartbeat import heartbeat
from truestep.distributed.shards import LocalShards, is_dtensor, region
from truestep.errors import UsageError

_ARRIVAL_TIMEOUT = timedelta(minutes=5)

ShardsOf = Callable[[Tensor], LocalShards]


def gather_in_save_pretrained(
    model: nn.Module, world: Group, shards_of: ShardsOf = LocalShards.of
) -> None:
    """Patch `save_pretrained` to gather the weights and write on rank 0. All ranks must call it."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = functools.partial(_save, module, world, shards_of)


def _save(module: Any, world: Group, shards_of: ShardsOf, /, *args: Any, **kwargs: Any) -> None:
    given = kwargs.get("state_dict")
    if given is not None and all(map(_is_whole, given.values())):
        type(module).save_pretrained(module, *args, **kwargs)
        return
    if world.size > 1:
        try:
            dist.monitored_barrier(world.cpu_group, _ARRIVAL_TIMEOUT)
        except RuntimeError as error:
            raise UsageError(
                "The model is sharded, so all ranks must call save_pretrained together. "
                "Only rank 0 will write."
            ) from error

    state = module.state_dict(keep_vars=True)
    gathered: dict[int, Tensor | None] = {}  # by id, so that tied weights stay one tensor
    for name, value in state.items():
        if isinstance(value, Tensor):
            if id(value) not in gathered:
                gathered[id(value)] = _gather(shards_of(value), world)
            state[name] = gathered[id(value)]
    kwargs["state_dict"] = {name: x for name, x in state.items() if given is None or name in given}
    world.run_on_rank0(lambda: type(module).save_pretrained(module, *args, **kwargs))


def _is_whole(value: Any) -> bool:
    """False for a DTensor, an empty ZeRO-3 parameter, or another pipeline stage's meta tensor."""
    if not isinstance(value, Tensor):
        return True
    return not is_dtensor(value) and not value.is_meta and value.numel() > 0


def _gather(own: LocalShards, world: Group) -> Tensor | None:
    """The whole tensor in rank 0's host memory, and None on the other ranks."""
    heartbeat()
    shards = [(offset, x.to("cpu", copy=True)) for offset, x in own.shards if not x.is_meta]
    by_rank: Any = [shards] * world.size
    if world.size > 1:
        dist.gather_object(shards, None if world.rank else by_rank, 0, world.cpu_group)
    if world.rank:
        return None
    whole = torch.empty(own.shape, dtype=own.dtype, device="cpu")
    for theirs in by_rank:
        for offset, shard in theirs:
            whole[region(offset, shard)] = shard
    return whole
