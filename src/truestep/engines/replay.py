"""One GPU with `compile`: the whole step, the update included, replayed as a CUDA graph.

A CUDA graph alone would freeze whatever Python the loss function reads. So the compiled loss is
still called at each step: Dynamo checks its guards and picks a compiled graph as usual, and only
the call of that graph is swapped for the replay.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._inductor.compile_fx import compile_fx

from truestep.data.batches import MicroBatch, StepData, map_tensors
from truestep.engines.base import Engine, Learned
from truestep.engines.optimizers import is_dense
from truestep.losses.contract import as_loss, lean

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
        self._budget = _MOST_RECORDINGS
        self._pool = torch.cuda.graph_pool_handle()
        self._rates: list[Tensor] = []
        self._rate_values: list[Any] = []
        self._intercept: Callable[..., Any] | None = None
        in_pieces = super().compiled(function)
        whole = torch.compile(lean(function), backend=self._backend, fullgraph=True)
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

    def perform(self, data: StepData, learn: Callable[[StepData], Learned], alone: bool) -> Learned:
        for each in data.micro_batches:  # so that a recording's copy passes the same guards
            each.batch = map_tensors(_dense, each.batch)
        self._update_rates()
        fused = all(updater.fused for updater in self._updaters)
        if not (alone and fused and self._is_one_graph and len(data.micro_batches) == 1):
            return learn(data)
        (micro_batch,) = data.micro_batches
        self.before_write()
        try:
            return self._replay(micro_batch)
        except _NotRecorded as missing:
            if len(self._seen) > 1000:
                self._seen.clear()
            self._seen[missing.key] += 1
            warm = missing.key is not None and self._seen[missing.key] > _WARM_UP_STEPS
        return self._record(data, learn) if warm and self._has_room() else learn(data)

    def update(self, divisor: Tensor, skip: Tensor, reevaluate: Callable[[], Tensor]) -> None:
        """Rates are tensors in every step, replayed or not, so that both round alike."""
        groups = self._groups() if all(updater.fused for updater in self._updaters) else []
        own: list[dict[str, Any]] = [
            {key: group[key] for key in ("lr", "capturable") if key in group} for group in groups
        ]
        self._update_rates()
        for group, rate, settings in zip(groups, self._rates, own, strict=False):
            group.update(dict.fromkeys(settings, True), lr=rate)
        try:
            super().update(divisor, skip, reevaluate)
        finally:
            for group, settings in zip(groups, own, strict=True):
                group.update(settings)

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

    def _record(self, data: StepData, learn: Callable[[StepData], Learned]) -> Learned:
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
        self._budget -= 1
        fence, self.before_write = self.before_write, lambda: None
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                learned = learn(data)
        finally:
            self._intercept, self.before_write = None, fence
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
        return self._budget > 0 and peak < _MOST_MEMORY * capacity


def _dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.contiguous()


def _stays_on_device(node: torch.fx.Node) -> bool:
    """A graph that computes on the host, or reads from the device, cannot be recorded."""
    value = node.meta.get("example_value")
    on_host = isinstance(value, Tensor) and value.is_cpu
    return not on_host and not node.meta.get("unbacked_bindings")
