"""List the parallel layouts that `auto` may choose from."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from pydantic import ValidationError

from burnish.config.parallel import ParallelConfig
from burnish.config.recipe import trainer_conflicts
from burnish.config.schema import OptimizerConfig
from burnish.models import Hardware, ModelSpec
from burnish.models.shape import meta_model
from burnish.trainer.parallel.checks import why_experts_stay_whole


def layout_choices(
    asked: ParallelConfig,
    model: ModelSpec,
    hardware: Hardware,
    optimizer: OptimizerConfig,
    per_node: int,
    samples_locally: bool,
    critics: Iterable[ModelSpec] = (),
) -> Iterator[ParallelConfig]:
    """Yield the layouts that keep every given setting, from the least sharded to the most."""
    if asked.processes == 1 or asked.zero_stage:
        yield asked
        return
    trained = [*map(meta_model, (model, *critics))]  # One layout serves them all.

    @cache
    def can_split(size: int, shards: int) -> bool:
        return size == 1 or not any(why_experts_stay_whole(m, size, shards) for m in trained)

    # The local engine needs all experts, so splitting frozen ones would only add a copy.
    splits = [1] if model.settings.lora and samples_locally else divisors(asked.processes)
    splits = [n for n in splits if can_split(n, 1)]
    experts = splits if asked.expert == "auto" and len(splits) > 1 else [asked.expert]
    offloads = [False, True] if hardware.device.type == "cuda" else [False]
    for offload in offloads if asked.cpu_offload == "auto" else [asked.cpu_offload]:
        for expert in experts:
            for sharding in _shardings(asked, per_node, bool(model.loaded)):
                settings = {**sharding, "expert": expert, "cpu_offload": offload}
                try:
                    layout = ParallelConfig(**asked.model_dump() | settings)
                except ValidationError:
                    continue
                if any(trainer_conflicts(model.settings, optimizer, layout, hardware.precision)):
                    continue
                if expert == "auto" or can_split(expert, layout.expert_shards(per_node)):
                    yield layout


def _shardings(asked: ParallelConfig, per_node: int, is_callers: bool) -> list[dict[str, Any]]:
    if asked.shard != "auto":
        return [{}]
    if asked.changed("group"):
        return [{"shard": "hybrid"}]
    nodes = divisors(asked.processes // per_node)[:-1]
    groups = [{"shard": "hybrid", "group": n * per_node} for n in nodes if n * per_node > 1]
    # With `optimizer`, a caller's model would stay on every rank beside a whole copy.
    names = ("none", "gradients") if is_callers else ("none", "optimizer", "gradients")
    lighter = [{"shard": name} for name in names]
    return [*lighter, *groups, {"shard": "full"}]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
