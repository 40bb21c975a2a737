"""FSDP2: each process holds parts of `DTensor`s, on a grid of replicas, shards and tensor parts."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement

from surefoot.engines.plain import Engine, total_norm
from surefoot.errors import SurefootError
from surefoot.group import Group, Topology

_AXES = ("replicas", "shards", "tensor")


class FSDP2(Engine):
    """A `DTensor` says where its parts are, so the entries are saved as they stand."""

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        self._counts: dict[tuple[int, tuple[Placement, ...]], tuple[DeviceMesh, bool]] = {}

    def norm(self, gradients: Iterable[Tensor], norm_type: float) -> Tensor:
        mine = [each for each in local(filter(self._holds_first_copy, gradients)) if each.numel()]
        return self._norm_of_shares(total_norm(mine, norm_type), norm_type, torch.float64)

    def _holds_first_copy(self, tensor: Tensor) -> bool:
        """Whether no lower rank holds the same part, so that a norm counts each element once."""
        if not isinstance(tensor, DTensor):
            return self.topology.writes
        mesh, placements = tensor.device_mesh, tensor.placements
        if (key := (id(mesh), placements)) not in self._counts:
            places = zip(placements, mesh.get_coordinate() or (), strict=True)
            # A mesh that leaves the first process out is a copy of the one that has it.
            first = 0 in mesh.mesh and not any(at for each, at in places if each.is_replicate())
            self._counts[key] = mesh, first  # holding the mesh keeps its id in use
        return self._counts[key][1]


def local(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each.to_local() if isinstance(each, DTensor) else each for each in tensors]


@dataclass(frozen=True)
class Layout:
    """Neighbouring ranks form a tensor-parallel group, which talks most and should share a node."""

    replicas: int
    shards: int
    tensor: int

    @classmethod
    def of(cls, processes: int, replicas: int, tensor: int) -> "Layout":
        shards, rest = divmod(processes, replicas * tensor)
        if rest:
            raise SurefootError(
                f"fsdp with replicas={replicas} and tensor={tensor} needs a multiple of "
                f"{replicas * tensor} processes, and this job has {processes}. "
                "Start more, or lower replicas or tensor."
            )
        return cls(replicas, shards, tensor)

    def topology(self, world: Group) -> Topology:
        """Tensor-parallel processes see the same samples."""
        ranks = torch.arange(world.size, device="cpu")
        batch = world.split(ranks.view(-1, self.tensor).T.tolist())
        return Topology(world, batch, world.split(ranks.view(self.replicas, -1).T.tolist()))

    def meshes(self, world: Group, device: torch.device) -> tuple[DeviceMesh, DeviceMesh | None]:
        """The mesh for `fully_shard`, and the one for tensor parallelism if there is any."""
        if self.shards == world.size:
            return DeviceMesh.from_group(dist.group.WORLD, device.type), None  # type: ignore[arg-type]
        shape = (self.replicas, self.shards, self.tensor)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=_AXES)
        for handle in mesh.get_all_groups():
            world.watch(handle)
        data = mesh["replicas", "shards"] if self.replicas > 1 else mesh["shards"]
        return data, mesh["tensor"] if self.tensor > 1 else None


def is_split(tensor: Tensor) -> bool:
    """Whether tensor-parallel processes hold different parts of it."""
    if not isinstance(tensor, DTensor) or "tensor" not in (tensor.device_mesh.mesh_dim_names or ()):
        return False
    return not tensor.placements[-1].is_replicate()
