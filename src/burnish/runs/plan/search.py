"""Choose a job's layout: the fastest that fits, sharded no more than pays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from burnish.config import Recipe
from burnish.config.overrides import with_settings
from burnish.config.recipe import offload_conflicts
from burnish.models import ModelSpec
from burnish.models.shape import meta_model
from burnish.models.traffic import predict_traffic
from burnish.runs.plan.duration import Duration
from burnish.runs.plan.memory import SLOTS, MemoryPlanner
from burnish.runs.plan.servers import placements
from burnish.runs.plan.target import USUAL_GPUS
from burnish.trainer.config import MAX_SLOTS
from burnish.trainer.layouts import divisors, layout_choices
from burnish.trainer.parallel.checks import why_experts_stay_whole
from burnish.trainer.sizes import SAVINGS, MemoryPlan, smallest
from burnish.utils.errors import InputError

LAYOUT_KEYS = (
    *(f"parallel.{name}" for name in ("shard", "group", "expert", "frozen_shards")),
    *(f"parallel.{name}" for name in ("cpu_offload", "offload_while_sampling")),
    *(f"engine.{n}" for n in ("replicas", "tensor_parallel", "devices", "memory_share", "sleep")),
)
# The estimate is rough, so a layout must be this much faster to displace a simpler one.
_WORTHWHILE, _SAME_TIME = 1.05, 1.01
_SAME_MEMORY = 0.01  # As a fraction of the limit.


@dataclass(frozen=True)
class Choice:
    planner: MemoryPlanner
    memory: MemoryPlan

    @cached_property
    def duration(self) -> Duration:
        return Duration(self.planner, self.memory)

    @cached_property
    def recipe(self) -> Recipe:
        """The plan's recipe with the choices filled in."""
        return with_settings(self.planner.recipe, self.memory.sizes)

    @property
    def settings(self) -> dict[str, Any]:
        """What was chosen, by its keys."""
        given, keys = self.planner.plan.recipe, [*LAYOUT_KEYS, *self.planner.asked]
        found = {key: setting(self.recipe, key) for key in keys if setting(given, key) == "auto"}
        return {key: value for key, value in found.items() if value != "auto"}


def setting(recipe: Recipe, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(recipe, section), name)


def choose_layout(planner: MemoryPlanner) -> Choice:
    """Return the simplest that is about as fast as any that fits, or else the smallest."""
    found: list[Choice] = []
    for layout in _layouts(planner):
        if layout.parallel.cpu_offload and any(c.memory.has_room for c in found):
            continue  # It is the last resort.
        choices = [c for placed in _placements(layout) for c in _sizes(placed)]
        found += [_best(choices, _SAME_TIME)] if choices else []
        if choices and _is_unconstrained(found[-1]):
            break
    if not found:
        raise InputError(_why_no_layout(planner))
    return _best(found, _WORTHWHILE)


def _why_no_layout(planner: MemoryPlanner) -> str:
    if (size := int(planner.parallel.expert)) > 1:
        shards = planner.parallel.expert_shards(planner.per_node)
        for name, model in {"": planner.model, **_critics_with_experts(planner)}.items():
            if reason := why_experts_stay_whole(meta_model(model), size, shards):
                return f"parallel.expert: {f'for the {name}, ' * bool(name)}{reason}."
    return (
        "parallel: no layout suits all of the settings that are given. Set parallel.shard, and "
        "the error will name the one at fault."
    )


def _best(choices: Sequence[Choice], margin: float) -> Choice:
    suitable = [choice for choice in choices if choice.memory.has_room]
    if not suitable:
        least = smallest([choice.memory for choice in choices])
        alike = (c for c in choices if c.memory.shortages == least.shortages)
        suitable = [
            choice for choice in alike if choice.memory.overuse <= least.overuse + _SAME_MEMORY
        ]
    if len(suitable) == 1:
        return suitable[0]
    fastest = min(choice.duration.step for choice in suitable)
    return min((c for c in suitable if c.duration.step <= margin * fastest), key=_sent_in_passes)


def _sent_in_passes(choice: Choice) -> int:
    """Layouts that talk only once for each update all count as 0, so the least sharded wins."""
    passes = choice.planner.steps.passes(choice.planner.parallel, choice.memory.sizes)
    return predict_traffic(choice.planner.policy, replace(passes, updates=0)).total


