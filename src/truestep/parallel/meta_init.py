"""Gives a model that was built on the meta device its memory and its first values.

The values depend on the seed and on each tensor's name, and so not on the layout.
"""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.seeding import derive, seed_generators
from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.errors import UsageError
from truestep.parallel.drafts import Draft, Drafting
from truestep.utils.modules import canonical_name

Slot = tuple[dict[str, Any], str]
"""A module's `_parameters` or `_buffers`, and a key in it."""


def materialize(
    model: nn.Module, device: torch.device, seed: int, only: Iterable[Tensor] | None = None
) -> set[str]:
    """Allocate and initialise the tensors on the meta device, or those among `only`.

    Each stays the same object, so ties and optimizers hold, and a `DTensor` gets its shard alone.
    Returns the names of those that nothing initialised, which must be loaded.
    """
    blank = blank_tensors(model)
    wanted = set(blank.values() if only is None else only)
    targets = {name: tensor for name, tensor in blank.items() if tensor in wanted}
    for tensor in targets.values():
        allocate(tensor, device)
    return initialise(model, targets, seed) if targets else set()


def allocate(tensor: Tensor, device: torch.device) -> None:
    """Give a tensor on the meta device memory, but no values."""
    new = torch.empty_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def blank_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers on the meta device, each under its first name."""
    return {name: tensor for name, tensor in _tensors(model).items() if tensor.is_meta}


def initialise(model: nn.Module, targets: Mapping[str, TensorOrShards], seed: int) -> set[str]:
    """Run the model's own initialisation, and keep the parts that `targets` hold.

    Returns the names of the targets that it left without values.
    """
    tensors, slots = _tensors(model), _slots(model)
    drafts = {
        name: Draft(_pieces(targets, name, tensor), derive(seed, _key(name)) >> 1)
        for name, tensor in tensors.items()
        if name in targets or tensor.is_meta
    }
    stand_ins = [
        (slot, stand_in)
        for name, tensor in tensors.items()
        for stand_in in [_stand_in(tensor, drafts.get(name))]
        for slot in slots[tensor]
    ]
    borrowed = [slot for places in slots.values() for slot in places[1:]]
    drafted = {id(slots[tensors[name]][0][0]) for name in drafts}

    with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"), _holding(stand_ins):
        with Drafting(drafts.values()):
            for name, module, reset in _initialisers(model):
                if any(id(own) in drafted for m in module.modules() for own in _holders(m)):
                    seed_generators(torch.device("cpu"), seed, _key(name))
                    # A tied weight takes its values from the first module that has it.
                    tied = [slot for slot in borrowed if slot[0] is module._parameters]
                    with _holding([(slot, _stand_in(slot[0][slot[1]], None)) for slot in tied]):
                        reset()
        finals = {name: held[key] for name in targets for held, key in slots[tensors[name]][:1]}
        missed = {canonical_name(name) for name in targets if not drafts[name].finish(finals[name])}
    _check_the_rest_can_be_loaded(model, missed)
    return missed


def refuse_blank(names: Iterable[str]) -> None:
    first, *others = sorted(names)
    raise UsageError(
        f"{first}{f' and {len(others)} more' * bool(others)} came from the meta device, and "
        "nothing gave it values. Set it in its module's reset_parameters(), from no other weight, "
        "or load the model with init_from."
    )


def _initialisers(model: nn.Module) -> list[tuple[str, nn.Module, Callable[[], Any]]]:
    """In a constructor's order: children before parents, and `_init_weights` after all resets."""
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
            if hasattr(type(module), method) and _takes(reset := getattr(module, method)):
                resets.append((name, module, reset))
                break
        if override is not None and not _takes(override) and _takes(override, module):
            overrides.append((f"{name}/again", module, lambda: override(module)))

    visit(model, None)
    return resets + overrides


def _check_the_rest_can_be_loaded(model: nn.Module, missed: set[str]) -> None:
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


def _stand_in(tensor: Tensor, draft: Draft | None) -> Tensor:
    """A tensor that already has values is hidden from the initialisation."""
    if not isinstance(tensor, nn.Parameter):
        return draft.tensor if draft else tensor.clone()
    data = draft.tensor if draft else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(data, tensor.requires_grad)


def _pieces(targets: Mapping[str, TensorOrShards], name: str, tensor: Tensor) -> LocalShards:
    if name in targets:
        return LocalShards.of(targets[name])
    return LocalShards(tuple(tensor.shape), tensor.dtype, [])


@contextmanager
def _holding(stand_ins: list[tuple[Slot, Tensor]]) -> Iterator[None]:
    own = [holder[key] for (holder, key), _ in stand_ins]
    for (holder, key), stand_in in stand_ins:
        holder[key] = stand_in
    try:
        yield
    finally:
        for ((holder, key), _), tensor in zip(stand_ins, own, strict=True):
            holder[key] = tensor


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _holders(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def _slots(model: nn.Module) -> dict[Tensor, list[Slot]]:
    slots: dict[Tensor, list[Slot]] = {}
    for holder in (holder for module in model.modules() for holder in _holders(module)):
        for key, tensor in holder.items():
            if tensor is not None:
                slots.setdefault(tensor, []).append((holder, key))
    return slots


def _takes(function: Callable[..., Any], *args: Any) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    return True


def _key(name: str) -> int:
    return zlib.crc32(canonical_name(name).encode())
