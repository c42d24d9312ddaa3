"""A recipe's `parallel` section."""

import math
from typing import Literal, Self

from pydantic import model_validator

from burnish.config.fields import Auto, BaseConfig, Count, Natural, OneOrMore, Positive

OffloadTarget = Literal["weights", "reference", "optimizer"]
Sharding = Literal["none", "optimizer", "gradients", "hybrid", "full"]

_SHARDED_ONLY = ("reduce_dtype", "cpu_offload")
_STRATEGY_SETTINGS = {
    "fsdp": ("shard", "group", "expert", "cpu_offload"),
    "deepspeed": ("stage", "adam_offload", "secondary_size", "accumulate_dtype", "overlap"),
}
# A run stores these with any strategy and for one process, so they ask for nothing.
_NEUTRAL = {
    "shard": "full",
    "expert": 1,
    "frozen_shards": 1,
    "cpu_offload": False,
    "offload_while_sampling": [],
}


class ParallelConfig(BaseConfig):
    strategy: Literal["fsdp", "deepspeed"] = "fsdp"
    """The library that shards the model over several processes: FSDP2 or DeepSpeed ZeRO."""
    processes: Count = 1
    """The number of training processes over all nodes (the world size), one per device."""
    sequence: Count = 1
    """The Ulysses sequence-parallel size, which must divide `processes`."""
    shard: Sharding | Auto = "auto"
    """Shard nothing, the optimizer state, also gradients, or all, within groups or over all."""
    expert: Count | Auto = "auto"
    """The expert-parallel size: the processes over which each layer's experts are split."""
    frozen_shards: Count | Auto = "auto"
    """The number of processes over which each reward model and local teacher is sharded."""
    group: Count | Auto = "auto"
    """The number of processes in a hybrid sharding group. `auto` is those of one node."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which sharded gradients are reduced across processes."""
    cpu_offload: bool | Auto = "auto"
    """With FSDP, keep the shards in CPU memory and update them there. `auto` is a last resort."""
    stage: Count = 2
    """ZeRO stage 1 shards the optimizer state, 2 also gradients, and 3 also weights."""
    adam_offload: bool = False
    """With DeepSpeed, keep the optimizer state in CPU memory and update it on the CPU."""
    secondary_size: Count = 1
    """In ZeRO-3, backward passes gather weights from a second copy in groups of this size."""
    accumulate_dtype: Literal["fp32", "bf16"] = "fp32"
    """With DeepSpeed, gradients are accumulated over micro-batches in this dtype."""
    overlap: bool = False
    """In ZeRO stages 2 and 3, overlap gradient reduction with the backward pass."""
    offload_while_sampling: OneOrMore[OffloadTarget] | Auto = "auto"
    """Offload any of weights, reference and optimizer to CPU memory during sampling."""
    timeout: Positive = 60.0
    """A process that sends no heartbeat for this many seconds is considered dead."""
    restarts: Natural = 3
    """How often the processes are restarted from the last checkpoint after one is lost."""

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for strategy, names in _STRATEGY_SETTINGS.items():
            if strategy != self.strategy and (unused := self.changed(*names)):
                raise ValueError(f"{unused[0]} needs strategy: {strategy}")
        for name in ("sequence", "group", "expert", "frozen_shards", "secondary_size"):
            if (size := getattr(self, name)) != "auto" and self.processes % size:
                raise ValueError(f"{name} ({size}) must divide processes ({self.processes})")
        if self.changed("group") and self.shard not in ("auto", "hybrid"):
            raise ValueError("group needs shard: hybrid")
        if self.shard == "none" and (unused := self.changed(*_SHARDED_ONLY)):
            raise ValueError(f"{unused[0]} acts on shards, and shard is none")
        if self.shard == "optimizer" and self.changed("cpu_offload"):
            raise ValueError("cpu_offload needs shard: gradients, hybrid or full")
        return self

    @model_validator(mode="after")
    def _check_zero(self) -> Self:
        if self.strategy == "deepspeed" and self.processes == 1:
            raise ValueError("deepspeed shards the state among processes; set those to 2 or more")
        if self.stage > 3:
            raise ValueError(f"stage must be 1, 2 or 3, not {self.stage}")
        if self.secondary_size > 1 and self.stage < 3:
            raise ValueError("secondary_size acts on sharded weights, so it needs stage: 3")
        if self.overlap and self.stage == 1:
            raise ValueError("overlap needs stage 2 or 3; stage 1 sends nothing during a pass")
        return self

    def changed(self, *names: str) -> list[str]:
        return [n for n in super().changed(*names) if getattr(self, n) != _NEUTRAL.get(n)]

    def resolved(self) -> Self:
        """Return the settings with a plain value for each choice that is still open."""
        defaults = _NEUTRAL | {"shard": "hybrid" if self.changed("group") else "full"}
        return self.model_copy(
            update={name: v for name, v in defaults.items() if getattr(self, name) == "auto"}
        )

    @property
    def offloaded(self) -> list[OffloadTarget]:
        """The parts that are offloaded while sampling."""
        return [] if self.offload_while_sampling == "auto" else self.offload_while_sampling

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage, which is 0 without DeepSpeed."""
        return self.stage if self.strategy == "deepspeed" else 0

    @property
    def shards_params(self) -> bool:
        """Whether weights are sharded, so that the local engine needs its own whole copy."""
        unsharded = self.processes == 1 or self.shard in ("none", "optimizer") or self.group == 1
        return self.expert not in ("auto", 1) or not (unsharded or self.zero_stage in (1, 2))

    def shard_degree(self, per_node: int) -> int:
        """Return the number of processes over which one copy of the optimizer state is sharded."""
        if self.shard == "hybrid":
            return per_node if self.group == "auto" else self.group
        return 1 if self.shard == "none" else self.processes

    def expert_shards(self, per_node: int) -> int:
        """Return the number of processes over which one rank's experts are sharded further."""
        degree = self.shard_degree(per_node)
        return degree // math.gcd(degree, 1 if self.expert == "auto" else self.expert)
