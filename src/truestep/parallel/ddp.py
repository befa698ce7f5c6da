"""Data parallelism: every rank holds the whole model, and gradients are summed in buckets.

This calls `all_reduce` itself instead of wrapping the model in `DistributedDataParallel`, which
reorders its buckets after the first step, so that a resumed run rounds differently, and which
needs two more collectives a step to learn the count and which parameters were used.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.distributed.group import Group
from truestep.distributed.init import split
from truestep.errors import TrainingError, UsageError
from truestep.parallel.base import Engine

_BUCKET_BYTES = 25 * 2**20


class DataParallel(Engine):
    def place(self, model: nn.Module) -> nn.Module:
        self.data = self.world
        model = super().place(model)
        replicate(model, self.data)
        self._reducer = Reducer(model, self.data)
        return model

    def describe(self) -> str:
        return f"DDP on {self.world.size} {self.device.type} ranks"

    def before_pass(self, last: bool) -> None:
        self._reducer.arm(last)

    def synchronise(self, totals: Tensor) -> Tensor:
        return self._reducer.finish(totals)


def replicate(model: nn.Module, replicas: Group) -> None:
    """Give every replica the first one's weights."""
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    shapes = replicas.all_gather_object(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    )
    for rank, theirs in enumerate(shapes):
        if difference := set(theirs.items()) ^ set(shapes[0].items()):
            name = min(difference)[0]
            raise UsageError(f"Rank {rank}'s model differs from rank 0's at {name}.")
    dense = [tensors[name].detach() for name in shapes[0] if not tensors[name].is_sparse]
    dist._broadcast_coalesced(replicas.process_group, dense, _BUCKET_BYTES, 0)  # type: ignore[arg-type]


class _Bucket:
    """Gradients side by side in one tensor, with room behind them for `spare` more numbers."""

    def __init__(self, parameters: list[Tensor], like: Tensor, spare: int = 0) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.spare: Tensor
        self.flat = like.new_zeros(sum(sizes) + spare)
        *parts, self.spare = self.flat.split([*sizes, spare])
        # Fused optimizers need a gradient to have its parameter's memory layout.
        self.views = [
            part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for part, p in zip(parts, parameters, strict=True)
        ]
        self.ready = 0

    def fill(self) -> list[Tensor]:
        """Move the gradients in. Returns the parameters that had none."""
        targets, sources, unused = [], [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
                unused.append(parameter)
            else:
                targets.append(view)
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
            parameter.grad = view
        if targets:
            torch._foreach_copy_(targets, sources)
        return unused


class Reducer:
    """Sums gradients over replicas. Full buckets leave during the last backward pass.

    The last bucket also carries the step's totals and a mark for each parameter that this rank
    did not use, so a small model's whole step is one collective.
    """

    def __init__(self, model: nn.Module, replicas: Group, channel: Group | None = None) -> None:
        """Replicas that are not the whole world must bring a second `channel` between them."""
        self._replicas, self._channel = replicas, channel
        held = ((name, p) for name, p in model.named_parameters() if not p.is_meta)
        self._names: dict[Tensor, str] = {p: name for name, p in held}
        embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = list(dict.fromkeys(m.weight for m in embeddings if m.sparse))
        self._trainable: list[bool] = []
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)
        self._early: list[_Bucket] = []
        self._last: _Bucket | None = None
        self._group = replicas.process_group
        self._armed = False
        self._sent: list[Any] = []
        self._unused: list[Tensor] = []

    def arm(self, last: bool) -> None:
        trainable = [parameter.requires_grad for parameter in self._names]
        if trainable != self._trainable:  # the first step, or a callback froze or thawed some
            self._trainable = trainable
            self._plan()
        self._armed = last

    def finish(self, totals: Tensor) -> Tensor:
        self._armed = False
        for bucket in self._early[len(self._sent) :]:
            self._send(bucket)
        marks = len(self._dense)
        if self._last is None or len(self._last.spare) != marks + len(totals):
            self._last = _Bucket(self._rest, totals.to(self._rest_dtype), marks + len(totals))
        unused, spare = {*self._unused, *self._last.fill()}, self._last.spare
        spare[marks:] = totals
        spare[:marks] = torch.tensor([p in unused for p in self._dense]) if unused else 0
        dist.all_reduce(self._last.flat, group=self._group)
        for work in self._sent:
            work.wait()
        if unused:  # a parameter that no rank used has no gradient, as on one process
            for parameter, ranks in zip(self._dense, spare[:marks].tolist(), strict=True):
                if ranks == self._replicas.size:
                    parameter.grad = None
        for bucket in self._early:
            bucket.ready = 0
        self._sent, self._unused = [], []
        self._sum_sparse()
        return spare[marks:].clone()

    def _plan(self) -> None:
        """Fill buckets in reverse, which is roughly the order of the backward pass."""
        sparse = set(self._sparse)
        self._dense = [p for p in reversed(self._names) if p.requires_grad and p not in sparse]
        groups: list[list[Tensor]] = []
        room = 0
        for parameter in self._dense:
            if room <= 0 or groups[-1][0].dtype != parameter.dtype:
                groups.append([])
                room = _BUCKET_BYTES
            groups[-1].append(parameter)
            room -= parameter.nbytes
        holds_totals = groups and groups[-1][0].dtype in (torch.float32, torch.float64)
        self._rest = groups.pop() if holds_totals else []
        self._rest_dtype = self._rest[0].dtype if self._rest else torch.float32
        self._last = None
        self._early = [_Bucket(group, group[0].detach()) for group in groups]
        self._group = self._replicas.process_group
        _remove(self._hooks)
        if self._early:
            # A channel of their own keeps buckets in order with a loss's own collectives.
            everyone = [list(range(self._replicas.size))]
            self._group = (
                self._channel or split(self._replicas, everyone, "buckets")
            ).process_group
        for index, group in enumerate(groups):
            hook = functools.partial(_on_gradient, weakref.ref(self), index)
            self._hooks += [p.register_post_accumulate_grad_hook(hook) for p in group]

    def _ready(self, index: int, parameter: Tensor) -> None:
        if not self._armed:
            return
        if index < len(self._sent):
            raise TrainingError(
                f"{self._names[parameter]} got a gradient after its bucket was sent. Do not call "
                "backward() in the loss, and checkpoint activations with use_reentrant=False."
            )
        self._early[index].ready += 1
        for bucket in self._early[len(self._sent) :]:
            if bucket.ready < len(bucket.parameters):
                break
            self._send(bucket)

    def _send(self, bucket: _Bucket) -> None:
        self._unused += bucket.fill()
        self._sent.append(dist.all_reduce(bucket.flat, group=self._group, async_op=True))

    def _sum_sparse(self) -> None:
        for parameter in self._sparse:
            if parameter.requires_grad:
                own = None if parameter.grad is None else parameter.grad.cpu()
                if used := [
                    each for each in self._replicas.all_gather_object(own) if each is not None
                ]:
                    parameter.grad = functools.reduce(torch.add, used).to(parameter.device)


def _on_gradient(reducer: "weakref.ref[Reducer]", index: int, parameter: Tensor) -> None:
    if (alive := reducer()) is not None:
        alive._ready(index, parameter)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()
