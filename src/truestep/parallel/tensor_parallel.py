"""Tensor parallelism: applies and checks a plan, the user's or a Hugging Face model's."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from truestep.distributed.shards import local
from truestep.errors import UsageError, nearest
from truestep.parallel.ddp import broadcast_coalesced
from truestep.parallel.dims import ParallelDims, sharded_axes
from truestep.parallel.grads import all_reduce
from truestep.utils.modules import canonical_name
from truestep.utils.transformers_compat import tensor_parallel_plan

# The style names are the same as in transformers' tensor-parallel plans.
STYLES: dict[str, Callable[[], ParallelStyle | None]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_colwise": lambda: ColwiseParallel(output_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
    # For a module that stays whole but sees only this rank's features, like a per-head norm.
    "replicated_with_grad_allreduce": lambda: None,
}
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads")
_EXAMPLE = "{'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
# Devices on which all ranks compute identical gradients for a replicated weight. Elsewhere, atomic
# additions can round differently on each rank, so the first rank's gradients are broadcast.
_DETERMINISTIC_DEVICES = ("cpu",)

Holder = tuple[str, nn.Module, str]
"""Where a parameter is registered: the module's name, the module, and the attribute's name."""


def apply_tensor_parallel(
    model: nn.Module, plan: Mapping[str, Any] | None, mesh: DeviceMesh
) -> list[nn.Module]:
    """Shard the planned layers. Returns the modules whose gradients the tensor group must sum."""
    modules = {canonical_name(name): module for name, module in model.named_modules()}
    ties = _ties(modules)
    chosen = _builtin_plan(modules, ties) if plan is None else _matched(plan, modules, strict=True)
    styles = {name: _style(name, style) for name, style in chosen.items()}
    for name, style in styles.items():
        _check_fit(name, modules, style, mesh.size())
    for name, style in styles.items():
        trainable = [parameter.requires_grad for parameter in modules[name].parameters()]
        if style is not None:
            parallelize_module(modules[name], mesh, style, src_data_rank=None)
        modules[name].register_forward_hook(_watch_for_double_backward)
        for parameter, requires_grad in zip(modules[name].parameters(), trainable, strict=True):
            parameter.requires_grad_(requires_grad)  # SequenceParallel unfreezes them
    for holders in ties:
        _tie_again(holders)
    return [modules[name] for name, style in styles.items() if style is None]


class TensorParallelReducer:
    """Leaves the ranks of a tensor group with matching gradients."""

    def __init__(self, model: nn.Module, summed: list[nn.Module], dims: ParallelDims) -> None:
        self._world, self._group = dims.world, dims.groups["tensor"]
        self._params = list(model.parameters())
        self._summed = list(dict.fromkeys(p for module in summed for p in module.parameters()))
        self._whole = {n: p for n, p in model.named_parameters() if "tensor" not in sharded_axes(p)}
        self._is_deterministic = dims.device.type in _DETERMINISTIC_DEVICES
        self._is_checked = False

    def prepare(self, is_last: bool) -> None:
        """Do nothing: the layers run their own collectives in every backward pass."""

    def finish(self, scalars: Tensor) -> Tensor:
        # Give each gradient its parameter's placements, since it may still be a partial sum.
        for param in self._params:
            grad: Any = param.grad
            placements = getattr(param, "placements", None)
            if grad is not None and placements and grad.placements != placements:
                param.grad = grad.redistribute(placements=placements)

        partial = [local(param.grad) for param in self._summed if param.grad is not None]
        flat = all_reduce(torch.cat([scalars, *(grad.flatten() for grad in partial)]), self._group)
        scalars, *sums = flat.split([len(scalars), *(grad.numel() for grad in partial)])
        for grad, total in zip(partial, sums, strict=True):
            grad.copy_(total.view_as(grad))

        whole = {name: local(p.grad) for name, p in self._whole.items() if p.grad is not None}
        if not self._is_checked:
            self._check_plan(whole)
            self._is_checked = True
        if not self._is_deterministic:
            broadcast_coalesced(list(whole.values()), self._group.process_group)
        return scalars

    def _check_plan(self, whole: dict[str, Tensor]) -> None:
        """Raise if a replicated weight's gradient norm differs across the tensor group."""
        own = {name: float(torch.linalg.vector_norm(grad)) for name, grad in whole.items()}
        floor = 1e-5 * max(own.values(), default=0)
        first = self._group.broadcast(own)
        wrong = [
            name
            for name, norm in own.items()
            if math.isfinite(norm + first.get(name, 0))
            and not math.isclose(norm, first.get(name, 0), rel_tol=0.02, abs_tol=floor)
        ]
        if names := [name for theirs in self._world.all_gather_object(wrong) for name in theirs]:
            raise UsageError(
                f"The ranks of a tensor group get different gradients for {names[-1]}. If its "
                "module comes between a 'colwise' and a 'rowwise' one, give it the style "
                "'replicated_with_grad_allreduce'. Otherwise the plan does not fit the model."
            )


def _watch_for_double_backward(module: nn.Module, inputs: Any, output: Any) -> None:
    # Skip the hook in compiled code, which already refuses a double backward.
    if isinstance(output, Tensor) and output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(_refuse_create_graph)


def _refuse_create_graph(grad: Tensor) -> None:
    if torch.is_grad_enabled():  # in a backward pass, this means create_graph=True
        raise UsageError(
            "torch computes wrong second derivatives through tensor-parallel layers, so the loss "
            "cannot use create_graph=True. Use parallel.engine='fsdp' without parallel.tensor."
        )


def _builtin_plan(modules: dict[str, nn.Module], ties: list[list[Holder]]) -> dict[str, Any]:
    """Each module's style, from the plan of the outermost Hugging Face model that has one."""
    owner = next((name for name, module in modules.items() if tensor_parallel_plan(module)), None)
    plan = {} if owner is None else tensor_parallel_plan(modules[owner])
    plan = {f"{owner}.{pattern}".lstrip("."): style for pattern, style in plan.items()}
    chosen = _matched(plan, modules, strict=False)
    # If the plan names only some of the modules that share a weight, shard none of them. For
    # example, a plan may name the output head but not the embedding tied to it.
    for holders in ties:
        if not all(name in chosen for name, _, _ in holders):
            for name, _, _ in holders:
                chosen.pop(name, None)
    if not chosen:
        raise UsageError(
            "parallel.tensor needs a plan, and this model brings none. "
            f"Set parallel.tensor_plan, such as {_EXAMPLE}."
        )
    return chosen


def _matched(
    plan: Mapping[str, Any], modules: Mapping[str, nn.Module], strict: bool
) -> dict[str, Any]:
    """Match the plan's patterns to modules. `*` matches one name part, and later patterns win."""
    if strict and not plan:
        raise UsageError(f"parallel.tensor_plan is empty. Write one such as {_EXAMPLE}.")
    chosen: dict[str, Any] = {}
    for pattern, style in plan.items():
        names = [
            name
            for name in modules
            if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)
            if name or not pattern
        ]
        if strict and not names:
            layers = [name for name, x in modules.items() if list(x.parameters(recurse=False))]
            hint = nearest(pattern, layers[:20])
            raise UsageError(f"parallel.tensor_plan's {pattern!r} matches no module. {hint}")
        chosen |= dict.fromkeys(names, style)
    return chosen


def _style(name: str, style: Any) -> ParallelStyle | None:
    if isinstance(style, ParallelStyle):
        return style
    if not isinstance(style, str) or style not in STYLES:
        raise UsageError(
            f"The tensor plan gives {name} the style {style!r}, which truestep does not have. In "
            f"parallel.tensor_plan, use a ParallelStyle or a name. {nearest(str(style), STYLES)}"
        )
    return STYLES[style]()


def _check_fit(name: str, modules: Mapping[str, nn.Module], style: Any, parts: int) -> None:
    """Refuse a layer whose features or attention heads cannot be cut into equal parts."""
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return
    module = modules[name]
    if not isinstance(module, nn.Linear | nn.Embedding):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise UsageError(
            f"The tensor plan cuts {name}, a {kind}, but only nn.Linear and nn.Embedding can be "
            "cut. Change parallel.tensor_plan, or use parallel.engine='fsdp' in its place."
        )
    if not isinstance(module, nn.Linear):
        return
    counts = {}
    if isinstance(style, RowwiseParallel):
        counts["input features"] = module.in_features
    elif style.output_layouts in ((Shard(-1),), (Shard(2),)):
        parent = vars(modules[name.rpartition(".")[0]])
        if isinstance(width := parent.get("head_dim"), int) and module.out_features % width == 0:
            counts["heads"] = module.out_features // width
        elif heads := [parent[key] for key in _HEAD_COUNTS if isinstance(parent.get(key), int)]:
            counts["heads"] = heads[0]
        counts["output features"] = module.out_features
    for what, count in counts.items():
        if count % parts:
            raise UsageError(
                f"parallel.tensor={parts} does not divide the {count} {what} of {name}."
            )


def _ties(modules: Mapping[str, nn.Module]) -> list[list[Holder]]:
    """For each tied weight, all the places where it is registered."""
    holders = defaultdict(list)
    for name, module in modules.items():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[parameter].append((name, module, key))
    return [each for each in holders.values() if len(each) > 1]


def _tie_again(holders: list[Holder]) -> None:
    """Sharding gave each module a new parameter, so make the tied modules share one again."""
    (first_name, first, first_key), *others = holders
    weight = getattr(first, first_key)
    for name, module, key in others:
        if getattr(weight, "placements", None) != getattr(getattr(module, key), "placements", None):
            raise UsageError(
                f"{first_name}.{first_key} is tied to {name}.{key}, but the tensor plan cuts them "
                "differently. Leave both out, or give an embedding 'embedding_rowwise' and its "
                "head 'colwise_gather_output'."
            )
        setattr(module, key, weight)
