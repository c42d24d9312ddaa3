"""The device meshes: which ranks shard the weights, split the experts and share a sequence."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from burnish.batch import Episode
from burnish.config.parallel import ParallelConfig
from burnish.distributed.cluster import COLLECTIVE_TIMEOUT, Cluster
from burnish.models.attention.ulysses import SequenceGroup

DUMMY_EPISODE = Episode([0, 0])
"""A rank with no data runs this, so that it takes part in every collective."""


@dataclass(frozen=True)
class ParallelDims:
    settings: ParallelConfig
    mesh: DeviceMesh
    sequence: SequenceGroup | None
    experts: DeviceMesh | None = None
    """The same ranks as replicas, shards of one rank's experts, and holders of other experts."""

    @classmethod
    def of(cls, settings: ParallelConfig, cluster: Cluster, device: str) -> Self:
        place = cluster.place
        ranks, degree = torch.arange(place.size), settings.shard_degree(place.per_node)
        if degree == place.size:
            mesh = _mesh(ranks, device, "shards")
        else:
            mesh = _mesh(ranks.view(-1, degree), device, "replicas", "shards")
        sequence = experts = None
        if (size := settings.sequence) > 1:
            sequence = SequenceGroup(_local_group(ranks.view(-1, size)), place.rank % size, size)
        if (size := int(settings.expert)) > 1:
            grid = ranks.view(-1, settings.expert_shards(place.per_node), size)
            experts = _mesh(grid, device, "replicas", "shards", "experts")
        return cls(settings, mesh, sequence, experts)

    @property
    def shard_degree(self) -> int:
        return self.mesh.shape[-1]

    @property
    def shards_weights(self) -> bool:
        """Whether the weights outside the experts are sharded, and not only their state."""
        return self.shard_degree > 1 and self.settings.shard != "optimizer"

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """All of this rank's groups."""
        meshes = [self.mesh, self.experts] if self.experts else [self.mesh]
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        return [*groups, self.sequence.group] if self.sequence else groups

    def first_row(self, rows: int) -> int:
        """Return where this rank's shard of so many rows begins."""
        return min(rows, self.mesh.get_local_rank("shards") * math.ceil(rows / self.shard_degree))

    def first_expert(self, experts: int) -> int:
        """Return where this rank's shard of a layer's experts begins."""
        assert self.experts is not None
        _, shards, holders = self.experts.shape
        holder, shard = map(self.experts.get_local_rank, ("experts", "shards"))
        return (holder * shards + shard) * experts // (holders * shards)

    def updated_part(self, weight: Tensor) -> Tensor:
        """Return the rows of a whole weight that this rank's optimizer updates."""
        if self.settings.shard != "optimizer" or not weight.ndim:
            return weight
        return weight[self.first_row(len(weight)) :][: math.ceil(len(weight) / self.shard_degree)]


def _mesh(grid: Tensor, device: str, *names: str) -> DeviceMesh:
    """torch would give the groups that it makes itself a time-out of its own."""
    groups = [_local_group(grid.movedim(n, -1).reshape(-1, s)) for n, s in enumerate(grid.shape)]
    return DeviceMesh.from_group(groups, device, grid, mesh_dim_names=names)


def _local_group(rows: Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(rows.tolist(), COLLECTIVE_TIMEOUT)[0]
