"""A model's weights and buffers under their original names: listing, checking and loading them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from truestep.checkpoint.lazy_tensor import LazyTensor
from truestep.checkpoint.load import read_tensors
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards
from truestep.errors import UsageError
from truestep.utils.modules import canonical_name


def model_state_dict(model: nn.Module) -> dict[str, Any]:
    """Live weights and buffers. Tied names share one object."""
    state = model.state_dict(keep_vars=True)
    return {canonical_name(name): value for name, value in state.items()}


def load_model_state_dict(
    model: nn.Module, own: Mapping[str, Any], source: Mapping[str, Any]
) -> None:
    """Fill those of this rank's weights, `own`, that `source` names."""
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    derived = {}
    for name, target in own.items():
        if name not in source:
            continue
        value = source[name]
        if id(target) not in live and not isinstance(target, LocalShards):
            derived[name] = read_tensors(value)
        elif isinstance(value, LazyTensor):
            value.read_into(target)
        else:
            LocalShards.of(target).fill_from(value)
    if derived:  # extra state, and whatever else a module computes for its state dict
        model.load_state_dict(derived, strict=False)


def check_weights(
    model: nn.Module,
    own: Mapping[str, Any],
    given: Mapping[str, Any],
    world: Group,
    source: str,
    hint: str = "",
    *,
    partial: bool = False,
) -> None:
    """Refuse weights that are not this model's. One of a tied weight's names is enough."""
    covered = {id(value) for name, value in own.items() if partial or name in given}
    faults = [f"{name} is missing" for name, value in own.items() if id(value) not in covered]
    faults += [
        f"{name} has shape {tuple(given[name].shape)} there and {tuple(value.shape)} here"
        for name, value in own.items()
        if hasattr(given.get(name), "shape")
        if hasattr(value, "shape") and tuple(given[name].shape) != tuple(value.shape)
    ]
    ranks = world.all_gather_object((list(own), faults))
    known = {name for names, _ in ranks for name in names}
    faults = list(dict.fromkeys(fault for _, theirs in ranks for fault in theirs))
    faults += [f"{name} is not in the model" for name in given if name not in known]
    if faults:
        more = f", and {len(faults) - 3} more" * (len(faults) > 3)
        raise UsageError(f"The model does not match {source}: {'; '.join(faults[:3])}{more}.{hint}")
