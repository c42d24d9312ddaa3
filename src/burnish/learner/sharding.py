"""Divide a policy's weights among ranks with FSDP2, from outside, one layer at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.batch import Episode, build_batch
from burnish.cluster.ranks import FOREVER, Cluster
from burnish.model import Hardware, ModelSource, Policy, nf4
from burnish.model.dropout import add_dropout
from burnish.model.experts.routed import route_experts
from burnish.model.loading import load_mapped, prepare
from burnish.model.sequence import SequenceGroup
from burnish.model.tower import tower_parameters
from burnish.recipe.parallel import Parallel

FILLER = Episode.from_response([0], [0])
"""What a rank with nothing to do passes over, so as to take part in every collective."""
_REDUCED = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Grid:
    """Ranks as copies of the weights by shards of a copy, and as groups that share a sequence."""

    settings: Parallel
    mesh: DeviceMesh
    sequence: SequenceGroup | None

    @classmethod
    def of(cls, settings: Parallel, cluster: Cluster, device: str) -> Self:
        place = cluster.place
        ranks = torch.arange(place.size)
        grid = ranks.view(-1, settings.sharers(place.per_host))
        groups = [_own_group(grid.T), _own_group(grid)]
        if len(grid) == 1:
            mesh = DeviceMesh.from_group(groups[1], device, mesh_dim_names=("shards",))
        else:
            mesh = DeviceMesh.from_group(groups, device, grid, mesh_dim_names=("copies", "shards"))
        if (size := settings.sequence) == 1:
            return cls(settings, mesh, None)
        return cls(
            settings, mesh, SequenceGroup(_own_group(ranks.view(-1, size)), place.rank % size, size)
        )

    @property
    def sharers(self) -> int:
        return self.mesh.shape[-1]

    def first_row(self, parameter: Tensor) -> int:
        """Where in the whole weight this rank's share begins."""
        rows = parameter.shape[0]
        return min(rows, self.mesh.get_local_rank("shards") * math.ceil(rows / self.sharers))


def load_sharded(
    source: ModelSource, hardware: Hardware, longest: int, seed: int, grid: Grid
) -> tuple[Policy, dict[str, Tensor]]:
    """Like `load_policy`. Trainable shards are fp32, so only weights that stay whole have masters.

    Quantised weights stay whole, and so does a vision tower, which each rank runs as often as it
    has images.
    """
    policy = load_mapped(source, hardware, seed)
    route_experts(policy, hardware.products)
    whole = {*tower_parameters(policy.stock)}
    whole |= {p for p in policy.parameters() if nf4.is_packed(p) or not p.numel()}
    masters = {
        name: parameter.detach().to(hardware.device, torch.float32, copy=True)
        for name, parameter in policy.named_parameters()
        if hardware.keeps_masters and parameter.requires_grad and parameter in whole
    }
    for parameter in (p for p in whole if not nf4.is_packed(p)):
        parameter.data = parameter.data.to(hardware.device, hardware.dtype, copy=True)
    for unit in (*_layers(policy), policy):
        _shard(unit, whole, hardware, grid)
    with torch.no_grad(), resharding(policy):
        # The root's first pass leaves its own weights whole, for the probe to run the parts.
        policy.eval()(build_batch([FILLER], hardware.device))
        prepare(policy, longest)
    add_dropout(policy, source.settings.dropout)
    return policy, masters


@contextmanager
def resharding(policy: Policy) -> Iterator[None]:
    """Without a backward pass, gathered weights would stay, and go stale at the next update."""
    try:
        yield
    finally:
        for module in policy.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def _layers(policy: Policy) -> list[nn.Module]:
    return [m for m in policy.text_model.modules() if isinstance(m, GradientCheckpointingLayer)]


def _shard(unit: nn.Module, whole: set[nn.Parameter], hardware: Hardware, grid: Grid) -> None:
    settings, exact = grid.settings, torch.promote_types(hardware.dtype, torch.float32)
    for parameter in (
        p for p in unit.parameters() if p not in whole and not isinstance(p, DTensor)
    ):
        rounded = parameter.data if hardware.keeps_masters else parameter.data.to(hardware.dtype)
        parameter.data = rounded.to(exact if parameter.requires_grad else hardware.dtype)
    on_gpu = hardware.device.type == "cuda"
    sharded: Any = fully_shard(
        unit,
        mesh=grid.mesh,
        reshard_after_forward=settings.shard != "gradients" and not isinstance(unit, Policy),
        mp_policy=MixedPrecisionPolicy(
            hardware.dtype, _REDUCED[settings.reduce_dtype], cast_forward_inputs=False
        ),
        offload_policy=CPUOffloadPolicy(on_gpu) if settings.cpu_offload else OffloadPolicy(),
        ignored_params=whole,
    )
    # Each token's weight is already its share of the whole update, so gradients are only added.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    if hasattr(sharded, "set_reduce_scatter_unused_params"):  # From torch 2.13.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)


def _own_group(rows: Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(rows.tolist(), FOREVER)[0]
