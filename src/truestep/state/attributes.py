"""Saves the state that modules keep outside their `state_dict`.

That is a module's training mode, its non-persistent buffers, attributes such as a counter or an
RNN's last hidden state, and everything in a loss module. Only what has changed since the start of
`fit` is saved, so a constant costs nothing, and an edit to the script applies on a resume.
"""

import enum
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from truestep.data.batches import map_tensors
from truestep.errors import UsageError
from truestep.utils import snapshot
from truestep.utils.messages import warn
from truestep.utils.snapshot import GENERATORS, SCALARS, is_plain_tensor, is_user_object
from truestep.utils.torch_compat import buffer_dict, non_persistent_buffers, parameter_dict

_COLLECTIONS = (list, tuple, deque, set, frozenset)
_PLAIN = (*SCALARS, np.generic, np.ndarray, torch.dtype, torch.device)
_MAX_DEPTH = 6


class _Slot(NamedTuple):
    """Where an attribute lives: `namespace[key]`."""

    namespace: dict[str, Any]
    key: str


class ModuleAttributes:
    def __init__(
        self, model: Mapping[str, nn.Module], loss: Mapping[str, nn.Module], device: torch.device
    ) -> None:
        """`model` and `loss` list their modules by name. Their present state is the baseline."""
        self._modules, self._loss_modules, self._device = {**model, **loss}, loss, device
        slots = self._slots(None)
        self._initial = {path: slot.namespace[slot.key] for path, slot in slots.items()}
        self._digests = {path: _digest(value) for path, value in self._initial.items()}
        self._unsavable: dict[str, list[Any]] = {}
        self._outputs: set[str] = set()
        """Unsavable attributes that a step overwrites without reading. They need no saving."""

    def state_dict(self) -> dict[str, Any]:
        values, self._unsavable = {}, {}
        for path, (namespace, key) in self._changed().items():
            value = namespace[key]
            if isinstance(value, GENERATORS):
                values[path] = {"generator": snapshot.get_generator_state(value)}
            elif isinstance(value, enum.Enum) and isinstance(self._initial.get(path), type(value)):
                values[path] = {"member": value.name}
            elif objects := list(_unsavable_objects(value)):
                self._note_unsavable(path, objects)
            else:
                tensors: list[Tensor] = []
                map_tensors(tensors.append, value)
                on_cpu = all(tensor.is_cpu for tensor in tensors)
                values[path] = {"value": map_tensors(Tensor.detach, value), "on_cpu": on_cpu}
        return {"values": values, "not_saved": dict.fromkeys(self._unsavable, True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, (namespace, key) in self._changed().items():
            if path in self._initial:
                namespace[key] = self._initial[path]
        slots = self._slots(self._initial)
        for path, saved in state["values"].items():
            if slot := slots.get(path) or self._new_slot(path):
                self._load(path, slot, saved)
        for path in state["not_saved"]:
            warn(f"{path} could not be saved, so the run resumes without it.", any_rank=True)

    @property
    def has_unsavable(self) -> bool:
        return bool(self._unsavable)

    @contextmanager
    def checking_unsavable(self) -> Iterator[None]:
        """Wrap a step's forward passes: raises if they read an attribute that cannot be saved."""
        unsavable, self._unsavable = self._unsavable, {}
        classes = [(each, type(each)) for objects in unsavable.values() for each in objects]
        read: list[str] = []
        for path, objects in unsavable.items():
            for each in objects:
                with suppress(TypeError):  # a built-in object's class cannot be changed
                    object.__setattr__(each, "__class__", _recording_reads(type(each), read, path))
        try:
            yield
        finally:
            for each, original in classes:
                with suppress(TypeError):
                    object.__setattr__(each, "__class__", original)
        if read:
            raise _cannot_save(read[0], unsavable[read[0]][0])
        self._outputs.update(unsavable)

    def _note_unsavable(self, path: str, objects: list[Any]) -> None:
        module = self._modules[self._owner(path)]
        saves_itself = type(module).get_extra_state is not nn.Module.get_extra_state
        objects = [each for each in objects if not isinstance(each, Tensor)]  # views of weights
        if saves_itself or path in self._outputs or not objects:
            return
        if not any(callable(each) or isinstance(each, enum.Enum) for each in objects):
            self._unsavable[path] = objects
        elif callable(self._initial.get(path)):  # a function that is set lazily is set again
            raise _cannot_save(path, objects[0])

    def _load(self, path: str, slot: _Slot, saved: Mapping[str, Any]) -> None:
        present = slot.namespace.get(slot.key)
        if "generator" in saved:
            if not isinstance(present, GENERATORS):
                raise UsageError(f"Cannot resume {path}: create the generator in __init__.")
            snapshot.set_generator_state(present, saved["generator"])
            return
        if "member" in saved:
            slot.namespace[slot.key] = type(self._initial[path])[saved["member"]]
            return
        value = saved["value"]
        if not saved["on_cpu"]:
            value = map_tensors(lambda tensor: tensor.to(self._device), value)
        # Filling an object in place keeps its class, and other references to it stay valid.
        if isinstance(present, nn.Parameter):
            present.data = value.to(present.device)
        elif isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            present.update(value)
        elif isinstance(present, list) and isinstance(value, list):
            present[:] = value
        elif isinstance(present, Tensor) and isinstance(value, Tensor):
            slot.namespace[slot.key] = value.to(present.device)
        else:
            slot.namespace[slot.key] = value

    def _changed(self) -> dict[str, _Slot]:
        return {
            path: slot
            for path, slot in self._slots(self._initial).items()
            if self._digests.get(path) != _digest(slot.namespace[slot.key])
        }

    def _slots(self, initial: Mapping[str, Any] | None) -> dict[str, _Slot]:
        """Every attribute by its dotted path.

        The fields of the user's own object are listed too, if the script starts with an object of
        that class there. Otherwise a resumed run would have nothing to load them into.
        """
        slots, seen = {}, set()

        def add(prefix: str, namespace: dict[str, Any]) -> None:
            for key, value in namespace.items():
                if snapshot.is_user_attribute(key):
                    slots[path := f"{prefix}.{key}"] = _Slot(namespace, key)
                    if type(value) not in SCALARS and _has_fields(value) and id(value) not in seen:
                        seen.add(id(value))
                        if initial is None or type(initial.get(path)) is type(value):
                            add(path, vars(value))

        for name, module in self._modules.items():
            add(name, vars(module))
            in_loss = name in self._loss_modules
            buffers, parameters = buffer_dict(module), parameter_dict(module)
            for key in buffers if in_loss else non_persistent_buffers(module):
                if key in buffers:
                    slots[f"{name}.{key}"] = _Slot(buffers, key)
            for key in parameters if in_loss else ():
                slots[f"{name}.{key}"] = _Slot(parameters, key)
        return slots

    def _new_slot(self, path: str) -> _Slot | None:
        """The place of an attribute that the script has not created yet."""
        parent, _, key = path.rpartition(".")
        if parent in self._modules:
            return _Slot(vars(self._modules[parent]), key)
        if _has_fields(self._initial.get(parent)):
            return _Slot(vars(self._initial[parent]), key)
        return None

    def _owner(self, path: str) -> str:
        while path not in self._modules:
            path = path.rpartition(".")[0]
        return path


def _has_fields(value: object) -> bool:
    is_leaf = isinstance(value, (Tensor, Mapping, enum.Enum, *_COLLECTIONS, *GENERATORS))
    return not is_leaf and is_user_object(value)


def _digest(value: Any, depth: int = 0) -> Any:
    """Something that compares equal if and only if the value's content is the same."""
    if value is None:
        return None
    if depth > _MAX_DEPTH:
        return type(value)
    if depth == 0 and isinstance(value, nn.Parameter):  # one of a loss module's
        value = value.detach()
    if is_plain_tensor(value):
        data = value.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
        return value.dtype, value.shape, xxhash.xxh3_128_intdigest(data.numpy().data)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, xxhash.xxh3_128_intdigest(value.tobytes())
    if isinstance(value, (*_PLAIN, enum.Enum)):
        return repr(value)
    if isinstance(value, GENERATORS):
        return _digest(snapshot.get_generator_state(value), depth + 1)
    if isinstance(value, Mapping):
        return {key: _digest(item, depth + 1) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [_digest(item, depth + 1) for item in value]
    if depth > 0 and _has_fields(value):
        return _digest(vars(value), depth + 1)
    return type(value), getattr(value, "__qualname__", None)


def _unsavable_objects(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, _COLLECTIONS):
        for item in value:
            yield from _unsavable_objects(item)
    elif not isinstance(value, _PLAIN) and not is_plain_tensor(_without_parameter(value)):
        yield value


def _without_parameter(value: Any) -> Any:
    return value.detach() if type(value) is nn.Parameter and not value.requires_grad else value


def _recording_reads(original: Any, read: list[str], path: str) -> type:
    def __getattribute__(self: object, name: str) -> Any:
        if name != "__class__":
            read.append(path)
        return original.__getattribute__(self, name)

    return type(
        original.__name__, (original,), {"__slots__": (), "__getattribute__": __getattribute__}
    )


def _cannot_save(path: str, value: object) -> UsageError:
    return UsageError(
        f"{path} changes during training, but a checkpoint cannot hold a {type(value).__name__}, "
        "so a resumed run would differ. Keep that state in tensors, numbers, lists and dicts, or "
        "save it with the module's get_extra_state() and set_extra_state()."
    )
