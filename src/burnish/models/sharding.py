"""Which weights a parallel layout shards, and over which ranks."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from burnish.config.parallel import ParallelConfig
from burnish.models.shape import ModelShape

DTYPE_BYTES = {"fp32": 4, "bf16": 2}

Gathering = Literal["never", "layer", "pass", "update"]
"""Gathered weights are kept while their layer runs, for a micro-batch, or for an update."""
_GATHERING: dict[str, Gathering] = {"gradients": "pass", "optimizer": "update"}


class Ranks(NamedTuple):
    """A process group, whose members are `stride` ranks apart."""

    size: int = 1
    stride: int = 1

    def on_one_node(self, per_node: int) -> int:
        return min(self.size, math.ceil(per_node / self.stride))


@dataclass(frozen=True)
class WeightGroup:
    """Weights that a layout treats alike. The counts are of those that one rank computes with."""

    trained: int
    frozen: int
    shards: Ranks
    """They shard the optimizer's state, and unless nothing is gathered, all else."""
    replicas: Ranks
    gathering: Gathering = "never"
    layers: int = 1
    outer: int = 0
    """So many are outside the layers. They stay gathered from the forward to the backward pass."""

    @property
    def count(self) -> int:
        return self.trained + self.frozen

    @property
    def per_layer(self) -> int:
        return (self.count - self.outer) // self.layers


@dataclass(frozen=True)
class ShardingPlan:
    """How ranks shard the model and the tokens."""

    settings: ParallelConfig = ParallelConfig().resolved()  # noqa: RUF009 (it is frozen)
    per_node: int = 1
    whole_frozen: bool = False
    """The local engine reads the trainer's frozen weights, which are therefore not sharded."""

    @property
    def shard_degree(self) -> int:
        return self.settings.shard_degree(self.per_node)

    @property
    def expert_degree(self) -> int:
        return int(self.settings.expert)

    def groups(
        self, shape: ModelShape, packed_linear: int, packed_experts: int
    ) -> list[WeightGroup]:
        """Sort all weights but the packed ones, which are never sharded, into groups."""
        settings, degree, split = self.settings, self.shard_degree, self.expert_degree
        processes, gathering = settings.processes, _GATHERING.get(settings.shard, "layer")
        trained = shape.trainable
        frozen = shape.parameters + shape.adapter - packed_linear - packed_experts - trained
        groups = []
        if split > 1:
            stacks, shards = shape.experts - packed_experts, math.lcm(degree, split) // split
            learning = 0 if shape.adapter else stacks
            trained, frozen = trained - learning, frozen - (stacks - learning)
            # Trained experts are fp32 shards even where no other rank shares them.
            is_whole = not learning and (shards == 1 or settings.shard == "optimizer")
            experts = WeightGroup(
                trained=learning // split,
                frozen=(stacks - learning) // split,
                shards=Ranks(shards, split),
                replicas=Ranks(processes // split // shards, split * shards),
                gathering="never" if is_whole else gathering if shards > 1 else "layer",
                layers=shape.expert_layers,
            )
            groups.append(experts)
        shards_all = degree > 1 and settings.shard != "optimizer"
        if shards_all and settings.zero_stage not in (1, 2):
            frozen_tower = min(shape.in_tower, frozen)
            rest = WeightGroup(
                trained=trained
                - (shape.in_tower - frozen_tower)
                - shape.expert_adapter * (split > 1),
                frozen=0 if self.whole_frozen else frozen - frozen_tower,
                shards=Ranks(degree),
                replicas=Ranks(processes // degree, degree),
                gathering=gathering,
                layers=shape.layers,
                outer=0 if self.whole_frozen and shape.adapter else shape.outer,
            )
            groups.append(rest)
            trained, frozen = trained - rest.trained, frozen - rest.frozen
        slices = processes if settings.shard == "optimizer" else 1
        return [*groups, WeightGroup(trained, frozen, Ranks(slices), Ranks(processes // slices))]
