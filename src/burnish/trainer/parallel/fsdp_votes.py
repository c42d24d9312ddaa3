"""Make FSDP vote before its collectives, so that all leave a pass if one runs out of memory."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)

from burnish.distributed.votes import vote


def add_votes(unit: FSDPModule, mesh: DeviceMesh) -> None:
    unit.set_custom_all_gather(_AllGather())
    unit.set_custom_reduce_scatter(_ReduceScatter(mesh))


class _AllGather(DefaultAllGather):
    def __call__(self, *tensors: Any, **options: Any) -> Any:
        vote(options["group"])
        return super().__call__(*tensors, **options)


class _ReduceScatter(DefaultReduceScatter):
    """It also votes for the replicas' all-reduce that may follow, which FSDP has no hook before."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._replicas = mesh.get_group(0) if mesh.ndim > 1 else None
        self._is_skipped = mesh.shape[-1] == 1

    def allocate(self, *size: Any, **options: Any) -> Tensor:
        buffer = super().allocate(*size, **options)
        if self._is_skipped and self._replicas:
            torch.empty_like(buffer)  # FSDP will need this much more, and finds it cached.
            vote(self._replicas)
        return buffer

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        vote(options["group"])
        work = super().__call__(*tensors, **options)
        if self._replicas:
            vote(self._replicas)
        return work
