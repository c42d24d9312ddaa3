"""The data-parallel worker, of which every rank has one. Rank 0 drives them all."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor, nn

from burnish.batch import Batch, Episode, build_batch, split_episodes
from burnish.distributed.cluster import Cluster
from burnish.models import ModelSpec, choose_hardware, load_policy
from burnish.models.lazy_load import take_values
from burnish.models.load import load_mapped
from burnish.trainer.config import TrainerConfig
from burnish.trainer.gradients import Gradients, norms_of
from burnish.trainer.offload import Offloader
from burnish.trainer.optimizer import to_local
from burnish.trainer.parallel.dims import DUMMY_EPISODE, ParallelDims
from burnish.trainer.results import ForwardBackwardResult
from burnish.trainer.worker import LoadPolicy, LossCall, Worker
from burnish.utils.errors import InputError, RankFailure, first_line
from burnish.utils.seeds import derive_seed

T = TypeVar("T")

_BACKGROUND_GROUPS: WeakKeyDictionary[Cluster, Any] = WeakKeyDictionary()
_SLOWEST_WRITE = timedelta(days=1)  # Heartbeats tell a slow disk from a dead rank.


class DistributedGradients(Gradients):
    """Unsharded gradients are all-reduced at the end. A strategy puts shards into `by_name`."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        sharded: Collection[str],
        cluster: Cluster,
        counted: Collection[str],
    ) -> None:
        """`counted` are the shards of which no earlier rank has a replica."""
        super().__init__({name: p for name, p in parameters.items() if name not in sharded})
        self._sharded, self._cluster, self._counted = sharded, cluster, counted

    def zero(self) -> None:
        super().zero()
        self.drop_shards()

    def drop_shards(self) -> None:
        for name in self._sharded:
            self.by_name.pop(name, None)

    def finish(self) -> float:
        if len(self.flat):
            dist.all_reduce(self.flat)
        norms = norms_of(self.by_name[name] for name in self._counted)
        squares = math.fsum(norm**2 for norm in norms)
        shards, unsharded = zip(*self._cluster.gather((squares, super().finish())), strict=True)
        # Rank 0's norm stands for the unsharded part, so that all ranks clip and skip alike.
        return math.sqrt(math.fsum(shards) + unsharded[0] ** 2)


