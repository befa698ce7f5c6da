"""Mixed precision that keeps no 16-bit copy of a sharded weight between the two passes.

Autocast's copies, saved for the backward pass, would add up to the whole model on every rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Cast(NamedTuple):
    weight: nn.Parameter
    dtype: torch.dtype
    transposed: bool


@contextmanager
def casting_again() -> Iterator[None]:
    """Within autocast: the backward pass casts each weight anew, once FSDP has gathered it."""
    torch.set_autocast_cache_enabled(False)  # autocast restores this when it ends
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        yield


def _pack(tensor: Tensor) -> Any:
    node: Any = tensor.grad_fn
    if transposed := node is not None and node.name() == "TBackward0":
        node = node.next_functions[0][0]
    if node is not None and node.name() == "ToCopyBackward0":
        weight = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(weight, nn.Parameter) and weight.device == tensor.device:
            return _Cast(weight, tensor.dtype, transposed)
    return tensor.detach(), tensor._version


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, _Cast):
        cast = packed.weight.detach().to(packed.dtype)
        return cast.t() if packed.transposed else cast
    tensor: Tensor = packed[0]
    if tensor._version != packed[1]:  # autograd leaves this check to the hooks
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that the backward pass needs was changed "
            "by an in-place operation."
        )
    return tensor
