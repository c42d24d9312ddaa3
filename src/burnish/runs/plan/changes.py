"""The changes to a recipe that a plan may suggest, and the plans that they lead to."""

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
from burnish.runs.plan.plan import samples_locally
from burnish.runs.plan.search import LAYOUT_KEYS, Choice, choose_layout, setting
from burnish.trainer.config import estimate_memory
from burnish.trainer.layouts import divisors
from burnish.trainer.parallel.checks import check_layout, check_local_sampling
from burnish.trainer.sizes import EFFICIENT_TOKENS
from burnish.utils.errors import InputError

_SUGGESTED_RANK, _MOST_SEQUENCE = 16, 8


class Change(NamedTuple):
    settings: dict[str, Any]
    alters_learning: bool = False
    apply: Callable[[MemoryPlanner, dict[str, Any]], MemoryPlanner] = MemoryPlanner.with_settings


Advice = list[tuple[Change, Choice]]
"""Changes, each with the choice after it and those before it."""


def follow(planner: MemoryPlanner, changes: Sequence[Change]) -> Advice:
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
    if samples_locally(recipe):
        check_local_sampling(recipe.parallel, planner.model)
    if planner.servers:
        planner.servers.spec.check(only_planning=True)
        if has_images:
            planner.servers.spec.check_images()


def changes_to_auto(planner: MemoryPlanner) -> Iterator[Change]:
    recipe = planner.recipe
    yield from (Change({key: "auto"}) for key, value in planner.asked.items() if value != "auto")
    for key in (key for key in LAYOUT_KEYS if setting(recipe, key) != "auto"):
        if key == "parallel.shard" and recipe.parallel.changed("group"):
            yield Change({key: "auto", "parallel.group": "auto"})
        elif key.startswith("parallel.") or recipe.engine.starts_servers:
            yield Change({key: "auto"})


def layout_changes(planner: MemoryPlanner) -> Iterator[Change]:
    """Yield the changes that alter only rounding, from the mildest on."""
    model, parallel, engine = planner.model, planner.recipe.parallel, planner.recipe.engine
    yield from changes_to_auto(planner)
    if model.packing != "none" and model.settings.lora and planner.policy.quantization == "none":
        yield Change({"model.quantization": model.packing}, apply=_with_model)
    if parallel.zero_stage in (1, 2):
        yield Change({"parallel.stage": 3})
    is_offloaded = parallel.adam_offload or parallel.offloaded
    if parallel.zero_stage and planner.on_gpus and not is_offloaded:
        yield Change({"parallel.adam_offload": True})
    for size in divisors(parallel.processes):
        if parallel.sequence < size <= _MOST_SEQUENCE:
            yield Change({"parallel.sequence": size})
    gpus = planner.plan.target.gpus if planner.plan.target else planner.machine.gpus
    for count in divisors(gpus) if planner.on_gpus and not engine.devices else ():
        if count > parallel.processes and count % parallel.processes == 0:
            yield Change({"parallel.processes": count})
    if planner.on_gpus and planner.steps.group and not engine.url:
        yield other_engine(planner)


def other_engine(planner: MemoryPlanner) -> Change:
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


def learning_changes(planner: MemoryPlanner) -> Iterator[Change]:
    """Yield the changes that alter the result, from the least to the most."""
    recipe, shape, steps = planner.recipe, planner.policy.shape, planner.steps
    changed = partial(Change, alters_learning=True, apply=_with_model)
    if shape.routing_bytes:
        yield changed({"model.router_replay": False})
    if recipe.precision == "fp32":
        yield changed({"precision": "bf16"})
    if recipe.optimizer.name == "adamw" and not recipe.optimizer.changed("moment_dtype"):
        yield changed({"optimizer.moment_dtype": "bf16"})
    if recipe.optimizer.name in ("adamw8bit", "muon") and recipe.parallel.processes > 1:
        yield changed({"optimizer.name": "adamw"})
    if not shape.adapter:
        yield changed({"model.lora.rank": _SUGGESTED_RANK})
    elif not planner.model.stores_mxfp4 and planner.policy.quantization == "none":
        yield changed({"model.quantization": "nf4"})
    key = "sampling.max_new_tokens" if steps.group else "train.max_length"
    length = steps.response if steps.group else steps.longest
    if length // 2 >= EFFICIENT_TOKENS and not recipe.multi_turn:
        shorter: dict[str, Any] = {key: length // 2}
        if getattr(recipe.method, "overlong_buffer", 0) > length // 2:
            shorter["method.overlong_buffer"] = "auto"
        yield Change(shorter, True, _with_shorter)


def _with_model(planner: MemoryPlanner, settings: dict[str, Any]) -> MemoryPlanner:
    if rank := settings.get("model.lora.rank"):
        settings = {
            "model.lora": LoraConfig(rank=rank),
            "model.quantization": planner.model.packing,
        }
    recipe, policy = with_settings(planner.recipe, settings), planner.policy
    model = replace(planner.model, settings=recipe.model)
    model = with_run_targets(replace(model, adapter=None), recipe, {}) if rank else model
    hardware = replace(policy.hardware, precision=settings.get("precision", recipe.precision))
    shared = hardware, recipe.optimizer, planner.parallel, planner.per_node, policy.image_fraction
    critics = planner.plan.algorithm.trained_models
    others = {n: estimate_memory(_trained_like(model, c), *shared) for n, c in critics.items()}
    policy = estimate_memory(model, *shared)
    changed = replace(planner, model=model, recipe=recipe, policy=policy, others=others)
    return changed.with_settings({})


def _trained_like(policy: ModelSpec, critic: ModelSpec) -> ModelSpec:
    """A critic has an adapter, and a base in NF4, if the policy has."""
    if not (lora := policy.settings.lora):
        return critic
    is_nf4 = policy.settings.quantization == "nf4" and not critic.stores_mxfp4
    settings = {
        "lora": critic.settings.lora or LoraConfig(rank=lora.rank),
        "quantization": "nf4" if is_nf4 else critic.packing,
    }
    return replace(critic, settings=critic.settings.model_copy(update=settings))


def _with_shorter(planner: MemoryPlanner, settings: dict[str, Any]) -> MemoryPlanner:
    (length, *_), steps = settings.values(), planner.steps
    if steps.group:
        longest = steps.longest - (steps.response - length)
        steps = replace(steps, response=length, longest=longest, largest=longest)
    else:
        steps = replace(steps, longest=length, largest=steps.largest * length // steps.longest)
    return replace(planner, steps=steps)
