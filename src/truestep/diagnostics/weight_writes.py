"""Notices a forward pass that changes the model's own weights."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from truestep.state.checksums import checksum


@contextmanager
def watching_weight_writes(model: nn.Module) -> Iterator[set[str]]:
    """Yields a set that collects the names of the weights that a module's `forward` changes.

    Each weight is compared before and after the `forward` of the outermost module that sees it
    unsharded.
    """
    written: set[str] = set()
    watched: dict[Tensor, tuple[nn.Module, str, Any]] = {}

    def before(prefix: str, module: nn.Module, *_: Any) -> None:
        for name, param in module.named_parameters(prefix):
            if type(param) is nn.Parameter and param not in watched:
                watched[param] = module, name, _state(param)

    def after(module: nn.Module, *_: Any) -> None:
        for param, (owner, name, state) in list(watched.items()):
            if owner is module:
                del watched[param]
                if state != _state(param):
                    written.add(name)

    with ExitStack() as stack:
        for prefix, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(functools.partial(before, prefix)))
            # Prepend the hook so that it runs before FSDP's, which frees the gathered weights.
            stack.enter_context(module.register_forward_hook(after, prepend=True))
        yield written


def _state(param: Tensor) -> tuple[int, int]:
    return param.data_ptr(), int(checksum(param))
