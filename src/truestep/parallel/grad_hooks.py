"""The engine's one hook on each parameter, which runs whenever its gradient is accumulated."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from truestep.errors import UsageError
from truestep.utils.torch_compat import tensor_version


class GradientHooks:
    """Refuses a loss function that changes gradients, and tells a listener about each gradient."""

    def __init__(self) -> None:
        self.listener: Callable[[Tensor], None] | None = None
        self.in_engine_call = False
        self.in_forward = False
        """Whether the user's function is running, as opposed to the engine's backward pass."""
        self._params: dict[int, Tensor] = {}
        self._handles: list[Any] = []
        self._has_gradients = False
        self._allows_backward = False

    def watch(self, params: Iterable[Tensor]) -> None:
        """Hook each trainable parameter that has no hook yet, such as a newly unfrozen one."""
        for param in params:
            if param.requires_grad and id(param) not in self._params:
                self._params[id(param)] = param
                self._handles.append(param.register_post_accumulate_grad_hook(self._on_gradient))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def end_engine_call(self) -> None:
        self.listener = None
        self.in_engine_call = self._has_gradients = False

    def call(self, fn: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
        """Call `fn(model, batch)`, and raise if it changes the gradients accumulated so far."""
        before = self._gradient_versions() if self._has_gradients else None
        self.in_forward = True
        try:
            result = fn(model, batch)
        finally:
            self.in_forward = False
        if before is not None and before != self._gradient_versions():
            _refuse("zero_grad(), or changed the gradients in another way")
        return result

    @contextmanager
    def discarding_gradients(self) -> Iterator[None]:
        """Allow `backward()`, as for a saliency map, and then put the old gradients back."""
        saved = {key: param.grad for key, param in self._params.items()}
        for param in self._params.values():
            param.grad = None
        self._allows_backward = True
        try:
            yield
        finally:
            self._allows_backward = False
            for key, param in self._params.items():
                param.grad = saved.get(key)

    def _on_gradient(self, param: Tensor) -> None:
        if self.in_forward:
            if not self._allows_backward:
                _refuse("backward()")
        elif self.in_engine_call:
            self._has_gradients = True
            if self.listener is not None:
                self.listener(param)

    def _gradient_versions(self) -> dict[int, int]:
        """Each gradient's count of in-place changes, by its parameter's id."""
        params = self._params.items()
        return {key: tensor_version(p.grad) for key, p in params if p.grad is not None}


def _refuse(action: str) -> NoReturn:
    raise UsageError(
        f"The loss function called {action}. The trainer weights, accumulates and zeroes the "
        "parameters' gradients itself, so return every term as part of the loss. For a gradient "
        "with respect to inputs or activations, use torch.autograd.grad."
    )
