"""Undoes what forward passes do to modules, and keeps buffers equal on all data-parallel ranks.

A forward pass may update BatchNorm's statistics, a queue, a counter or a momentum teacher. Those
changes must not outlast a validation, a skipped step, or a step that is repeated.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.checkpoint.load import read_tensors
from truestep.distributed.shards import local
from truestep.metrics.sums import to_python
from truestep.parallel.engine import Engine
from truestep.state.attributes import ModuleAttributes
from truestep.state.checksums import checksums
from truestep.utils.modules import canonical_name, enter_training_mode
from truestep.utils.snapshot import Snapshot, find_mutables, is_small
from truestep.utils.torch_compat import (
    buffer_dict,
    flatten_dense_tensors,
    non_persistent_buffers,
    unflatten_dense_tensors,
)

# Tensors above this size are copied before an evaluation only if training has changed them.
_MAX_COPY_BYTES = 2**28
_MAX_FROZEN_COPY_BYTES = 2**24


class ModuleState:
    def __init__(self, engine: Engine, loss_modules: list[nn.Module]) -> None:
        self._engine = engine
        self._attributes: ModuleAttributes | None = None
        self.model_modules = _by_name("model", [engine.model])
        in_model = set(self.model_modules.values())
        self.loss_modules = {
            name: module
            for name, module in _by_name("loss", loss_modules).items()
            if module not in in_model
        }
        self._modules = [*self.model_modules.values(), *self.loss_modules.values()]
        self._persistent_buffers = [
            (buffer_dict(module), name)
            for module in self.model_modules.values()
            for name in buffer_dict(module)
            if name not in non_persistent_buffers(module)
        ]
        # An embedding with max_norm rescales its weight in the forward pass.
        self._changing_params = {
            name
            for name in engine.params
            if getattr(self.model_modules.get(f"model.{name}".rpartition(".")[0]), "max_norm", None)
        }
        self._changing_tensors: dict[int, Any] = {}
        self._unread_checksums: list[tuple[Any, Any, Any]] = []
        self._step_mutables: list[Any] = []

    @property
    def step_changes_params(self) -> bool:
        """Whether something other than the optimizer changes parameters before the update."""
        self._read_checksums()
        return bool(self._changing_params)

    @property
    def has_unsavable_attributes(self) -> bool:
        return self._attributes is not None and self._attributes.has_unsavable

    def start_training(self) -> None:
        """Switch to training mode. From the first call on, changes to attributes are saved."""
        enter_training_mode(self._engine.model)
        if self._attributes is None:
            device = self._engine.dims.device
            self._attributes = ModuleAttributes(self.model_modules, self.loss_modules, device)

    def state_dict(self) -> dict[str, Any]:
        """Each rank saves its own, since an attribute such as a hidden state follows its data."""
        assert self._attributes is not None
        attributes, world = self._attributes, self._engine.dims.world
        own: dict[str, Any] = {}
        world.run_on_all(lambda: own.update(attributes.state_dict()))
        self._read_checksums()
        own["changing_params"] = sorted(self._changing_params)
        return {str(world.rank): own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        assert self._attributes is not None
        world = self._engine.dims.world
        # On another layout, each attribute comes from the first rank that has it.
        ranks = [world.rank] if len(state) == world.size else reversed(range(len(state)))
        merged: dict[str, Any] = {"values": {}, "not_saved": {}}
        for saved in (state[str(rank)] for rank in ranks):
            merged = {key: merged[key] | saved[key] for key in merged}
            self._changing_params.update(saved["changing_params"])
        self._attributes.load_state_dict(read_tensors(merged))

    @contextmanager
    def finding_changes(self, read_now: bool) -> Iterator[None]:
        """Wrap a step up to its update, to learn which tensors change and so must be copied.

        Without `read_now`, the host does not wait for the device until that answer is needed.
        """
        assert self._attributes is not None
        persistent = set(map(id, self.buffers()))
        mutables = [each for each in find_mutables(self._modules) if id(each) not in persistent]
        arrays = [each for each in mutables if isinstance(each, Tensor | np.ndarray)]
        self._list_step_mutables(mutables)
        params = self.params()
        before = checksums([*arrays, *params.values()])
        try:
            with self._attributes.checking_unsavable():
                yield
        finally:
            after = checksums([*arrays, *self.params().values()])
            self._unread_checksums += zip([*arrays, *params], before, after, strict=True)
        if read_now:
            self._read_checksums()
            self._attributes.state_dict()  # finds what cannot be saved long before the first save
        self._list_step_mutables(find_mutables(self._modules))

    def _read_checksums(self) -> None:
        unread, self._unread_checksums = self._unread_checksums, []
        differences = to_python([before != after for _, before, after in unread])
        for (key, _, _), differs in zip(unread, differences, strict=True):
            if differs and isinstance(key, str):
                self._changing_params.add(key)
            elif differs:
                self._changing_tensors[id(key)] = key

    def snapshot_for_step(self) -> "StepSnapshot":
        """A snapshot that is cheap enough to take at every step."""
        return StepSnapshot(self._step_mutables, self.buffers())

    def snapshot(self) -> Snapshot:
        """A snapshot of all that an evaluation may change."""
        self._read_checksums()
        mutables = [
            each
            for each in find_mutables(self._modules)
            if getattr(each, "nbytes", 0) <= _MAX_COPY_BYTES or id(each) in self._changing_tensors
        ]
        return Snapshot([*mutables, *self._params_to_copy()])

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.snapshot()
        try:
            yield
        finally:
            before.restore()

    def isolated(
        self, batches: Iterator[Any], context: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[Any]:
        """Compute each item inside `context()`, and yield it with the modules' state as it was.

        State that one batch leaves for the next, such as an RNN's, is put back for that batch.
        """
        carried, end = None, object()
        while True:
            with context(), self.preserved():
                if carried is not None:
                    carried.restore()
                outputs = next(batches, end)
                carried = self.snapshot()
            if outputs is end:
                return
            yield outputs

    def name_of(self, mutable: object) -> str:
        """The name of the module that holds an object which a snapshot has copied."""
        for name, module in (self.model_modules | self.loss_modules).items():
            held = [*find_mutables([module]), *module.parameters(recurse=False)]
            if any(each is mutable for each in held):
                return f"{name} ({type(module).__name__})"
        return "the model"

    def finish_step(self, before: "StepSnapshot", skipped: Tensor) -> None:
        """Undo a skipped step's changes to the buffers, and give all ranks those of rank 0.

        Broadcasting them at every step, not just before a save, keeps saves from changing the run.
        """
        if not self._persistent_buffers:
            return
        group = self._engine.dims.batch
        for dtype, buffers in _by_dtype(self.buffers()).items():
            values, old_values = _flat_copy(buffers), before.flat_buffers.get(dtype)
            if old_values is not None and old_values.shape == values.shape:
                values = torch.where(skipped.bool(), old_values, values)
            if group.size > 1:
                dist.broadcast(values.view(torch.uint8), group=group.process_group, group_src=0)
            torch._foreach_copy_(buffers, unflatten_dense_tensors(values, buffers))

    def buffers(self) -> list[Tensor]:
        """Looked up each time, since a module may replace a buffer instead of changing it."""
        buffers = (namespace[name] for namespace, name in self._persistent_buffers)
        return [
            buffer
            for buffer in buffers
            if buffer is not None and not nn.parameter.is_lazy(buffer)
            if buffer.layout == torch.strided and not buffer.is_meta
        ]

    def _list_step_mutables(self, mutables: list[Any]) -> None:
        self._step_mutables = list(self._changing_tensors.values())
        for each in mutables:
            if not isinstance(each, Tensor | np.ndarray) and is_small(each):
                self._step_mutables.append(each)

    def params(self) -> dict[str, Tensor]:
        """This rank's parameters and those of the loss modules, as tensors that own their data."""
        params: dict[str, Tensor] = dict(self._engine.params)
        if self._engine.dims.shards_model:
            shards = self._engine.local_shards(list(self._engine.params.values()))
            params = {shard.name: shard.weight for shard in shards}
        for name, module in self.loss_modules.items():
            params.update(module.named_parameters(name, recurse=False))
        return {name: p for name, p in params.items() if type(p) in (Tensor, nn.Parameter)}

    def _params_to_copy(self) -> list[Tensor]:
        params = self.params()
        trainable = {name for name, p in self._engine.params.items() if p.requires_grad}
        names = params.keys() - trainable
        if sum(params[name].nbytes for name in names) > _MAX_FROZEN_COPY_BYTES:
            names = set()
        return [p for name, p in params.items() if name in names or name in self._changing_params]


