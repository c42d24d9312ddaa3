"""Suggest what to change in a run that does not fit in memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from burnish.config.model import LoraConfig
from burnish.models.nf4_targets import measure_nf4
from burnish.models.shape import measure_shape, meta_model
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import Plan
from burnish.trainer.sizes import EFFICIENT_TOKENS, OFFLOADING, MemoryPlan
from burnish.utils.console import format_gib
from burnish.utils.errors import InputError

_SUGGESTED_RANK = 16


def fit_or_refuse(planner: MemoryPlanner) -> MemoryPlan:
    if not (memory := planner.choose()).fits:
        raise InputError("\n  ".join(suggestions(planner, memory)))
    return memory


def suggestions(planner: MemoryPlanner, memory: MemoryPlan) -> list[str]:
    if not memory.fits_host:
        remedy = f"{OFFLOADING}=auto" if memory.sizes[OFFLOADING] else "model.router_replay=false"
        return [memory.host_shortage, f"Set {remedy}."]
    return [] if memory.fits else [_too_large(planner.plan, memory), *_remedies(planner)]


def _too_large(plan: Plan, memory: MemoryPlan) -> str:
    device = plan.target.gpu.name if plan.target else plan.recipe.device
    is_set = plan.recipe.train.max_memory == memory.limit
    room = "train.max_memory allows" if is_set else f"the {device} has"
    needed, limit = format_gib(memory.peak), format_gib(memory.limit)
    return f"The run needs about {needed} of memory, but {room} {limit}."


def _remedies(planner: MemoryPlanner) -> list[str]:
    """Return changes that together make the run fit, or come nearest, with the peak after each."""
    peak = planner.choose().peak
    steps: list[str] = []
    while not planner.choose().fits:
        helping = (
            (text, other) for text, other in _changes(planner) if other.choose().peak < 0.98 * peak
        )
        if (found := next(helping, None)) is None:
            return [*steps, "Use a smaller model, or a device with more memory."]
        text, planner = found
        peak = planner.choose().peak
        steps.append(f"Set {text}, which leaves {format_gib(peak)}.")
    return steps


def _changes(planner: MemoryPlanner) -> Iterator[tuple[str, MemoryPlanner]]:
    """Yield changes, from those that leave the result as it is to those that alter it most."""
    policy, model = planner.policy, planner.plan.model
    for key in (key for key, value in planner.asked.items() if value != "auto"):
        yield f"{key}=auto", replace(planner, asked={**planner.asked, key: "auto"})

    def changed(**fields: Any) -> MemoryPlanner:
        """A critic is trained as the policy is, and is much the same size."""
        other = replace(policy, **fields)
        return replace(planner, policy=other, others=dict.fromkeys(planner.others, other))

    if (parallel := planner.plan.recipe.parallel).processes > 1 and parallel.shard != "full":
        full = parallel.model_copy(update={"shard": "full"})
        yield "parallel.shard=full", changed(sharding=replace(policy.sharding, settings=full))
    if parallel.zero_stage in (1, 2) and policy.quantization == "none":
        third = parallel.model_copy(update={"stage": 3})
        yield "parallel.stage=3", changed(sharding=replace(policy.sharding, settings=third))
    may_pack = policy.sharding.settings.zero_stage < 3
    if model.packing != "none" and policy.shape.adapter and may_pack:
        yield f"model.quantization={model.packing}", changed(quantization=model.packing)
    if policy.hardware.precision == "fp32":
        yield "precision=bf16", changed(hardware=replace(policy.hardware, precision="bf16"))
    if not policy.shape.adapter:
        settings = model.settings.model_copy(update={"lora": LoraConfig(rank=_SUGGESTED_RANK)})
        shape = measure_shape(replace(model, settings=settings, adapter=None))
        yield (
            f"model.lora.rank={_SUGGESTED_RANK}",
            changed(shape=shape, quantization=model.packing),
        )
    elif may_pack and not model.stores_mxfp4:
        shape = replace(policy.shape, nf4=measure_nf4(meta_model(model), model))
        yield "model.quantization=nf4", changed(shape=shape, quantization="nf4")
    if (half := planner.longest // 2) >= EFFICIENT_TOKENS and not planner.plan.algorithm.rollouts:
        yield (
            f"train.max_length={half}",
            replace(planner, longest=half, largest=planner.largest // 2),
        )
