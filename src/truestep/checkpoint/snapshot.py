"""The one copy that training waits for: state goes into host buffers laid out as its files are."""

import mmap
import weakref
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from truestep.checkpoint.exchange import together
from truestep.checkpoint.frozen import FrozenWatch
from truestep.checkpoint.manifest import WEIGHT_SECTIONS, File
from truestep.checkpoint.plan import FileKind, Form, Holdings, Plan, Span, Spec, agree, file_key
from truestep.checkpoint.serialization import Flattened, Leaf
from truestep.checkpoint.tensor_file import DTYPE_NAMES, DTYPES, Slot, box_key, lay_out
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards

Boxes = dict[Span, Tensor]


class Image:
    """A safetensors file in memory, with a view for each of its tensors."""

    def __init__(self, key: str, slots: list[Slot], pinned: bool) -> None:
        self.key, self.slots = key, slots
        self.header, starts = lay_out(slots)
        memory = _allocate(sum(slot.nbytes for slot in slots), pinned)
        self.data = memory.data
        flat = torch.from_numpy(memory)
        self.views = [
            flat[starts[slot.key] :][: slot.nbytes].view(slot.dtype).view(slot.shape)
            for slot in slots
        ]

    def describe(self) -> File:
        """Hash the content, which also names the file. Other threads run meanwhile."""
        digest = xxhash.xxh3_64(self.header)
        digest.update(self.data)
        name = f"{self.key}-{digest.hexdigest()}.safetensors"
        return File(name, len(self.header) + len(self.data), digest.hexdigest())


@dataclass
class Snapshot:
    """All that the writer needs. Nothing in it changes when training goes on."""

    state: dict[str, Any]
    plan: Plan
    images: list[Image]
    in_flight: list[tuple["torch.cuda.Event", list[Tensor]]]
    """Copies that a GPU has yet to finish, with their sources, which must live as long."""

    def wait(self) -> None:
        for event, _ in self.in_flight:
            event.synchronize()
        self.in_flight = []


class Camera:
    """Takes snapshots, with the same plan and buffers for as long as the state keeps its form."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._holdings: Holdings | None = None
        self._plan = Plan()
        self._slots: dict[FileKind, list[Slot]] = {}
        self._images: dict[FileKind, Image] = {}
        self._watch = FrozenWatch()
        self._frozen_taken: list[Slot] | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._fences: list[tuple[torch.device, torch.cuda.Event]] = []

    def take(self, tree: Mapping[str, Any], frozen: Set[str]) -> Snapshot:
        """Collective. The last snapshot must have been written."""
        flat = together(self._world, lambda: Flattened(tree))
        boxes = {name: _boxes(leaf) for name, leaf in flat.leaves.items()}
        candidates = {
            name: list(boxes[name].values())
            for name, leaf in flat.leaves.items()
            if leaf.path[0] == "model" and leaf.path[-1] in frozen
        }
        self._update_plan(_holdings(flat.leaves, boxes, self._watch.unchanged(candidates)))

        groups = set(self._plan.share)
        if self._slots.get("frozen") == self._frozen_taken:
            groups.discard("frozen")
        self._frozen_taken = self._slots.get("frozen")
        images = []
        copies: list[tuple[Tensor, Tensor, bool]] = []
        for group in sorted(groups):
            share = self._plan.share[group]
            sources = [boxes[name][span] for name, span in share]
            images.append(self._image(group, sources))
            steady = (flat.leaves[name].steady for name, _ in share)
            copies += zip(images[-1].views, sources, steady, strict=True)
        return Snapshot(flat.state, self._plan, images, self._copy(copies))

    def wait_for_staging(self) -> None:
        """Make the GPU finish copying before its next work. The host does not wait."""
        while self._fences:
            device, event = self._fences.pop()
            torch.cuda.current_stream(device).wait_event(event)

    def retake_frozen(self) -> None:
        self._frozen_taken = None

    def _update_plan(self, holdings: Holdings) -> None:
        if not self._world.all_reduce_ints([holdings != self._holdings])[0]:
            return
        plan = agree(self._world, holdings)
        self._holdings, self._plan = holdings, plan
        self._slots = {
            group: [_slot(name, span, holdings.specs[name]) for name, span in share]
            for group, share in plan.share.items()
        }
        self._images = {g: i for g, i in self._images.items() if i.slots == self._slots.get(g)}

    def _image(self, group: FileKind, sources: list[Tensor]) -> Image:
        if group in self._images:
            return self._images[group]
        key = file_key(group, self._world.rank)
        if group == "frozen":  # Needed once, so neither pinned nor kept.
            return Image(key, self._slots[group], pinned=False)
        pinned = any(source.is_cuda for source in sources)
        return self._images.setdefault(group, Image(key, self._slots[group], pinned))

    @torch.no_grad()
    def _copy(
        self, copies: list[tuple[Tensor, Tensor, bool]]
    ) -> list[tuple["torch.cuda.Event", list[Tensor]]]:
        later: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for view, source, steady in copies:
            if not source.is_cuda:
                view.copy_(source)
                continue
            deferred = later.setdefault(source.device, [])
            if steady:
                deferred.append((view, source))
            else:  # A forward pass may change it, so its copy is queued ahead of that.
                view.copy_(source, non_blocking=True)
        return [self._copy_beside(device, pairs) for device, pairs in later.items()]

    def _copy_beside(
        self, device: torch.device, pairs: list[tuple[Tensor, Tensor]]
    ) -> tuple["torch.cuda.Event", list[Tensor]]:
        """Copy on a side stream, while the next forward and backward passes run."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream = self._streams[device]
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for view, source in pairs:
                view.copy_(source, non_blocking=True)
        event = stream.record_event(torch.cuda.Event(blocking=True))
        self._fences.append((device, event))
        return event, [source for _, source in pairs]


def _boxes(leaf: Leaf) -> Boxes:
    return {
        (at, tuple(box.shape)): box for at, box in LocalShards.of(leaf.value).shards if box.numel()
    }


def _slot(name: str, span: Span, spec: Spec) -> Slot:
    return Slot(box_key(name, *span, spec.shape), DTYPES[spec.dtype], span[1])


def _holdings(leaves: dict[str, Leaf], boxes: dict[str, Boxes], frozen: Set[str]) -> Holdings:
    specs, form_of = {}, {}
    forms: dict[Form, int] = {}
    for name, (value, path, steady) in leaves.items():
        group: FileKind = "weights" if path[0] in WEIGHT_SECTIONS else "state"
        dtype, shape = DTYPE_NAMES[value.dtype], tuple(value.shape)
        specs[name] = Spec("frozen" if name in frozen else group, dtype, shape, steady)
        if boxes[name]:
            form_of[name] = forms.setdefault(Form(dtype, shape, tuple(boxes[name])), len(forms))
    return Holdings(specs, form_of, list(forms))


def _allocate(size: int, pinned: bool) -> "np.ndarray[Any, Any]":
    """Whole pages, pinned in place: torch's pinned allocator rounds up to a power of two."""
    page = mmap.PAGESIZE
    block = np.empty(size + 2 * page, np.uint8)
    memory = block[-block.ctypes.data % page :][:size]
    if pinned:
        runtime, address = torch.cuda.cudart(), memory.ctypes.data
        torch.cuda.check_error(runtime.cudaHostRegister(address, size, 0))
        weakref.finalize(block, runtime.cudaHostUnregister, address).atexit = False
    return memory
