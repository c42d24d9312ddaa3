"""Predict the bytes that one rank sends. docs/memory.md gives the prediction's accuracy.

Gathers and reductions run on rings. NCCL lays one through each network card, so what leaves a node
is shared evenly by the group's ranks on it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from burnish.models.attention.ulysses import split_heads
from burnish.models.memory import MemoryEstimate
from burnish.models.sharding import DTYPE_BYTES, Ranks, WeightGroup

Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]


@dataclass(frozen=True)
class Passes:
    """What one rank does in a step."""

    tokens: int  # It trains on this many, over all of the step's updates.
    micro_batches: int  # Likewise.
    updates: int = 1
    checkpointing: bool = False
    scorings: float = 0  # So many forward passes over the same tokens have no backward pass.
    gathers: int = 0  # The trained weights are gathered for a sampler so many times.


class Transfer(NamedTuple):
    collective: Collective
    sent: float
    between_nodes: float  # This much of what is sent leaves the node.


@dataclass(frozen=True)
class Traffic:
    """The bytes that one rank sends."""

    transfers: tuple[Transfer, ...] = ()

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.transfers + other.transfers)

    @property
    def total(self) -> int:
        return round(sum(transfer.sent for transfer in self.transfers))

    @property
    def between_nodes(self) -> int:
        return round(sum(transfer.between_nodes for transfer in self.transfers))

    @property
    def within_node(self) -> int:
        return self.total - self.between_nodes

    @property
    def by_collective(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for transfer in self.transfers:
            totals[transfer.collective] += round(transfer.sent)
        return dict(+totals)


def predict_traffic(estimate: MemoryEstimate, passes: Passes) -> Traffic:
    return Traffic(tuple(_Step(estimate, passes).transfers()))


class _Step:
    def __init__(self, estimate: MemoryEstimate, passes: Passes) -> None:
        self._estimate, self._passes, self._shape = estimate, passes, estimate.shape
        self._settings, self._per_node = estimate.sharding.settings, estimate.sharding.per_node
        self._itemsize = estimate.hardware.dtype.itemsize
        self._reduced = DTYPE_BYTES[self._settings.reduce_dtype]

    def transfers(self) -> Iterator[Transfer]:
        if self._settings.zero_stage in (1, 2):
            yield from self._zero()
        else:
            for group in self._estimate.groups:
                yield from (
                    self._whole(group) if group.gathering == "never" else self._sharded(group)
                )
        if self._estimate.sharding.expert_degree > 1:
            yield from self._experts()
        if self._settings.sequence > 1:
            yield self._ulysses()

    def _whole(self, group: WeightGroup) -> Iterator[Transfer]:
        values = group.trained * self._passes.updates
        yield self._ring("reduce_scatter", values * self._reduced, group.shards)
        yield self._ring("all_gather", values * self._itemsize, group.shards)
        yield self._ring("all_reduce", values * 4, group.replicas)

    def _sharded(self, group: WeightGroup) -> Iterator[Transfer]:
        passes, gradient = self._passes, group.trained * self._reduced
        rounds = passes.updates if group.gathering == "update" else passes.micro_batches
        # Without a backward pass, what is gathered for longer than a layer stays until the end.
        brief = group.count - group.outer if group.gathering == "layer" else 0
        scoring = group.count - brief + brief * passes.micro_batches
        forward = group.count * rounds + scoring * passes.scorings + group.trained * passes.gathers
        yield self._ring("all_gather", forward * self._itemsize, group.shards)
        secondary = self._settings.secondary_size
        nearest = Ranks(secondary) if secondary > 1 else group.shards
        again = group.count if self._settings.zero_stage else brief
        yield self._ring("all_gather", again * rounds * self._itemsize, nearest)
        yield self._ring("reduce_scatter", gradient * rounds, group.shards)
        yield self._ring(
            "all_reduce", gradient * passes.updates / group.shards.size, group.replicas
        )

    def _zero(self) -> Iterator[Transfer]:
        """Stages 1 and 2 all-reduce the gradients, and gather the new weights."""
        passes, trained, ranks = (
            self._passes,
            self._shape.trainable,
            Ranks(self._settings.processes),
        )
        reductions = passes.updates if self._settings.zero_stage == 1 else passes.micro_batches
        yield self._ring("all_reduce", trained * self._reduced * reductions, ranks)
        yield self._ring("all_gather", trained * self._itemsize * passes.updates, ranks)

    def _experts(self) -> Iterator[Transfer]:
        """A token goes once to each rank that has one of its experts, which are taken at random."""
        shape, passes = self._shape, self._passes
        ranks, chosen = Ranks(self._estimate.sharding.expert_degree), shape.experts_per_token
        elsewhere = shape.expert_count - shape.expert_count // ranks.size
        visited = 1 - math.comb(elsewhere, chosen) / math.comb(shape.expert_count, chosen)
        state, weights = shape.width * self._itemsize, chosen * self._itemsize
        out = state + weights + 4 * chosen
        # A checkpoint stops recomputing before the way back, unless more follows the experts.
        again = out + state * shape.has_more_after_experts if passes.checkpointing else 0
        row = (1 + passes.scorings) * (out + state) + again + 2 * state + weights
        rows = passes.tokens * shape.expert_layers * visited * ranks.size
        yield self._all_to_all(rows * row, ranks)
        if not shape.adapter:
            yield self._ring("all_gather", passes.gathers * shape.experts * self._itemsize, ranks)

    def _ulysses(self) -> Transfer:
        """Ranks swap tokens for heads around attention, and all get the last hidden states."""
        shape, passes, size = self._shape, self._passes, self._settings.sequence
        head = shape.query_width // shape.heads
        key_heads = shape.key_width // head
        repeats, padded = split_heads(shape.heads, key_heads, size)
        swapped = 2 * head * (padded + padded * shape.heads // (key_heads * repeats)) * shape.layers
        crossings = 2 + passes.scorings
        values = swapped * (crossings + passes.checkpointing) + size * shape.width * crossings
        return self._all_to_all(passes.tokens * values * self._itemsize, Ranks(size))

    def _ring(self, collective: Collective, whole: float, ranks: Ranks) -> Transfer:
        # gloo has no reduce-scatter. It all-reduces a copy, and keeps a part.
        on_gloo = self._estimate.hardware.device.type == "cpu"
        laps = (
            2 if collective == "all_reduce" or (collective == "reduce_scatter" and on_gloo) else 1
        )
        sent, near = laps * whole * (1 - 1 / ranks.size), ranks.on_one_node(self._per_node)
        return Transfer(collective, sent, sent / near if near < ranks.size else 0)

    def _all_to_all(self, whole: float, ranks: Ranks) -> Transfer:
        each = whole / ranks.size
        far = ranks.size - ranks.on_one_node(self._per_node)
        return Transfer("all_to_all", whole - each, far * each)
