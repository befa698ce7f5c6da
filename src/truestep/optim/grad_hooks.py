"""Runs the user's parameter gradient hooks once per step under gradient accumulation.

A hook that clamps each micro-batch's gradient would give another result than one that clamps the
whole batch's. So the hooks are suspended during the backward passes, and then called once.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from truestep.errors import UsageError
from truestep.utils.torch_compat import backward_hooks, post_accumulate_grad_hooks

_ENGINES = ("truestep.", "deepspeed.", "torch.distributed.")


class GradHook(NamedTuple):
    param: Tensor
    registry: dict[int, Any]
    """The dict in which torch keeps the hook, under `key`."""
    key: int
    function: Callable[[Tensor], Any]


def is_user_hook(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    return not (getattr(function, "__module__", None) or "").startswith(_ENGINES)


def find_grad_hooks(params: Iterable[Tensor], sharded: bool) -> list[GradHook]:
    """Find the user's gradient hooks on these parameters. Raises if a sharded model has any."""
    hooks = [
        GradHook(param, registry, key, hook)
        for param in params
        for registry in (backward_hooks(param), post_accumulate_grad_hooks(param))
        if registry
        for key, hook in registry.items()
        if is_user_hook(hook)
    ]
    if hooks and sharded:
        raise UsageError(
            "A parameter has a gradient hook, but with this `parallel` setting no rank holds its "
            "whole gradient to call the hook on. Use clip_value or clip_norm, a callback's "
            "on_backward_end, or parallel.engine='ddp'."
        )
    return hooks


def suspended(hooks: list[GradHook]) -> AbstractContextManager[None]:
    return _removed(hooks) if hooks else nullcontext()  # `nullcontext` has less overhead


@contextmanager
def _removed(hooks: list[GradHook]) -> Iterator[None]:
    for hook in hooks:
        del hook.registry[hook.key]
    try:
        yield
    finally:
        for hook in hooks:
            hook.registry[hook.key] = hook.function


def call_grad_hooks(hooks: list[GradHook]) -> None:
    for param, registry, _, function in hooks:
        if param.grad is None:
            continue
        if registry is post_accumulate_grad_hooks(param):
            function(param)
        elif (replacement := function(param.grad)) is not None:
            param.grad.copy_(replacement)