class StepSnapshot:
    """Module attributes and buffers. The buffers are copied in one operation for each dtype."""

    def __init__(self, mutables: list[Any], buffers: list[Tensor]) -> None:
        self._attributes = Snapshot(mutables)
        self._buffers = _by_dtype(buffers)
        self.flat_buffers = {dtype: _flat_copy(each) for dtype, each in self._buffers.items()}

    def restore(self) -> None:
        self._attributes.restore()
        for dtype, buffers in self._buffers.items():
            values = self.flat_buffers[dtype]
            if len(values) == sum(buffer.numel() for buffer in buffers):  # none has been resized
                torch._foreach_copy_(buffers, unflatten_dense_tensors(values, buffers))


def _by_name(prefix: str, roots: list[nn.Module]) -> dict[str, nn.Module]:
    modules = {}
    for index, root in enumerate(roots):
        # A wrapper such as torch.compile's has its module's name, and the module replaces it.
        for name, module in root.named_modules(prefix=f"{prefix}{index or ''}"):
            modules[canonical_name(name)] = module
    return modules


def _by_dtype(buffers: Iterable[Tensor]) -> dict[torch.dtype, list[Tensor]]:
    groups = defaultdict(list)
    for buffer in buffers:
        if buffer.numel():
            groups[buffer.dtype].append(local(buffer).detach())
    return groups


def _flat_copy(tensors: list[Tensor]) -> Tensor:
    flat: Tensor = flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # flattening one tensor gives a view
