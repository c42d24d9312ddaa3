"""The worker whose weights FSDP2 shards, with their gradients and state: all, or the experts'."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from burnish.distributed.cluster import Cluster
from burnish.models import Policy
from burnish.trainer.config import TrainerConfig
from burnish.trainer.offload import Offloader
from burnish.trainer.optimizer import to_local
from burnish.trainer.parallel.ddp import DdpWorker, DistributedGradients
from burnish.trainer.parallel.dims import ParallelDims
from burnish.trainer.parallel.fsdp_loading import load_sharded, resharding
from burnish.trainer.results import ForwardBackwardResult
from burnish.trainer.worker import LossCall
from burnish.utils.errors import BurnishError


class FsdpWorker(DdpWorker):
    gradients: DistributedGradients

    def __init__(
        self, config: TrainerConfig, offloader: Offloader, cluster: Cluster, dims: ParallelDims
    ) -> None:
        load = partial(load_sharded, dims=dims, samples_locally=config.samples_locally)
        super().__init__(config, offloader, cluster, dims, load)

    @contextmanager
    def swap_weights(self, weights: Mapping[str, Tensor]) -> Iterator[Policy]:
        shards = {name: weight for name, weight in weights.items() if name in self._in_fsdp}
        whole = {name: weight for name, weight in weights.items() if name not in shards}
        with super().swap_weights(whole), self._swap_shards(shards), resharding(self.policy):
            yield self.policy

    @cached_property
    def _in_fsdp(self) -> Mapping[str, DTensor]:
        parameters: Mapping[str, Tensor] = self.optimizer.parameters
        return {name: p for name, p in parameters.items() if isinstance(p, DTensor)}

    @cached_property
    def _shard_starts(self) -> Mapping[str, int]:
        return self._starts_in_fsdp()

    def _starts_in_fsdp(self) -> dict[str, int]:
        starts = {}
        for name, weight in self._in_fsdp.items():
            first_row = self._dims.first_expert if _is_split(weight) else self._dims.first_row
            starts[name] = first_row(len(weight)) * math.prod(weight.shape[1:])
        return starts

    def _shard_degree(self, name: str) -> int:
        if self._dims.experts and _is_split(self.optimizer.parameters[name]):
            return math.prod(self._dims.experts.shape[1:])
        return super()._shard_degree(name)

    def _full_weight(self, name: str, master: bool) -> Tensor:
        weight = super()._full_weight(name, master)
        return _gathered(weight) if isinstance(weight, DTensor) else weight

    @property
    def _survives_failed_pass(self) -> bool:
        """FSDP can forget half a pass from torch 2.13 on."""
        return not isinstance(self.policy, FSDPModule) or hasattr(self.policy, "reset_iter_state")

    def _add_gradient(self, call: LossCall, scale: float) -> ForwardBackwardResult:
        self._passes_left = len(self._rounds(call.episodes))
        root: Any = self.policy
        try:
            return super()._add_gradient(call, scale)
        except BurnishError:
            for name in self._in_fsdp:  # A gathered weight would keep its part of a gradient.
                root.get_parameter(name).grad = None
            if hasattr(root, "reset_iter_state"):  # From torch 2.13.
                root.reset_iter_state()  # It holds sums that the other replicas have yet to get.
            raise

    def _backward(self, loss: Tensor) -> None:
        """The replicas of a hybrid layout add up their gradients once, in a call's last pass."""
        self._passes_left -= 1
        if isinstance(self.policy, FSDPModule):
            self.policy.set_requires_all_reduce(self._passes_left == 0)
        loss.backward()

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        for parameter in self._in_fsdp.values():
            parameter.grad = None

    def _with_gradients(self, update: Callable[[], float]) -> float:
        for name, parameter in self._in_fsdp.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self.gradients.by_name[name], parameter.grad = to_local(gradient), None
        norm = update()
        self.gradients.drop_shards()  # Sampling can use their memory.
        return norm


def _gathered(weight: DTensor) -> Tensor:
    """torch warns when it gathers over two dimensions of a mesh, so they are taken in turn."""
    mesh = weight.device_mesh
    if _is_split(weight) and mesh.ndim > 1:
        held = DTensor.from_local(weight.to_local(), mesh["shards"], [Shard(0)]).full_tensor()
        weight = DTensor.from_local(held, mesh["experts"], [Shard(0)])
    return weight.full_tensor()


def _is_split(weight: Tensor) -> bool:
    """Say whether it is a layer's experts, of which each rank holds some."""
    return isinstance(weight, DTensor) and "experts" in (weight.device_mesh.mesh_dim_names or ())
