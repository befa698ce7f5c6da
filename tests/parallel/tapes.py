"""A stand-in for CUDA graphs, so that the replayed step's logic is tested without a GPU.

Like a real one, a tape repeats the operations that it saw, on the same memory and with the same
Python values. Unlike one, it also runs them as it records.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truestep import trainer
from truestep.parallel import replay


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._has_just_run = [], True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read"
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten":
            self._calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        calls, self._has_just_run = [] if self._has_just_run else self._calls, False
        for operation, args, kwargs, held in calls:
            made = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(held), tree_leaves(made), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def use_tapes(monkeypatch):
    def create_engine(model, loss, config, ranks, device):
        kind = replay.Replaying if config.compile else replay.Engine
        return kind(model, loss, config, ranks, device)

    monkeypatch.setattr(trainer, "create_engine", create_engine)
    monkeypatch.setattr(replay, "compile_fx", lambda graph, *_, **__: graph.forward)
    monkeypatch.setattr(replay, "_stays_on_device", lambda node: True)
    monkeypatch.setattr(replay.Replaying, "_has_room", lambda self: True)
    monkeypatch.setattr(replay.Engine, "compiled", lambda self, function: function)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", lambda tape, *_, **__: tape)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", contextlib.nullcontext)
