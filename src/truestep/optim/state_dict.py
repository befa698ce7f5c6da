"""Optimizer state by parameter name, so that it loads under any sharding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint.lazy_tensor import LazyTensor
from truestep.optim.optimizers import place_state


def optimizer_state_dict(
    optimizers: Sequence[Optimizer], names: Mapping[Tensor, str]
) -> dict[str, dict[str, Any]]:
    """Each parameter's live state, as `torch.optim` names and shapes it."""
    return {
        names[parameter]: dict(state)
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        if state and parameter in names
    }


def load_optimizer_state_dict(
    optimizers: Sequence[Optimizer],
    names: Mapping[Tensor, str],
    stored: Mapping[str, Mapping[str, Any]],
) -> None:
    """Give each parameter exactly the state that was saved, which may be none."""
    for optimizer in optimizers:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if state := stored.get(names.get(parameter, "")):
                optimizer.state[parameter] = _read_like(state, parameter)
            elif parameter in optimizer.state and "sum" not in optimizer.state[parameter]:
                del optimizer.state[parameter]  # Adagrad's must exist from the start
        place_state(optimizer)


def _read_like(value: Any, parameter: Tensor) -> Any:
    """Read stored state. What has its parameter's shape gets its layout too."""
    if isinstance(value, Mapping):
        return {key: _read_like(each, parameter) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_read_like(each, parameter) for each in value)
    if not isinstance(value, LazyTensor):
        return value
    if tuple(value.shape) != parameter.shape or not parameter.ndim:
        return value.read().to(parameter.device)
    state = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
    value.read_into(state)
    return state
