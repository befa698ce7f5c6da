"""Adam's fused kernel, called without `Optimizer.step`, whose Python can cost as much again."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def step_directly(optimizer: Any, grad_scale: Tensor | None, found_inf: Tensor) -> bool:
    """Do what a fused optimizer's `step` does. Returns False, having done nothing, if it cannot."""
    if type(optimizer) not in (Adam, AdamW) or is_watched(optimizer):
        return False
    work, state, device = [], optimizer.state, found_inf.device
    for group in optimizer.param_groups:
        parameters = [p for p in group["params"] if p.grad is not None]
        states = [state.get(p) for p in parameters]
        if group["amsgrad"] or not all(states) or any(p.device != device for p in parameters):
            return False
        if parameters:
            work.append((group, parameters, states))
    taken = found_inf.clone().logical_not_()
    with torch.no_grad():
        for group, parameters, states in work:
            steps = [each["step"] for each in states]
            torch._foreach_add_(steps, [taken] * len(steps))
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            kernel(
                parameters,
                [p.grad for p in parameters],
                [each["exp_avg"] for each in states],
                [each["exp_avg_sq"] for each in states],
                [],
                steps,
                lr=group["lr"],
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
                grad_scale=grad_scale,
                found_inf=found_inf,
            )
    return True


def is_watched(optimizer: Any) -> bool:
    """Whether a hook, or any wrapper but a scheduler's, expects `step` to be called."""
    own = vars(optimizer).get("step")
    return bool(
        (own is not None and getattr(own, "__wrapped__", None) is not type(optimizer).step)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )
