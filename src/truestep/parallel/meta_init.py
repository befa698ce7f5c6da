"""Gives a model that was built on the meta device its memory and its first values.

Every rank runs the model's own initialisation on the CPU, one module at a time and under a seed
that comes from the module's name, and keeps its own shards. So the layout changes no value.
"""

import inspect
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from truestep.data.seeding import CPU, fork_rng, seed_generators
from truestep.distributed.heartbeat import heartbeat
from truestep.distributed.shards import LocalShards, is_dtensor
from truestep.errors import UsageError
from truestep.utils.modules import canonical_name

# Tensors up to this size stay whole on every rank until all modules are initialised.
_MAX_KEPT_WHOLE = 2**14

Slot = tuple[dict[str, Any], str]
"""Where a tensor is registered: a module's `_parameters` or `_buffers`, and the key there."""


def materialize(
    model: nn.Module, device: torch.device, seed: int, only: Collection[Tensor] | None = None
) -> set[str]:
    """Put the model's tensors, or `only` some, on the device, and initialise the meta ones.

    Each stays the same object, so that ties and optimizers hold. Returns the names of those that
    nothing initialised, which must be loaded.
    """
    tensors = {name: x for name, x in named_tensors(model).items() if only is None or x in only}
    targets = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
    for tensor in targets.values():
        allocate(tensor, device)
    missed = initialize(model, {name: LocalShards.of(x) for name, x in targets.items()}, seed)
    if only is None and not any(map(is_dtensor, tensors.values())):
        model.to(device)  # some layers do more than move, such as quantising their weights
    else:
        for tensor in tensors.values():
            if not is_dtensor(tensor):
                tensor.data = tensor.data.to(device)
    return missed


def allocate(tensor: Tensor, device: torch.device) -> None:
    """Give a tensor on the meta device memory, but no values. A `DTensor` gets only its shard."""
    new = torch.empty_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, each under its first name."""
    return dict([*model.named_parameters(), *model.named_buffers()])


def tensor_slots(model: nn.Module) -> dict[Tensor, list[Slot]]:
    """Where each parameter and buffer is registered. A tied weight has several slots."""
    slots: dict[Tensor, list[Slot]] = {}
    for module in model.modules():
        registries: list[dict[str, Any]] = [module._parameters, module._buffers]
        for registry in registries:
            for key, tensor in registry.items():
                if tensor is not None:
                    slots.setdefault(tensor, []).append((registry, key))
    return slots


def initialize(model: nn.Module, targets: Mapping[str, LocalShards], seed: int) -> set[str]:
    """Fill `targets` from the model's own initialisation. Returns the names that it missed."""
    if not targets:
        return set()
    tensors, slots = named_tensors(model), tensor_slots(model)
    mode, substitutes = _LoadOnUse(), {}
    for name, tensor in tensors.items():
        if name in targets or tensor.is_meta:
            shards = targets.get(name) or LocalShards(tuple(tensor.shape), tensor.dtype, [])
            substitutes[name] = mode.add(shards, tensor)
        else:
            substitutes[name] = _decoy(tensor)
    placed = [(slot, substitutes[name]) for name, x in tensors.items() for slot in slots[x]]
    tied = [slot for places in slots.values() for slot in places[1:]]

    missed = set()
    with fork_rng(CPU), torch.no_grad(), torch.device("cpu"), _substituting(placed):
        for name, module, reset in _initializers(model):
            if any(map(mode.holds, named_tensors(module).values())):
                seed_generators(CPU, seed, zlib.crc32(name.encode()))
                # A tied weight takes its values from the first module that has it.
                borrowed = [slot for slot in tied if slot[0] is module._parameters]
                with _substituting([(slot, _decoy(slot[0][slot[1]])) for slot in borrowed]), mode:
                    reset()
                mode.release()
                heartbeat()
        for name, shards in targets.items():
            registry, key = slots[tensors[name]][0]
            final = registry[key]  # an initialiser may have assigned a new tensor
            if not mode.holds(final) and not final.is_meta:
                shards.fill_from(final)
            elif not mode.was_used(final) or any(shard.isnan().any() for shard in shards.tensors):
                missed.add(canonical_name(name))
    _check_loadable(model, missed)
    return missed


