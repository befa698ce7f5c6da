"""What passes between neighbouring stages: values forwards, and their gradients back.

A receiver must know shapes in advance, and they may change with every micro-batch. So a
description goes ahead of the tensors, on the host, unless it is the same as the last one.
"""

import io
import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.distributed.group import Group


class Parcel(NamedTuple):
    """Tensors that have been sent, or filled, once `operations` have finished."""

    tensors: list[Tensor]
    operations: list[dist.P2POp]
    outline: bytes = b""
    """The values that they are part of."""


class Link:
    def __init__(self, stages: Group, device: torch.device) -> None:
        self._stages, self._device = stages, device
        self._previous, self._next = stages.rank - 1, stages.rank + 1
        # gloo sends from the host's memory alone.
        self._wire = (
            torch.device("cpu") if dist.get_backend(stages.process_group) == "gloo" else device
        )
        self._last_sent = self._last_received = b""
        self._under_way: list[Any] = []
        # NCCL needs all of a group's ranks in its first operation.
        dist.all_reduce(torch.zeros(1, device=self._wire), group=stages.process_group)

    def send(self, values: Any) -> Parcel:
        outline, tensors = _take_apart(values)
        forms = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors]
        description = pickle.dumps((outline, forms))
        news = b"" if description == self._last_sent else description
        self._last_sent = description
        self._tell(torch.tensor([len(news)], device="cpu"))
        if news:
            self._tell(torch.frombuffer(bytearray(news), dtype=torch.uint8))
        return Parcel(tensors, self._sends(tensors, self._next))

    def expect(self) -> Parcel:
        """Wait for the next values' description, and make room for them."""
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        self._hear(size)
        if size:
            news = bytearray(int(size))
            self._hear(torch.frombuffer(news, dtype=torch.uint8))
            self._last_received = bytes(news)
        outline, forms = pickle.loads(self._last_received)
        tensors = [
            torch.empty(shape, dtype=dtype, device=self._wire, requires_grad=learns)
            for shape, dtype, learns in forms
        ]
        return Parcel(tensors, self._receives(tensors, self._previous), outline)

    def unpack(self, parcel: Parcel) -> Any:
        """The values, as copies, since a layer may work in place."""
        copies = [tensor.to(self._device, copy=True) for tensor in parcel.tensors]
        reader = _Reader(io.BytesIO(parcel.outline))
        reader.tensors = copies
        return reader.load()

    def send_gradients(self, parcel: Parcel) -> list[dist.P2POp]:
        learning = (tensor for tensor in parcel.tensors if tensor.requires_grad)
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in learning]
        return self._sends(gradients, self._previous)

    def expect_gradients(self, outputs: list[Tensor]) -> Parcel:
        tensors = [torch.empty(x.shape, dtype=x.dtype, device=self._wire) for x in outputs]
        return Parcel(tensors, self._receives(tensors, self._next))

    def finish(self, operations: list[dist.P2POp]) -> None:
        """Carry out operations, and wait for them and for all descriptions."""
        self._under_way += dist.batch_isend_irecv(operations) if operations else []
        while self._under_way:
            self._under_way.pop().wait()

    def _sends(self, tensors: list[Tensor], stage: int) -> list[dist.P2POp]:
        dense = (tensor.detach().to(self._wire).contiguous() for tensor in tensors)
        return [
            dist.P2POp(dist.isend, x, group=self._stages.process_group, group_peer=stage)
            for x in dense
        ]

    def _receives(self, tensors: list[Tensor], stage: int) -> list[dist.P2POp]:
        bare = map(Tensor.detach, tensors)
        return [
            dist.P2POp(dist.irecv, x, group=self._stages.process_group, group_peer=stage)
            for x in bare
        ]

    def _tell(self, message: Tensor) -> None:
        work = dist.isend(message, group=self._stages.cpu_group, group_dst=self._next)
        self._under_way.append(work)

    def _hear(self, message: Tensor) -> None:
        dist.recv(message, group=self._stages.cpu_group, group_src=self._previous)


def _take_apart(values: Any) -> tuple[bytes, list[Tensor]]:
    """An outline of any values, with a number in place of each tensor, and those tensors."""
    writer = _Writer(outline := io.BytesIO())
    writer.numbers = {}
    writer.dump(values)
    return outline.getvalue(), list(writer.numbers)


class _Writer(pickle.Pickler):
    numbers: dict[Tensor, int]

    def persistent_id(self, obj: Any) -> int | None:
        return self.numbers.setdefault(obj, len(self.numbers)) if isinstance(obj, Tensor) else None


class _Reader(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, pid: int) -> Tensor:
        return self.tensors[pid]
