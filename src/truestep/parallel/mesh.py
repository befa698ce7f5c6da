"""The ranks as a grid: replicas by shards by tensor parts. A tensor group is adjacent ranks."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from truestep.distributed.group import Group
from truestep.distributed.init import split


class Mesh:
    def __init__(self, world: Group, replicas: int, tensor: int, device: torch.device) -> None:
        grid = torch.arange(world.size, device="cpu").view(replicas, -1, tensor)
        self.shards = grid.shape[1]
        self.data = split(world, grid.flatten(0, 1).T.tolist())
        """The ranks that hold the same tensor part, and so see different samples."""
        # FSDP needs its axis even where that has one rank, to sum over replicas.
        needed = {"replica": replicas > 1, "shard": self.data.size > 1 or tensor == 1}
        needed["tensor"] = tensor > 1
        self._axes = {
            name: split(world, grid.movedim(axis, -1).flatten(0, 1).tolist())
            for axis, name in enumerate(needed)
            if needed[name]
        }
        self.tensor = self._axes.get("tensor", Group())
        groups = [
            ranks.process_group for ranks in self._axes.values() if ranks.process_group is not None
        ]
        grid = grid.view([ranks.size for ranks in self._axes.values()])
        self._mesh = DeviceMesh.from_group(
            groups, device.type, grid, mesh_dim_names=tuple(self._axes)
        )

    @property
    def for_tensor_parts(self) -> DeviceMesh:
        return self._mesh["tensor"]

    @property
    def for_sharding(self) -> DeviceMesh:
        return self._mesh[tuple(name for name in self._axes if name != "tensor")]

    def is_first_holder(self, weight: Tensor) -> bool:
        """Whether no lower rank holds the same elements of it as this one does."""
        cut = cut_along(weight)
        return all(name in cut or ranks.rank == 0 for name, ranks in self._axes.items())


def cut_along(weight: Tensor) -> set[str]:
    """The axes along which ranks hold different elements of it."""
    if not isinstance(weight, DTensor):
        return set()
    axes = zip(weight.device_mesh.mesh_dim_names or (), weight.placements, strict=True)
    return {name for name, placement in axes if not placement.is_replicate()}
