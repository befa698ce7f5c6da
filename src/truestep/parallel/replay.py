"""One GPU with `compile`: the whole step, the update included, replayed as a CUDA graph.

A CUDA graph alone would freeze whatever Python the loss function reads. So the compiled loss is
still called at each step: Dynamo checks its guards and picks a compiled graph as usual, and only
the call of that graph is swapped for the replay.
"""

import dataclasses
import functools
import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._inductor.compile_fx import compile_fx

from truestep.data.batches import Batch, MicroBatch, map_tensors
from truestep.losses.contract import Loss, as_loss, lean
from truestep.optim.fused_adam import is_watched
from truestep.optim.optimizers import is_dense
from truestep.parallel.base import Engine, Learned

_WARM_UP_STEPS = 2
_MOST_RECORDINGS = 8
# A recording holds a second set of activations. A step this large gains nothing from one.
_MOST_MEMORY = 0.4


class _NotRecorded(Exception):
    def __init__(self, key: Hashable) -> None:
        self.key = key


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[tuple[int, Tensor, int | None]]
    """Each tensor's place among the arguments, and its address unless it is part of the batch."""
    outputs: Any
    learned: Learned
    optimizer_state: list[Any]
    """Kept alive, so that no other object takes an id that is in the key."""


class Replaying(Engine):
    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: Counter[Hashable] = Counter()
        self._waiting: set[Hashable] = set()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # none is freed, as they share one pool
        self._pool = torch.cuda.graph_pool_handle()
        self._rates: list[Tensor] = []
        self._rate_values: list[Any] = []
        self._intercept: Callable[..., Any] | None = None
        in_pieces = super().compiled(function)
        whole = torch.compile(
            lean(function, _counted_on_device), backend=self._backend, fullgraph=True
        )
        self._is_one_graph = True

        @functools.wraps(in_pieces)
        def loss(model: Any, batch: Any) -> Any:
            if self._is_one_graph and torch.is_grad_enabled():
                try:
                    return whole(model, batch)
                except (TorchDynamoException, FailOnRecompileLimitHit):
                    self._is_one_graph = False
                    if self._intercept is not None:
                        raise _NotRecorded(None) from None
            return in_pieces(model, batch)

        return loss

    def perform(self, data: Batch, learn: Callable[[Batch], Learned], alone: bool) -> Learned:
        for each in data.micro_batches:  # so that a recording's copy passes the same guards
            each.batch = map_tensors(_dense, each.batch)
        self._update_rates()
        whole = self._is_one_graph and len(data.micro_batches) == 1
        if not (alone and whole and self._needs_no_python()):
            return learn(data)
        (micro_batch,) = data.micro_batches
        self.before_write()
        try:
            return self._replay(micro_batch)
        except _NotRecorded as missing:
            if len(self._seen) > 1000:
                self._seen.clear()
            key = missing.key
        if key is None or key in self._waiting or not self._has_room():
            return learn(data)
        self._seen[key] += 1
        if self._seen[key] < _WARM_UP_STEPS:
            return learn(data)
        if self._seen[key] == _WARM_UP_STEPS:
            return self._rehearse(key, data, learn)
        return self._record(data, learn)

    def update(self, divisor: Tensor, skip: Tensor, reevaluate: Callable[[], Tensor]) -> None:
        """Rates are tensors in every step, replayed or not, so that both round alike."""
        groups = self._groups() if all(updater.fused for updater in self._updaters) else []
        own: list[dict[str, Any]] = [
            {key: group[key] for key in ("lr", "capturable") if key in group} for group in groups
        ]
        if self._intercept is None:  # a capture would freeze the values
            self._update_rates()
        for group, rate, settings in zip(groups, self._rates, own, strict=False):
            group.update(dict.fromkeys(settings, True), lr=rate)
        try:
            super().update(divisor, skip, reevaluate)
        finally:
            for group, settings in zip(groups, own, strict=True):
                group.update(settings)

    def _needs_no_python(self) -> bool:
        """A replay would call no hook of an optimizer or of a parameter."""
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self._parameters)
        return not hooked and all(u.fused and not is_watched(u.optimizer) for u in self._updaters)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _update_rates(self) -> None:
        for index, group in enumerate(self._groups()):
            if index == len(self._rates):
                self._rates.append(torch.zeros((), device=self.device))
                self._rate_values.append(0.0)
            rate = group.get("lr", 0.0)
            if isinstance(rate, Tensor) or rate != self._rate_values[index]:
                self._rates[index].fill_(rate)
                self._rate_values[index] = rate

    def _backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        replayable = all(map(_stays_on_device, graph.graph.nodes))
        options = torch._inductor.list_mode_options(self.compile_mode)
        compiled = compile_fx(graph, examples, config_patches=options)

        def call(*arguments: Any) -> Any:
            if self._intercept is None:
                return compiled(*arguments)  # type: ignore[operator]
            if not replayable:
                raise _NotRecorded(None)
            return self._intercept(compiled, arguments)

        return call

    def _key(self, compiled: Any, arguments: tuple[Any, ...], samples: int) -> Hashable:
        """All that a recording depends on, but for what Dynamo's guards have checked."""
        sizes = [each for each in arguments if not isinstance(each, Tensor)]
        settings = [
            tuple(value) if isinstance(value, list) else value
            for group in self._groups()
            for name, value in group.items()
            if name not in ("params", "param_names", "lr")
        ]
        return (id(compiled), samples, *sizes, *settings, *map(id, self._optimizer_state()))

    def _optimizer_state(self) -> list[Any]:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        return [value for state in states for value in state.values()]

    def _replay(self, micro_batch: MicroBatch) -> Learned:
        replayed = []

        def replay(compiled: Any, arguments: tuple[Any, ...]) -> Any:
            key = self._key(compiled, arguments, micro_batch.size)
            recording = self._recordings.get(key)
            if recording is None:
                raise _NotRecorded(key)
            for place, held, address in recording.inputs:
                if address is None:
                    held.copy_(arguments[place])
                elif arguments[place].data_ptr() != address:
                    del self._recordings[key], self._seen[key]
                    raise _NotRecorded(key)
            recording.graph.replay()
            replayed.append(recording.learned)
            return map_tensors(torch.clone, recording.outputs)

        self._intercept = replay
        try:
            result = self.apply(self.loss, micro_batch)
        finally:
            self._intercept = None
        if not replayed:  # the loss is a constant here, with no graph to it
            raise _NotRecorded(None)
        _, norm, skip = replayed[0]
        return Learned([as_loss(result, micro_batch.size).detached()], norm.clone(), skip.clone())

    def _rehearse(self, key: Hashable, data: Batch, learn: Callable[[Batch], Learned]) -> Learned:
        """A failed capture cannot be undone, so a plain step first shows whether anything waits."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                learned = learn(data)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(each.message) for each in caught):
            self._waiting.add(key)
        return learned

    def _record(self, data: Batch, learn: Callable[[Batch], Learned]) -> Learned:
        (micro_batch,) = data.micro_batches
        copies: dict[int, Tensor] = {}
        batch = map_tensors(lambda x: copies.setdefault(id(x), x.clone()), micro_batch.batch)
        data = dataclasses.replace(
            data, micro_batches=[dataclasses.replace(micro_batch, batch=batch)]
        )
        calls = []

        def record(compiled: Any, arguments: tuple[Any, ...]) -> Any:
            outputs = compiled(*arguments)
            calls.append((compiled, arguments, map_tensors(Tensor.detach, outputs)))
            return outputs

        graph, self._intercept = torch.cuda.CUDAGraph(), record
        self._graphs.append(graph)
        gc.collect()  # or an old graph may be destroyed during the capture, which spoils it
        wait_for_staging, self.before_write = self.before_write, lambda: None
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                learned = learn(data)
        finally:
            self._intercept, self.before_write = None, wait_for_staging
        graph.replay()
        ((compiled, arguments, outputs),) = calls
        in_batch = set(map(id, copies.values()))
        inputs = [
            (place, each.detach(), None if id(each) in in_batch else each.data_ptr())
            for place, each in enumerate(arguments)
            if isinstance(each, Tensor)
        ]
        key = self._key(compiled, arguments, micro_batch.size)
        self._recordings[key] = _Recording(graph, inputs, outputs, learned, self._optimizer_state())
        return map_tensors(torch.clone, learned)  # type: ignore[no-any-return]

    def _has_room(self) -> bool:
        capacity = torch.cuda.get_device_properties(self.device).total_memory
        peak = torch.cuda.max_memory_allocated(self.device)
        return len(self._graphs) < _MOST_RECORDINGS and peak < _MOST_MEMORY * capacity


def _counted_on_device(loss: Loss) -> Loss:
    """A count that is only passed through is no input of the graph, so a replay would miss it."""
    return Loss(
        loss.total, loss.count + loss.total.new_zeros((), dtype=torch.float32), loss.metrics
    )


def _dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.contiguous()


def _stays_on_device(node: torch.fx.Node) -> bool:
    """A graph that computes on the host, or reads from the device, cannot be recorded."""
    value = node.meta.get("example_value")
    on_host = isinstance(value, Tensor) and value.is_cpu
    return not on_host and not node.meta.get("unbacked_bindings")