class _LoadOnUse(TorchFunctionMode):
    """Gives a substitute tensor its whole memory only once an initialiser uses it.

    Elements that nothing has written yet, or that only other ranks kept, are NaN. So a value that
    is computed from them is found, and never depends on the layout.
    """

    def __init__(self) -> None:
        super().__init__()
        self._shards: dict[Tensor, LocalShards] = {}
        self._loaded: set[Tensor] = set()
        self._used: set[Tensor] = set()

    def add(self, shards: LocalShards, like: Tensor) -> Tensor:
        substitute = _without_memory(shards)
        if isinstance(like, nn.Parameter):
            substitute = nn.Parameter(substitute, like.requires_grad)
        self._shards[substitute] = shards
        return substitute

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._shards

    def was_used(self, tensor: Tensor) -> bool:
        return tensor in self._used or not tensor.numel()

    def release(self) -> None:
        """Copy this rank's shards out of the loaded tensors, and free the large ones."""
        for tensor in self._loaded:
            self._shards[tensor].fill_from(tensor)
            if tensor.numel() > _MAX_KEPT_WHOLE:
                tensor.data = _without_memory(self._shards[tensor])
        self._loaded.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value in self._shards and value not in self._loaded:
                self._load(value)
        return func(*args, **(kwargs or {}))

    def _load(self, tensor: Tensor) -> None:
        if tensor not in self._used or tensor.numel() > _MAX_KEPT_WHOLE:
            unknown = math.nan if tensor.is_floating_point() else 0
            whole = torch.full(tensor.shape, unknown, dtype=tensor.dtype, device="cpu")
            for offset, shard in self._shards[tensor].shards if tensor in self._used else ():
                stops = [start + size for start, size in zip(offset, shard.shape, strict=True)]
                whole[tuple(map(slice, offset, stops))] = shard
            tensor.data = whole
        self._loaded.add(tensor)
        self._used.add(tensor)


def _initializers(model: nn.Module) -> list[tuple[str, nn.Module, Callable[[], Any]]]:
    """In a constructor's order: children before parents, and `_init_weights(module)` last."""
    names = {module: canonical_name(name) for name, module in model.named_modules()}
    resets, overrides = [], []

    def visit(module: nn.Module, override: Any) -> None:
        name = names.pop(module)
        if hasattr(type(module), "_init_weights"):
            override = module._init_weights
        for child in module.children():
            if child in names:
                visit(child, override)
        for method in ("reset_parameters", "_reset_parameters", "_init_weights"):
            if hasattr(type(module), method) and _accepts(reset := getattr(module, method)):
                resets.append((name, module, reset))
                break
        if override is not None and not _accepts(override) and _accepts(override, module):
            overrides.append((f"{name}/again", module, lambda: override(module)))

    visit(model, None)
    return resets + overrides


def _check_loadable(model: nn.Module, missed: set[str]) -> None:
    """Refuse meta tensors without values that are in no state dict, and so cannot be loaded."""
    for prefix, module in model.named_modules():
        names = {key: canonical_name(f"{prefix}.{key}".lstrip(".")) for key in module._buffers}
        lost = [key for key in module._non_persistent_buffers_set if names.get(key) in missed]
        lost += [key for key, x in vars(module).items() if isinstance(x, Tensor) and x.is_meta]
        if lost:
            raise UsageError(
                f"{type(module).__name__}.{min(lost)} was made on the meta device, and no "
                "checkpoint holds it. Make it with device='cpu', or compute it in that module's "
                "reset_parameters()."
            )


def _without_memory(like: LocalShards) -> Tensor:
    return torch.empty((), dtype=like.dtype, device="cpu").expand(like.shape)


def _decoy(tensor: Tensor) -> Tensor:
    """What an initialiser gets in place of a tensor whose values it must not change."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.clone()
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad)


@contextmanager
def _substituting(substitutes: list[tuple[Slot, Tensor]]) -> Iterator[None]:
    originals = [(slot, slot[0][slot[1]]) for slot, _ in substitutes]
    for (registry, key), tensor in substitutes:
        registry[key] = tensor
    try:
        yield
    finally:
        for (registry, key), tensor in originals:
            registry[key] = tensor


def _accepts(function: Callable[..., Any], *args: Any) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    return True
