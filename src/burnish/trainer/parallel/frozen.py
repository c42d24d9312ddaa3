"""A frozen model that every rank holds, whole or sharded, and scores its share of a batch with."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from burnish.batch import Episode, split_episodes
from burnish.config.parallel import ParallelConfig
from burnish.distributed.cluster import Cluster
from burnish.models import ModelSpec, Policy, load_frozen
from burnish.models.load import frozen_hardware
from burnish.models.logprobs import FrozenModel
from burnish.models.runtime import without_progress_bars
from burnish.models.shape import meta_model
from burnish.trainer.config import TrainerConfig, default_length
from burnish.trainer.parallel.dims import DUMMY_EPISODE, ParallelDims
from burnish.trainer.parallel.fsdp_loading import load_sharded, resharding
from burnish.utils import interrupt


class DistributedFrozenModel(FrozenModel):
    """Its calls are the cluster's, so only the trainer's thread may make them."""

    def __init__(self, policy: Policy, micro_batch_tokens: int, cluster: Cluster) -> None:
        super().__init__(policy, micro_batch_tokens)
        self._cluster = cluster

    def score(self, episodes: Sequence[Episode], temperature: float = 1.0) -> list[Tensor]:
        return self._cluster.run(DistributedFrozenModel._score_share, self, episodes, temperature)

    def close(self) -> None:
        self._cluster.discard(self)

    def _score_share(self, episodes: Sequence[Episode], temperature: float) -> list[Tensor]:
        """Ranks with no micro-batch in a round run a dummy, since others need their shards."""
        place, packs = self._cluster.place, self.policy.supports_packing
        parts = split_episodes(episodes, self.micro_batch_tokens, packs, place.size)
        rows: dict[Episode, Tensor] = {}
        with resharding(self.policy):
            for start in range(0, len(parts), place.size):
                self._cluster.check_interrupt()
                across_ranks = parts[start : start + place.size]
                counts = (sum(len(e.sequences) for e in part) for part in across_ranks)
                self.policy.min_forward_passes = max(counts)
                own = across_ranks[place.rank] if place.rank < len(across_ranks) else []
                with interrupt.deferred():  # All ranks must stop at the same place.
                    scores = super().score(own or [DUMMY_EPISODE], temperature)
                rows.update(zip(own, scores, strict=False))
        local = {i: rows[e].numpy() for i, e in enumerate(episodes) if e in rows}
        found = {i: array for part in self._cluster.gather(local) for i, array in part.items()}
        return [torch.from_numpy(found[index]) for index in range(len(episodes))]


def load_on_ranks(source: ModelSpec, config: TrainerConfig, cluster: Cluster) -> FrozenModel:
    """Load a frozen model beside a trainer, sharded as its `parallel.frozen_shards` says."""
    device, shards, dims = config.hardware.device.type, config.parallel.frozen_shards, None
    if shards not in (1, "auto"):
        layout = ParallelConfig(processes=cluster.place.size, shard="hybrid", group=shards)
        dims = cluster.create(ParallelDims.of, layout.resolved(), cluster, device)
    return cluster.create(_load, source, device, dims, config.micro_batch_tokens, cluster)


def _load(
    source: ModelSpec, device: str, dims: ParallelDims | None, tokens: int, cluster: Cluster
) -> DistributedFrozenModel:
    with without_progress_bars():
        if dims is None:
            return DistributedFrozenModel(load_frozen(source, device), tokens, cluster)
        # The shards of weights that could be trained would be fp32.
        names = frozenset(name for name, _ in meta_model(source).named_parameters())
        hardware, longest = frozen_hardware(source, device), default_length(source)
        policy, _ = load_sharded(replace(source, frozen=names), hardware, longest, 0, dims)
    return DistributedFrozenModel(policy, tokens, cluster)
