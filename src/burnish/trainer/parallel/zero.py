"""The worker whose state DeepSpeed's ZeRO shards. A shard is a range of a flattened weight."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.batch import Batch, Episode
from burnish.distributed.cluster import Cluster
from burnish.models import ModelSpec, Policy, PolicyOutput
from burnish.models.lazy_load import take_values
from burnish.models.lm_head import TokenLoss
from burnish.models.saved_weights import whole_shape
from burnish.trainer.config import TrainerConfig
from burnish.trainer.offload import Offloadable, Offloader
from burnish.trainer.optimizer import to_local
from burnish.trainer.parallel.ddp import DdpWorker, DistributedGradients
from burnish.trainer.parallel.dims import ParallelDims
from burnish.trainer.parallel.zero_engine import ZeroEngine
from burnish.trainer.parallel.zero_loading import load_for_zero, root_of


class ZeroWorker(DdpWorker):
    gradients: DistributedGradients

    def __init__(
        self, config: TrainerConfig, offloader: Offloader, cluster: Cluster, dims: ParallelDims
    ) -> None:
        os.environ["LOCAL_RANK"] = str(cluster.place.local_rank)  # For DeepSpeed. Slurm sets none.
        self._stage, self._is_mid_update = config.parallel.stage, False
        load = partial(
            load_for_zero, settings=config.parallel, samples_locally=config.samples_locally
        )
        super().__init__(config, offloader, cluster, dims, load)
        head = self.policy.hf_model.get_output_embeddings()
        self._trains_head = head is not None and any(p.requires_grad for p in head.parameters())

    @contextmanager
    def swap_weights(self, weights: Mapping[str, Tensor]) -> Iterator[Policy]:
        self._engine.release()
        with self._swap_shards(weights) if self._stage == 3 else super().swap_weights(weights):
            try:
                yield self.policy
            finally:
                self._engine.release()

    @property
    def _shard_starts(self) -> Mapping[str, int]:
        return self._starts

    def _shard(
        self, masters: Mapping[str, Tensor]
    ) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        root = root_of(self.policy, self._stage)
        self._engine = ZeroEngine(root, self.config.parallel, self.config.hardware)
        self._starts: dict[str, int] = {}
        sharded, shards = set(root.parameters()), {}
        for name, parameter in self.policy.named_parameters():
            if parameter.requires_grad and parameter in sharded:
                self._starts[name], shards[name] = start, shard = self._engine.shard_of(parameter)
                if name in masters:  # ZeRO made its masters from the rounded weights.
                    shard.copy_(take_values(masters[name]).flatten()[start:][: len(shard)])
        return {name: m for name, m in masters.items() if name not in shards}, shards

    def _full_weight(self, name: str, master: bool) -> Tensor:
        parameter = self.policy.get_parameter(name)
        if name in self._starts and master:
            return self._join_shards(name, self.optimizer.shard(name))
        if not hasattr(parameter, "ds_tensor"):
            return super()._full_weight(name, master)
        shard, shape = to_local(parameter), whole_shape(parameter)
        dist.all_gather(list(shards := shard.new_empty(self._dims.shard_degree, len(shard))), shard)
        return shards.flatten()[: shape.numel()].view(shape)

    def _join_shards(self, name: str, shard: Tensor) -> Tensor:
        """Return the full tensor of every rank's fp32 shard. Shards may be uneven or empty."""
        shape = whole_shape(self.optimizer.parameters[name])
        full = torch.zeros(shape, dtype=shard.dtype, device=self._device)
        full.view(-1)[self._starts[name] :][: len(shard)] = shard
        dist.all_reduce(full.view(-1).view(torch.int32))  # As integers, so that no bit changes.
        return full

    def _load_shard(self, name: str, full: Tensor) -> None:
        super()._load_shard(name, full)
        if name in self._starts:
            values = self.optimizer.shard(name) if self._stage == 3 else full.flatten()
            to_local(self.optimizer.parameters[name]).view(-1)[: len(values)] = values

    def _copy_weights(self, checkpoint: ModelSpec) -> None:
        self._engine.release()
        super()._copy_weights(checkpoint)

    def _offloadable(self) -> Offloadable:
        held, optimizer = super()._offloadable(), self.optimizer
        # In fp32, stage 3 takes the weights' shards themselves for masters.
        pairs = ((optimizer.shard(n), to_local(optimizer.parameters[n])) for n in self._starts)
        masters = (master for master, weight in pairs if _address(master) != _address(weight))
        copies = (getattr(p, "ds_secondary_tensor", None) for p in self.policy.parameters())
        return {
            "weights": [*held["weights"], *(copy for copy in copies if copy is not None)],
            "reference": held["reference"],
            "optimizer": [*held["optimizer"], *masters],
        }

    def _rounds(self, episodes: Sequence[Episode]) -> list[list[list[Episode]]]:
        """DeepSpeed cannot step without a backward pass, so there is always a round."""
        return super()._rounds(episodes) or [[[]] * self.cluster.place.size]

    def _forward(
        self, batch: Batch, temperature: float, loss: TokenLoss | None, entropy: bool
    ) -> PolicyOutput:
        # ZeRO takes a weight's gradient once in a pass, not once for each chunk of the head.
        return self._engine.forward(
            batch, temperature, None if self._trains_head else loss, entropy
        )

    def _backward(self, loss: Tensor) -> None:
        with self.cluster.all_or_none():  # DeepSpeed has no way back from half a backward pass.
            self._is_mid_update = True
            self._engine.backward(loss)

    @property
    def _survives_failed_pass(self) -> bool:
        return self._stage < 3  # Its own gathers of weights cannot be voted on.

    def _clear_gradients(self) -> None:
        if self._is_mid_update:  # DeepSpeed drops its gradients only by stepping.
            with self.cluster.all_or_none():  # No rank may go on to smaller micro-batches alone.
                self._end_update(lambda masters, gradient: None)
        super()._clear_gradients()

    def _with_gradients(self, update: Callable[[], float]) -> float:
        norm = math.inf  # After an overflow, DeepSpeed does not call the optimizer.

        def step(masters: Tensor, gradient: Tensor) -> None:
            nonlocal norm
            gradient.mul_(self._dims.shard_degree)  # ZeRO averages over ranks, and losses are sums.
            for name in self._starts:
                shard = self.optimizer.shard(name)
                start = shard.storage_offset() - masters.storage_offset()
                self.gradients.by_name[name] = gradient[start:][: len(shard)]
            norm = update()
            self.gradients.drop_shards()

        self._end_update(step)
        return norm

    def _end_update(self, step: Callable[[Tensor, Tensor], None]) -> None:
        self._is_mid_update = False
        self._engine.step(step)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
