"""Suggest the fewest changes that make a run fit, and prefer those that keep what it learns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from burnish.config.engine import EngineConfig
from burnish.config.model import LoraConfig
from burnish.config.overrides import with_settings
from burnish.config.recipe import trainer_conflicts
from burnish.models import ModelSpec
from burnish.runs.plan.lora import with_run_targets
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.report import as_overrides
from burnish.runs.plan.search import LAYOUT_KEYS, Choice, choose_layout, is_short_of_cache, setting
from burnish.runs.plan.target import USUAL_GPUS
from burnish.trainer.config import estimate_memory
from burnish.trainer.layouts import divisors
from burnish.trainer.parallel.checks import check_layout
from burnish.trainer.sizes import EFFICIENT_TOKENS, MemoryPlan
from burnish.utils.console import format_gib
from burnish.utils.errors import InputError

_SUGGESTED_RANK, _MOST_GPUS, _MOST_SEQUENCE = 16, 256, 8
_MUCH_FASTER = 2
_HELPFUL = 0.98  # A change must leave no more than this of what is needed.


class Change(NamedTuple):
    settings: dict[str, Any]
    alters_learning: bool = False
    apply: Callable[[MemoryPlanner, dict[str, Any]], MemoryPlanner] = MemoryPlanner.with_settings


Advice = list[tuple[Change, Choice]]
"""Changes, each with the choice after it and those before it."""


def fit_or_refuse(planner: MemoryPlanner) -> Choice:
    if not (choice := choose_layout(planner)).memory.fits:
        raise InputError("\n  ".join(suggestions(planner, choice)))
    return choice


def suggestions(planner: MemoryPlanner, choice: Choice) -> list[str]:
    """Return what is wrong, and then changes that together make the run fit, or come nearest."""
    if choice.memory.fits:
        return []
    advice = _one_change(planner) or _several_changes(planner, choice)
    lines = [_shortage(choice), *(_describe(*step) for step in advice)]
    is_solved = bool(advice) and advice[-1][1].memory.fits
    if not is_solved or any(change.alters_learning for change, _ in advice):
        lines[0] += _more_gpus(planner)
    return lines if is_solved else [*lines, "Use a smaller model, or a device with more memory."]


def slowness_warnings(planner: MemoryPlanner, choice: Choice) -> Iterator[str]:
    """A run may fit only by leaving the local engine next to no cache."""
    if not (choice.memory.fits and planner.on_gpus and planner.steps.group):
        return
    if planner.servers or not is_short_of_cache(choice):
        return
    for change, other in _follow(planner, [_other_engine(planner)]):
        if (
            other.memory.fits
            and (gain := choice.duration.step / other.duration.step) >= _MUCH_FASTER
        ):
            yield (
                f"engine: little memory is left for sampling. With {as_overrides(change.settings)} "
                f"a step is estimated to be {gain:.0f} times as fast."
            )


def _shortage(choice: Choice) -> str:
    memory, plan = choice.memory, choice.planner.plan
    if not memory.fits_host:
        return memory.host_shortage
    if memory.engine_shortage and memory.peak <= memory.limit:
        needed, share = format_gib(memory.engine_shortage), choice.recipe.engine.memory_share
        room = format_gib(int(float(share) * choice.planner.machine.device_bytes))
        return f"A server needs over {needed} on each of its GPUs, but its share is {room}."
    device = plan.target.gpu.name if plan.target else plan.recipe.device
    is_set = plan.recipe.train.max_memory == memory.limit
    room = "train.max_memory allows" if is_set else f"the {device} has"
    awake = memory.parts.get("engine", 0) * (memory.serving_peak == memory.peak)
    servers = f", with {format_gib(awake)} for a server" if awake else ""
    needed, limit = format_gib(memory.peak), format_gib(memory.limit)
    return f"The run needs about {needed} of memory{servers}, but {room} {limit}."


def _describe(change: Change, after: Choice) -> str:
    effect = " That changes what is learned." if change.alters_learning else ""
    left = format_gib(after.memory.peak)
    return f"Set {as_overrides(change.settings)}, which leaves {left}.{effect}"


def _more_gpus(planner: MemoryPlanner) -> str:
    count = planner.parallel.processes
    while planner.on_gpus and (count := 2 * count) <= _MOST_GPUS:
        gpus = max(planner.machine.gpus, min(count, USUAL_GPUS))
        more = replace(planner, machine=replace(planner.machine, gpus=gpus))
        for _, found in _follow(more, [Change({"parallel.processes": count})]):
            if found.memory.has_room and not found.planner.parallel.cpu_offload:
                return f" It would fit as it is on {count} GPUs, with parallel.processes={count}."
    return ""


def _one_change(planner: MemoryPlanner) -> Advice:
    tried = (_follow(planner, [change]) for change in _layout_changes(planner))
    return next(filter(_fits, tried), [])


def _several_changes(planner: MemoryPlanner, choice: Choice) -> Advice:
    """Take each change that helps, from the mildest on, and then drop those that are not needed."""
    advice: Advice = []
    changed = planner
    while not choice.memory.fits:
        for change in (*_layout_changes(changed), *_learning_changes(changed)):
            step = _follow(changed, [change])
            if step and _is_nearer(step[0][1].memory, choice.memory):
                break
        else:
            break
        advice, choice = advice + step, step[0][1]
        changed = change.apply(changed, change.settings)
    for change, _ in advice[-2::-1]:
        fewer = _follow(planner, [other for other, _ in advice if other is not change])
        if fewer and (_fits(fewer) or not _is_nearer(advice[-1][1].memory, fewer[-1][1].memory)):
            advice = fewer
    return advice


def _follow(planner: MemoryPlanner, changes: Sequence[Change]) -> Advice:
    """Return nothing if a change would be refused."""
    advice = []
    try:
        for change in changes:
            planner = change.apply(planner, change.settings)
            _check(planner)
            advice.append((change, choose_layout(planner)))
    except InputError:
        return []
    return advice


def _check(planner: MemoryPlanner) -> None:
    recipe, plan, hardware = planner.recipe, planner.plan, planner.policy.hardware
    for conflict in trainer_conflicts(
        recipe.model, recipe.optimizer, recipe.parallel, recipe.precision
    ):
        raise InputError(conflict)
    has_images = any(rows.image_fraction for rows in plan.data.values())
    check_layout(recipe.parallel, planner.model, hardware, has_images, elsewhere=True)
    if planner.servers:
        planner.servers.spec.check(only_planning=True)
        if has_images:
            planner.servers.spec.check_images()


def _fits(advice: Advice) -> bool:
    return bool(advice) and advice[-1][1].memory.fits


def _is_nearer(after: MemoryPlan, before: MemoryPlan) -> bool:
    return after.fits or after.overuse < _HELPFUL * before.overuse


def _layout_changes(planner: MemoryPlanner) -> Iterator[Change]:
    """Yield the changes that alter only rounding, from the mildest on."""
    recipe, model = planner.recipe, planner.model
    parallel, engine = recipe.parallel, recipe.engine
    yield from (Change({key: "auto"}) for key, value in planner.asked.items() if value != "auto")
    for key in (key for key in LAYOUT_KEYS if setting(recipe, key) != "auto"):
        if key == "parallel.shard" and parallel.changed("group"):
            yield Change({key: "auto", "parallel.group": "auto"})
        elif key.startswith("parallel.") or engine.starts_servers:
            yield Change({key: "auto"})
    if model.packing != "none" and model.settings.lora and planner.policy.quantization == "none":
        yield Change({"model.quantization": model.packing}, apply=_with_model)
    if parallel.zero_stage in (1, 2):
        yield Change({"parallel.stage": 3})
    if (
        parallel.zero_stage
        and planner.on_gpus
        and not (parallel.adam_offload or parallel.offloaded)
    ):
        yield Change({"parallel.adam_offload": True})
    for size in divisors(parallel.processes):
        if parallel.sequence < size <= _MOST_SEQUENCE:
            yield Change({"parallel.sequence": size})
    gpus = planner.plan.target.gpus if planner.plan.target else planner.machine.gpus
    for count in divisors(gpus) if planner.on_gpus and not engine.devices else ():
        if count > parallel.processes and count % parallel.processes == 0:
            yield Change({"parallel.processes": count})
    if planner.on_gpus and planner.steps.group and not engine.url:
        yield _other_engine(planner)


def _other_engine(planner: MemoryPlanner) -> Change:
    """The local engine needs no second copy of unsharded weights, and servers can split theirs."""
    engine, lora = planner.recipe.engine, planner.model.settings.lora
    kept = {
        name: getattr(engine, name) for name in engine.changed("lag", "max_staleness", "lockstep")
    }
    other = {"name": "local" if engine.is_server else "vllm", **kept}
    is_plain = len(engine.changed()) - engine.is_server == len(kept)
    settings: dict[str, Any] = {"engine.name": other["name"]} if is_plain else {"engine": other}
    if lora and engine.is_server and planner.policy.shape.experts:  # It would adapt them too.
        settings["model.lora.target_parameters"] = []
    replaced = {"engine": EngineConfig(**other)}
    return Change(settings, apply=lambda planner, _: planner.with_settings(replaced))


def _learning_changes(planner: MemoryPlanner) -> Iterator[Change]:
    """Yield the changes that alter the result, from the least to the most."""
    recipe, shape, steps = planner.recipe, planner.policy.shape, planner.steps
    changed = partial(Change, alters_learning=True, apply=_with_model)
    if shape.routing_bytes:
        yield changed({"model.router_replay": False})
    if recipe.precision == "fp32":
        yield changed({"precision": "bf16"})
    if recipe.optimizer.name == "adamw" and not recipe.optimizer.changed("moment_dtype"):
        yield changed({"optimizer.moment_dtype": "bf16"})
    if not shape.adapter:
        yield changed({"model.lora.rank": _SUGGESTED_RANK})
    elif not planner.model.stores_mxfp4 and planner.policy.quantization == "none":
        yield changed({"model.quantization": "nf4"})
    key = "sampling.max_new_tokens" if steps.group else "train.max_length"
    length = steps.response if steps.group else steps.longest
    if length // 2 >= EFFICIENT_TOKENS and not recipe.multi_turn:
        yield Change({key: length // 2}, True, _with_shorter)


def _with_model(planner: MemoryPlanner, settings: dict[str, Any]) -> MemoryPlanner:
    """A critic is trained as the policy is, and is much the same size."""
    if rank := settings.get("model.lora.rank"):
        settings = {
            "model.lora": LoraConfig(rank=rank),
            "model.quantization": planner.model.packing,
        }
    recipe, policy = with_settings(planner.recipe, settings), planner.policy
    model: ModelSpec = replace(planner.model, settings=recipe.model)
    model = with_run_targets(replace(model, adapter=None), recipe, {}) if rank else model
    hardware = replace(policy.hardware, precision=settings.get("precision", recipe.precision))
    policy = estimate_memory(
        model, hardware, recipe.optimizer, planner.parallel, planner.per_node, policy.image_fraction
    )
    others = dict.fromkeys(planner.others, policy)
    changed = replace(planner, model=model, recipe=recipe, policy=policy, others=others)
    return changed.with_settings({})


def _with_shorter(planner: MemoryPlanner, settings: dict[str, Any]) -> MemoryPlanner:
    (length,), steps = settings.values(), planner.steps
    if steps.group:
        longest = steps.longest - (steps.response - length)
        steps = replace(steps, response=length, longest=longest, largest=longest)
    else:
        steps = replace(steps, longest=length, largest=steps.largest * length // steps.longest)
    return replace(planner, steps=steps)
