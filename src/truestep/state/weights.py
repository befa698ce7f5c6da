"""Loads weights into the model, either permanently or just for an evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from truestep.callbacks.runner import CallbackRunner
from truestep.checkpoint.load import Checkpoint, exported, read_tensors
from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.parallel.engine import Engine
from truestep.parallel.state_dict import DynamicBuffers, check_weights


class Weights:
    def __init__(self, engine: Engine, callbacks: CallbackRunner) -> None:
        self._engine, self._callbacks = engine, callbacks
        self.dynamic_buffers = DynamicBuffers(engine.model)
        self.loaded = False
        """Whether the model holds weights that `load` put there, in place of the run's own."""

    def live(self) -> dict[str, Any]:
        weights: dict[str, Any] = self._engine.state_dict(optimizer=False)["model"]
        return weights

    def check(
        self,
        given: Mapping[str, Any],
        source: str,
        checkpoint: Checkpoint | None = None,
        hint: str = "",
    ) -> None:
        """Raise unless `given` fits the model. Keys may be missing only if `checkpoint` is None."""
        dynamic = self.dynamic_buffers.names()
        if checkpoint is not None:
            dynamic |= read_tensors(checkpoint.tree.get("loop", {}).get("dynamic_buffers", {}))
        model, world = self._engine.model, self._engine.dims.world
        partial = checkpoint is None
        check_weights(
            model, self.live(), given, world, source, hint, partial=partial, dynamic=dynamic
        )

    def load(self, checkpoint: Checkpoint, source: str) -> None:
        """Put a checkpoint's exported weights in the model."""
        weights = exported(checkpoint)
        self.check(weights, source, checkpoint)
        self._engine.load_state_dict({"model": weights})
        self.loaded = True

    def final(self, given: Mapping[str, Any] | None = None) -> AbstractContextManager[None]:
        """Temporarily load the weights to evaluate: `given`, or else a callback's average.

        The model keeps its own weights if there is neither. The average is not used after `load`.
        """
        if given is not None:
            self.check(given, "the given weights")
        elif not self.loaded:
            given = self._callbacks.final_weights()
        return self.swapped(given)

    @contextmanager
    def swapped(self, weights: Mapping[str, Any] | None) -> Iterator[None]:
        if not weights:
            yield
            return
        own = {
            name: LocalShards.of(value).map(torch.clone)
            for name, value in self.live().items()
            if name in weights and isinstance(value, TensorOrShards)
        }
        try:
            self._engine.load_state_dict({"model": weights})
            yield
        finally:
            self._engine.load_state_dict({"model": own})
