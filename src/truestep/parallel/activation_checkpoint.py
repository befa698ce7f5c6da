"""Activation checkpointing, in place, so that every name in the model stays as it was."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.utils.checkpoint import checkpoint

from truestep.errors import UsageError
from truestep.parallel.blocks import Wrap, find_blocks

Forward = Callable[..., Any]


def recompute_blocks(model: nn.Module, wrap: Wrap) -> None:
    """Make each outermost block keep its inputs alone, and run again in the backward pass."""
    blocks = find_blocks(model, wrap)
    if not blocks:
        raise UsageError(
            "parallel.activation_checkpointing finds no repeated blocks in the model. "
            "Name their classes in parallel.wrap."
        )
    inner = {module for block in blocks.values() for module in list(block.modules())[1:]}
    for block in blocks.values():
        if block not in inner and getattr(block.forward, "func", None) is not _checkpointed:
            buffers = [
                (module, name)
                for module in block.modules()
                for name, _ in module.named_buffers(recurse=False)
                if name not in module._non_persistent_buffers_set
            ]
            forward = vars(block).get("forward", functools.partial(_class_forward, block))
            block.forward = functools.partial(_checkpointed, forward, buffers)


def _class_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call, since synchronising a BatchNorm layer changes its class."""
    return type(block).forward(block, *args, **kwargs)


def _checkpointed(
    forward: Forward, buffers: list[tuple[nn.Module, str]], /, *args: Any, **kwargs: Any
) -> Any:
    values = [*args, *kwargs.values()]
    # A second run would append to a transformers cache again. An empty one is not needed.
    caches = [value for value in values if hasattr(value, "get_seq_length")]
    if not torch.is_grad_enabled() or any(cache.get_seq_length() for cache in caches):
        return forward(*args, **kwargs)
    values = [None if hasattr(value, "get_seq_length") else value for value in values]
    count, keywords = len(args), list(kwargs)

    # checkpoint() looks only at positional arguments for the generators to rewind.
    def run(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    if buffers:
        return _checkpoint_with_buffers(run, buffers, values)
    return checkpoint(run, *values, use_reentrant=False)


@_disable_dynamo
def _checkpoint_with_buffers(
    forward: Forward, buffers: list[tuple[nn.Module, str]], values: list[Any]
) -> Any:
    """The second run gets copies of the buffers as the first found them, and changes only those."""
    before = [getattr(module, name).clone() for module, name in buffers]
    first = True

    def hold(tensors: list[torch.Tensor]) -> None:
        for (module, name), tensor in zip(buffers, tensors, strict=True):
            module._buffers[name] = tensor

    def run(*values: Any) -> Any:
        nonlocal first
        if first:
            first = False
            return forward(*values)
        live = [getattr(module, name) for module, name in buffers]
        hold([tensor.clone() for tensor in before])
        try:
            return forward(*values)
        finally:
            hold(live)

    return checkpoint(run, *values, use_reentrant=False)