def _layouts(planner: MemoryPlanner) -> Iterator[MemoryPlanner]:
    """Yield each way to shard and offload the models, from the simplest on."""
    has_frozen = any(planner.frozen.values())
    for processes in _process_counts(planner):
        sized = planner.with_settings({"parallel.processes": processes})
        asked, policy = sized.recipe.parallel, sized.policy
        frozen = divisors(processes) if has_frozen and processes > 1 else ["auto"]
        frozen = frozen if asked.frozen_shards == "auto" else [asked.frozen_shards]
        layouts = layout_choices(
            asked,
            planner.model,
            policy.hardware,
            sized.recipe.optimizer,
            sized.per_node,
            policy.sharding.whole_frozen,
            _critics_with_experts(planner).values(),
        )
        for layout, shards, parts in product(layouts, frozen, _offloads(sized)):
            settings = {"frozen_shards": shards, "offload_while_sampling": parts}
            yield sized.with_settings({"parallel": layout.model_copy(update=settings)})


def _critics_with_experts(planner: MemoryPlanner) -> dict[str, ModelSpec]:
    """Their experts are split as the policy's are."""
    critics = planner.plan.algorithm.trained_models
    return {name: model for name, model in critics.items() if planner.others[name].shape.experts}


def _process_counts(planner: MemoryPlanner) -> list[int]:
    """For a target of one node, `engine.devices: auto` also decides how many GPUs train."""
    parallel, target = planner.recipe.parallel, planner.plan.target
    is_open = "processes" not in parallel.model_fields_set
    if not (target and is_open and planner.recipe.engine.devices == "auto"):
        return [parallel.processes]
    names = ("sequence", "group", "expert", "frozen_shards", "secondary_size")
    sizes = [size for name in names if (size := getattr(parallel, name)) != "auto"]
    fewest = 2 if parallel.zero_stage else 1
    counts = range(target.gpus, fewest - 1, -1) if target.gpus <= USUAL_GPUS else [target.gpus]
    return [count for count in counts if not any(count % size for size in sizes)]


def _offloads(planner: MemoryPlanner) -> list[Any]:
    asked, engine = planner.recipe.parallel.offload_while_sampling, planner.recipe.engine
    if asked != "auto" or not (planner.on_gpus and planner.steps.group):
        return [asked]
    if engine.is_server:  # Nothing else stays away while they are awake.
        return [[], ["optimizer"]] if engine.starts_servers else [[]]
    state = ["optimizer", *["reference"] * planner.plan.algorithm.keeps_reference]
    return [[], state, [*state, "weights"]]


def _placements(planner: MemoryPlanner) -> Iterator[MemoryPlanner]:
    asked, options = planner.recipe.engine, [planner]
    if planner.servers and planner.on_gpus and asked.starts_servers:
        options = []
        for settings in placements(asked, planner.model, planner.per_node, planner.machine.gpus):
            placed = planner.with_settings({f"engine.{k}": v for k, v in settings.items()})
            assert placed.servers is not None
            options.append(placed.with_settings({"engine.sleep": placed.servers.spec.sleeps}))
    yield from (p for p in options if not any(offload_conflicts(p.parallel, p.recipe.engine)))


def _sizes(planner: MemoryPlanner) -> Iterator[Choice]:
    """Yield the largest micro-batch that fits with each kind of recomputation, or else the least.

    Recomputing more only pays where a larger micro-batch sends less, or leaves a server more.
    """
    servers, parallel = planner.servers, planner.parallel
    is_awake = servers and servers.spec.shares_gpus and not servers.spec.sleeps
    may_pay = planner.on_gpus and (is_awake or parallel.shards_params or parallel.zero_stage > 1)
    tried, fitting = [], set()
    for memory in planner.choices():
        tried.append(memory)
        if memory.has_room and (savings := tuple(map(memory.sizes.get, SAVINGS))) not in fitting:
            fitting.add(savings)
            yield Choice(planner, memory)
            if not may_pay:
                return
    if not fitting:
        yield Choice(planner, smallest(tried))


def _is_unconstrained(choice: Choice) -> bool:
    """Say whether it shards no weights and memory slows nothing, so that no other can help."""
    planner, memory = choice.planner, choice.memory
    if planner.parallel.shards_params or planner.parallel.frozen_shards != 1 or not memory.has_room:
        return False
    if is_short_of_cache(choice) or (planner.servers and planner.recipe.engine.samples_ahead):
        return False
    return memory.sizes == next(planner.choices()).sizes


def is_short_of_cache(choice: Choice) -> bool:
    """Say whether memory limits the number of responses that are sampled at a time."""
    planner, slots = choice.planner, choice.memory.sizes.get(SLOTS)
    if servers := planner.servers:
        wanted = servers.busy_slots(slots or 1) * servers.cache_bytes(servers.spec.longest, 1)
        return choice.memory.engine.get("cache", wanted) < wanted
    most = MAX_SLOTS[planner.plan.hardware.device.type]
    is_open = planner.asked.get(SLOTS) == "auto"
    return is_open and planner.local_load(slots) != planner.local_load(most)
