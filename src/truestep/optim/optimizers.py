"""Building the user's optimizers, and stepping them with the scale and the skip folded in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW, Optimizer

from truestep.distributed.shards import local
from truestep.errors import UsageError
from truestep.optim.fused_adam import step_directly
from truestep.optim.gradients import elements

Optimizers = Optimizer | Sequence[Optimizer]
OptimizerSource = Optimizers | Callable[[Any], Optimizers]

EXAMPLE = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-4)"


def build_optimizers(source: OptimizerSource, model: nn.Module) -> list[Optimizer]:
    """Call the user's function, or take ready optimizers, and check them against the model."""
    if isinstance(source, type):
        raise UsageError(f"optimizer is the class {source.__name__}. Write {EXAMPLE}.")
    made = source(model) if callable(source) else source
    optimizers: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError(f"optimizer gave {made!r:.80}, not an optimizer. Write {EXAMPLE}.")
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    seen = set()
    for parameter in (p for optimizer in optimizers for p in parameters_of(optimizer)):
        if parameter not in names:
            raise UsageError(
                f"The optimizer holds a tensor of shape {tuple(parameter.shape)} that is not a "
                "parameter of the model, so it would be neither synchronised nor saved. "
                f"Make it one, and build the optimizer from the model: {EXAMPLE}."
            )
        if parameter in seen:
            raise UsageError(f"{names[parameter]} is in the optimizers twice.")
        seen.add(parameter)
    if not any(parameter.requires_grad for parameter in seen):
        raise UsageError("Every parameter in the optimizer is frozen: there is nothing to train.")
    return optimizers


def parameters_of(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def set_fused(optimizer: Optimizer, fused: bool) -> None:
    """Move an optimizer onto torch's fused kernel or off it, with its state where that needs it."""
    optimizer.defaults["fused"] = fused or None
    for group in optimizer.param_groups:
        group["fused"] = fused or None
    place_state(optimizer)


def place_state(optimizer: Optimizer) -> None:
    """Put state on its parameter's device. An unfused optimizer counts its steps on the host."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor):
                    on_host = key == "step" and not counts_on_device
                    state[key] = value.to("cpu" if on_host else parameter.device)


def can_fuse(optimizer: Optimizer) -> bool:
    """Whether a fused kernel gives this optimizer's result, and the user has not chosen another."""
    if type(optimizer) not in (Adam, AdamW, SGD, Adagrad):
        return False
    devices = ("cpu",) if isinstance(optimizer, Adagrad) else ("cpu", "cuda")
    return all(
        group.get("fused") is not False
        and group.get("foreach") is None
        and not group.get("differentiable")
        and not group.get("dampening")
        and all(
            p.dtype == torch.float32 and p.device.type in devices and is_dense(local(p))
            for p in group["params"]
            if p.requires_grad
        )
        for group in optimizer.param_groups
    )


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


class OptimizerStepper:
    """Steps one optimizer on summed gradients.

    A fused kernel divides and skips by itself, on the device. Any other optimizer needs the
    gradients divided first, and the host to read whether to skip.
    """

    def __init__(self, optimizer: Optimizer, clip_value: float | None) -> None:
        self.optimizer = optimizer
        self.fused = can_fuse(optimizer)
        self._clip_value = clip_value
        if self.fused:
            set_fused(optimizer, True)
        else:
            place_state(optimizer)

    def unfuse(self) -> None:
        """No fused kernel takes sparse gradients."""
        if self.fused and any(p.grad is not None and p.grad.is_sparse for p in self._parameters()):
            self.fused = False
            set_fused(self.optimizer, False)

    def step(
        self, grad_scale: Tensor | float, found_inf: Tensor, closure: Callable[[], Tensor]
    ) -> None:
        """Step on the gradients divided by `grad_scale`, unless `found_inf` is 1."""
        optimizer: Any = self.optimizer
        optimizer._opt_called = True  # or a scheduler takes a skipped first step for a misuse
        if not self.fused and found_inf:
            return
        kernel_scale = None
        if self.fused and self._clip_value is None and not self._has_step_hooks():
            if isinstance(grad_scale, Tensor):
                kernel_scale = grad_scale.float()
            elif grad_scale != 1:
                kernel_scale = torch.full_like(found_inf, grad_scale)
        else:
            self._prepare_gradients(grad_scale)
        if not self.fused:
            optimizer.step(closure) if isinstance(optimizer, LBFGS) else optimizer.step()
            return
        if isinstance(optimizer, SGD):
            self._start_momentum()
        if step_directly(optimizer, kernel_scale, found_inf):
            return
        optimizer.grad_scale, optimizer.found_inf = kernel_scale, found_inf
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def _parameters(self) -> Iterable[Tensor]:
        return parameters_of(self.optimizer)

    def _has_step_hooks(self) -> bool:
        return bool(self.optimizer._optimizer_step_pre_hooks)

    def _prepare_gradients(self, grad_scale: Tensor | float) -> None:
        divides = isinstance(grad_scale, Tensor) or grad_scale != 1
        if not divides and self._clip_value is None:
            return
        gradients = [elements(local(p.grad)) for p in self._parameters() if p.grad is not None]
        if gradients and divides:
            torch._foreach_div_(gradients, grad_scale)
        if gradients and self._clip_value is not None:
            torch._foreach_clamp_min_(gradients, -self._clip_value)
            torch._foreach_clamp_max_(gradients, self._clip_value)

    def _start_momentum(self) -> None:
        """Fused SGD leaves new momentum uninitialised when it skips, and cannot add it late."""
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            if group["momentum"]:
                for p in group["params"]:
                    if p.grad is not None and state[p].get("momentum_buffer") is None:
                        state[p]["momentum_buffer"] = torch.zeros_like(p)