class DdpWorker(Worker):
    """Here every rank has the whole model. Subclasses shard it."""

    def __init__(
        self,
        config: TrainerConfig,
        offloader: Offloader,
        cluster: Cluster,
        dims: ParallelDims,
        load: LoadPolicy = load_policy,
    ) -> None:
        self.cluster, self._dims = cluster, dims
        self.rank = self._rank = cluster.place.rank
        # Nodes may differ in their kernels.
        hardware = choose_hardware(config.hardware.device.type, config.hardware.precision)
        super().__init__(replace(config, hardware=hardware), offloader, load)
        if dims.sequence and not self.policy.supports_packing:
            raise InputError("parallel.sequence: this model runs one whole sequence at a time.")
        self.policy.sequence = dims.sequence

    def on_every_rank(self, method: Callable[..., T], *arguments: Any) -> T:
        return self.cluster.run(method, self, *arguments)

    def fits_one_pass(self, episodes: Sequence[Episode]) -> bool:
        return False

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trainable weight in turn, gathered on every rank. All ranks must call it."""
        read = self.weight_reader()
        for name in self.optimizer.parameters:
            yield name, read(name)

    def background_gather(self) -> Callable[[T], list[T]]:
        """It has a group of its own, since training's collectives go on meanwhile."""
        if self.cluster not in _BACKGROUND_GROUPS:
            group = dist.new_group(timeout=_SLOWEST_WRITE, backend="gloo")
            _BACKGROUND_GROUPS[self.cluster] = group
        group, size = _BACKGROUND_GROUPS[self.cluster], self.cluster.place.size

        def gather(value: T) -> list[T]:
            values: list[Any] = [None] * size
            try:
                dist.all_gather_object(values, value, group)
            except RuntimeError as error:
                cause = first_line(error)
                raise RankFailure(
                    f"A rank was lost while it wrote a checkpoint: {cause}."
                ) from None
            return values

        return gather

    @contextmanager
    def _swap_shards(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Swap by copying, since the sharding library holds on to the shards' memory."""
        shards = {name: to_local(self.optimizer.parameters[name]).detach() for name in weights}
        original = {name: shard.clone() for name, shard in shards.items()}
        try:
            for name, shard in shards.items():
                shard.copy_(weights[name])
            yield
        finally:
            for name, shard in shards.items():
                shard.copy_(original[name])

    def _copy_weights(self, checkpoint: ModelSpec) -> None:
        saved = load_mapped(checkpoint, self.config.hardware, 0, defers=True)
        for name in self.optimizer.parameters:
            self._load_shard(name, take_values(saved.get_parameter(name)))

    def _load_shard(self, name: str, full: Tensor) -> None:
        shard, start = self.optimizer.shard(name), self._shard_starts.get(name, 0)
        values = full.flatten()[start:][: shard.numel()].view(shard.shape)
        shard.copy_(self.optimizer.masters.get(name, shard).copy_(values))

    def _micro_batches(self, episodes: Sequence[Episode]) -> Iterator[tuple[list[Episode], Batch]]:
        parallel, packs = self.config.parallel, self.policy.supports_packing
        for across_ranks in self._rounds(episodes):
            self.cluster.check_interrupt()
            if parallel.expert != 1 or (self._dims.shard_degree > 1 and parallel.shards_params):
                self.policy.min_forward_passes = max(map(_count_sequences, across_ranks))
            micro_batch = across_ranks[self._rank // parallel.sequence]
            yield micro_batch, build_batch(micro_batch or [DUMMY_EPISODE], self._device, packs)

    def _rounds(self, episodes: Sequence[Episode]) -> list[list[list[Episode]]]:
        """Return rounds of one micro-batch for each data-parallel rank, of even size or empty."""
        sp_degree = self.config.parallel.sequence
        dp_degree = self.cluster.place.size // sp_degree
        budget = self._micro_batch_tokens * sp_degree
        parts = split_episodes(episodes, budget, self.policy.supports_packing, dp_degree)
        parts += [[]] * (-len(parts) % dp_degree)
        return [parts[start : start + dp_degree] for start in range(0, len(parts), dp_degree)]

    def _may_shrink(self, calls: Sequence[LossCall]) -> bool:
        rounds = (across_ranks for call in calls for across_ranks in self._rounds(call.episodes))
        return self._survives_failed_pass and any(len(p) > 1 for parts in rounds for p in parts)

    @property
    def _survives_failed_pass(self) -> bool:
        """Whether all ranks can leave a pass at any point, and then make it again."""
        return True

    def _add_gradient(self, call: LossCall, scale: float) -> ForwardBackwardResult:
        if not self._survives_failed_pass:
            return super()._add_gradient(call, scale)
        with self.cluster.sharing_out_of_memory(self._dims.groups):
            return super()._add_gradient(call, scale)

    def _dropout_seed(self, call: int) -> int:
        return derive_seed(super()._dropout_seed(call), self._rank)

    def _make_gradients(self) -> Gradients:
        sharded = self._shard_starts
        counted = [name for name in sharded if self._rank < self._shard_degree(name)]
        return DistributedGradients(self.optimizer.parameters, sharded, self.cluster, counted)

    def _shard_degree(self, name: str) -> int:
        """Return the number of ranks, from rank 0 on, that hold one copy of a sharded weight."""
        return self._dims.shard_degree

    def gather(self, value: T) -> list[T]:
        return self.cluster.gather(value)


def _count_sequences(episodes: Sequence[Episode]) -> int:
    return sum(len(episode.sequences) for episode in episodes)
