"""A recipe's `parallel` section."""

from typing import Literal, Self

from pydantic import model_validator

from burnish.recipe.fields import Auto, Count, Positive, Section

_SHARDED_ONLY = ("reduce_dtype", "cpu_offload")


class Parallel(Section):
    strategy: Literal["fsdp"] = "fsdp"
    """How several processes share the model."""
    processes: Count = 1
    """Training processes over all hosts, each with a device of its own."""
    sequence: Count = 1
    """Processes that share each micro-batch's tokens, as in Ulysses. It divides processes."""
    shard: Literal["full", "gradients", "hybrid", "none"] = "full"
    """What is divided: everything; all but the weights during a pass; within groups; nothing."""
    group: Count | Auto = "auto"
    """hybrid: the processes that share one copy; auto is those of one host."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which sharded gradients are added up between processes."""
    cpu_offload: bool = False
    """Keep the shards, and run the optimizer, in the host's memory."""
    timeout: Positive = 60.0
    """A process that gives no sign of life for this many seconds is taken for dead."""

    @model_validator(mode="after")
    def _settings_act(self) -> Self:
        for name in ("sequence", "group"):
            if (size := getattr(self, name)) != "auto" and self.processes % size:
                raise ValueError(f"{name} ({size}) must divide processes ({self.processes})")
        if self.changed("group") and self.shard != "hybrid":
            raise ValueError("group needs shard: hybrid")
        if self.shard == "none" and (unused := self.changed(*_SHARDED_ONLY)):
            raise ValueError(f"{unused[0]} acts on shards, and shard is none")
        return self

    def sharers(self, per_host: int) -> int:
        """The processes among which one copy of the weights is divided."""
        if self.shard == "hybrid":
            return per_host if self.group == "auto" else self.group
        return 1 if self.shard == "none" else self.processes
