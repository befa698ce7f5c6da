"""The optimizer and the scheduler that a DeepSpeed configuration names.

The optimizer is the `torch.optim` class of that name. It computes the same as DeepSpeed's version,
its fused kernels need no compiler, and every other engine can load its state.
"""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from truestep.deepspeed.config import File, lookup, raise_conflict
from truestep.deepspeed.startup import quietly
from truestep.errors import UsageError, require
from truestep.optim.optimizers import EXAMPLE, OptimizerSource
from truestep.parallel.engine import SchedulerSource
from truestep.utils.messages import warn

# Keys that only choose among DeepSpeed's kernels. torch's optimizers do not take them.
_KERNEL_KEYS = ("torch_adam", "adam_w_mode", "fp32_optimizer_states", "set_grad_none")


def optimizer_from(file: File) -> OptimizerSource | None:
    if "optimizer" not in file:
        return None
    kind, settings = _kinds(file)[0], _settings(file)
    if kind is AdamW:
        settings = {"weight_decay": 0.0, **settings}  # DeepSpeed's default

    def build(model: nn.Module) -> Optimizer:
        try:
            optimizer: Optimizer = kind(model.parameters(), **settings)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"DeepSpeed's optimizer.params do not fit {kind.__name__}: {error}"
            ) from None
        if "lr" not in settings and lookup(file, "scheduler.params.warmup_max_lr") is None:
            warn(
                f"Neither DeepSpeed's configuration nor an optimizer gives a learning rate, so it "
                f"is {optimizer.defaults['lr']}. Write it in the file, or give {EXAMPLE}."
            )
        return optimizer

    return build


def check_optimizers(file: File, optimizers: list[Optimizer]) -> None:
    """The user's optimizers must agree with each value in the file that is not `"auto"`."""
    for optimizer in optimizers if "optimizer" in file else ():
        if type(optimizer) not in _kinds(file):
            ours = f"the trainer's optimizer is {type(optimizer).__name__}"
            raise_conflict("optimizer.type", file["optimizer"].get("type"), ours)
        for name, value in _settings(file).items():
            # One matching group is enough: others may differ, as biases do in weight decay.
            held = [_plain(group.get(name)) for group in optimizer.param_groups]
            if value not in held:
                raise_conflict(f"optimizer.params.{name}", value, f"the optimizer's is {held[0]!r}")


def scheduler_from(file: File, given: SchedulerSource | None) -> SchedulerSource | None:
    """Return the user's scheduler or the file's. If both exist, the file's must be all "auto"."""
    if "scheduler" not in file:
        return given
    name, settings = lookup(file, "scheduler.type"), lookup(file, "scheduler.params") or {}
    if given is not None:
        if settings:
            ours = "the trainer has a scheduler of its own"
            raise_conflict("scheduler", {"type": name, **settings}, ours)
        return given
    schedules = require("deepspeed.runtime.lr_schedules", "deepspeed")
    kind = getattr(schedules, str(name), None) or getattr(torch.optim.lr_scheduler, str(name), None)
    if not isinstance(kind, type):
        known = ", ".join(schedules.VALID_LR_SCHEDULES)
        raise UsageError(f"DeepSpeed's scheduler.type is {name!r}. Choose from: {known}.")

    def build(optimizer: Optimizer, total_steps: int | None) -> Any:
        automatic = {
            "total_num_steps": total_steps,
            "warmup_max_lr": [group["lr"] for group in optimizer.param_groups],
            "warmup_num_steps": 2,  # the fewest that DeepSpeed allows
        }
        taken = inspect.signature(kind).parameters
        arguments = {key: value for key, value in automatic.items() if key in taken} | settings
        if arguments.get("total_num_steps", 0) is None:
            raise UsageError(f"DeepSpeed's {name} needs to know the run's length. Set max_steps.")
        try:
            with quietly():
                return kind(optimizer, **arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"DeepSpeed's scheduler.params do not fit {name}: {error}") from None

    return build


def _kinds(file: File) -> list[Any]:
    """The torch optimizers that match the file's section. The first is the one to build."""
    name = lookup(file, "optimizer.type")
    classes = {key.lower(): x for key, x in vars(torch.optim).items() if isinstance(x, type)}
    kind = classes.get(str(name).lower())
    if kind is None or kind is Optimizer or kind.__name__ == "Muon":  # DeepSpeed's Muon differs
        raise UsageError(
            f"DeepSpeed's optimizer.type is {name!r}, which is not one of torch.optim's. Use "
            f'"AdamW", or take the section out and give the trainer its own: {EXAMPLE}.'
        )
    if kind is not Adam:
        return [kind]
    # DeepSpeed's Adam decouples its weight decay unless told not to.
    if not lookup(file, "optimizer.params.weight_decay"):
        return [Adam, AdamW]
    return [Adam if lookup(file, "optimizer.params.adam_w_mode") is False else AdamW]


def _settings(file: File) -> dict[str, Any]:
    given = lookup(file, "optimizer.params") or {}
    return {key: _plain(value) for key, value in given.items() if key not in _KERNEL_KEYS}


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
