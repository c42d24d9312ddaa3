"""Predict the memory of a whole job in one layout, and choose the sizes that fit in it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from burnish.config import Recipe
from burnish.config.overrides import with_settings
from burnish.config.parallel import ParallelConfig
from burnish.models import ModelSpec
from burnish.models.load import frozen_estimate, frozen_hardware
from burnish.models.memory import MemoryEstimate, Workload, peak_bytes
from burnish.models.sharding import ShardingPlan
from burnish.runs.plan.machine import Machine
from burnish.runs.plan.plan import Plan, processes_per_node, samples_locally
from burnish.runs.plan.sampling import local_load, responses_at_a_time
from burnish.runs.plan.servers import SERVER_RUNTIME_BYTES, Servers
from burnish.runs.plan.steps import Steps
from burnish.sampling.remote.checks import EngineSpec
from burnish.trainer.config import MAX_SLOTS, estimate_memory
from burnish.trainer.sizes import (
    CHECKPOINTING,
    MICRO_BATCH,
    OFFLOADING,
    USABLE_MEMORY,
    MemoryPlan,
    asked_in,
    halving,
    size_choices,
    workload,
)

SLOTS, SHARE = "engine.slots", "engine.memory_share"
_STATE = ("weights", "gradients", "optimizer")


@dataclass(frozen=True)
class MemoryPlanner:
    plan: Plan
    recipe: Recipe
    """The plan's, with the layout. Whatever is still `auto` there counts as its plain value."""
    model: ModelSpec
    machine: Machine
    steps: Steps
    policy: MemoryEstimate
    others: Mapping[str, MemoryEstimate]
    """The other models that are trained, such as a critic."""
    frozen: Mapping[str, list[MemoryEstimate]]
    """Reward models and teachers."""
    asked: Mapping[str, Any]
    """The sizes, each of which may be `auto`."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        algorithm, recipe = plan.algorithm, plan.recipe
        critics = algorithm.trained_models
        scorers = (plan.rewards, *(task.generator.rewards for task in plan.tasks))
        frozen = {name: [model] for name, model in algorithm.frozen_models.items()}
        frozen["rewards"] = [model for scorer in scorers for model in scorer.models]
        slots = {SLOTS: recipe.engine.slots} if algorithm.rollouts else {}
        return cls(
            plan=plan,
            recipe=recipe,
            model=plan.model,
            machine=Machine.of(plan),
            steps=Steps.of(plan),
            policy=_estimate_trained(plan.model, plan),
            others={name: _estimate_trained(m, plan) for name, m in critics.items()},
            frozen={name: [*map(_estimate_frozen, models)] for name, models in frozen.items()},
            asked=asked_in(recipe.train) | slots,
        ).with_settings({})

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return the planner for other settings of `parallel` and `engine`, or other sizes."""
        recipe = with_settings(self.recipe, settings)
        parallel = recipe.parallel.resolved()
        trained = ShardingPlan(parallel, self._per_node_of(recipe))
        shared = replace(trained, whole_frozen=samples_locally(recipe))
        dense = replace(trained, settings=parallel.model_copy(update={"expert": 1}))
        groups = {"processes": parallel.processes, "group": parallel.frozen_shards}
        scoring = replace(trained, settings=ParallelConfig(shard="hybrid", **groups).resolved())
        return replace(
            self,
            recipe=recipe,
            policy=replace(self.policy, sharding=shared),
            others={
                name: replace(m, sharding=trained if m.shape.experts else dense)
                for name, m in self.others.items()
            },
            frozen={n: [replace(m, sharding=scoring) for m in ms] for n, ms in self.frozen.items()},
            asked={key: settings.get(key, value) for key, value in self.asked.items()},
        )

    def keeping(self, earlier: Mapping[str, Any]) -> Self:
        """Return a planner that keeps a resumed run's sizes, since they change rounding."""
        asked = {key: earlier.get(key, v) if v == "auto" else v for key, v in self.asked.items()}
        if asked[OFFLOADING] is True and asked[CHECKPOINTING] is False:  # One was just changed.
            asked |= {key: self.asked[key] for key in (OFFLOADING, CHECKPOINTING)}
        return replace(self, asked=asked)

    @property
    def parallel(self) -> ParallelConfig:
        return self.policy.sharding.settings

    @property
    def per_node(self) -> int:
        return self.policy.sharding.per_node

    @property
    def trained(self) -> list[MemoryEstimate]:
        return [self.policy, *self.others.values()]

    @property
    def on_gpus(self) -> bool:
        return self.plan.hardware.device.type == "cuda"

    @cached_property
    def servers(self) -> Servers | None:
        plan, recipe, rollouts = self.plan, self.recipe, self.plan.algorithm.rollouts
        if not (rollouts and recipe.engine.is_server):
            return None
        longest = max(self.steps.longest, plan.longest_task)
        spec = EngineSpec(
            config=recipe.engine,
            model=self.model,
            hardware=self.policy.hardware,
            folder=Path(recipe.output),
            longest=longest,
            context=int(recipe.train.max_length) if recipe.multi_turn else longest,
            per_node=self.per_node,
            params=rollouts.params,
        )
        spare = plan.target.gpus - self.parallel.processes if plan.target else 0
        responses = responses_at_a_time(recipe, self.steps)
        return Servers(spec, self.policy, self.machine.device_bytes, responses, spare)

    def choices(self) -> Iterator[MemoryPlan]:
        """Yield the sizes that are allowed, from the least recomputation to the most."""
        at_least = 1
        if self.steps.group:
            # A group that is split repeats its prompt, which should be at most half of the work.
            whole = max(self.steps.longest, 2 * self.steps.longest_row)
            at_least = math.ceil(whole / self.parallel.sequence)
        for sizes in size_choices(self.policy, self.asked, at_least):
            yield self._with_slots(sizes) if SLOTS in self.asked else self._predict(sizes)

    def local_load(self, slots: int | None) -> tuple[int, int]:
        return local_load(self.plan, self.recipe, self.steps, slots)

    def _per_node_of(self, recipe: Recipe) -> int:
        is_planned = recipe.parallel.processes == self.plan.recipe.parallel.processes
        return self.plan.per_node if is_planned else processes_per_node(recipe, None)

    def _with_slots(self, sizes: Mapping[str, Any]) -> MemoryPlan:
        """A server's slots take no memory of their own, since its share limits the cache."""
        most = MAX_SLOTS[self.plan.hardware.device.type]
        if self.asked[SLOTS] != "auto" or self.servers:
            slots = most if self.asked[SLOTS] == "auto" else self.asked[SLOTS]
            return self._predict({**sizes, SLOTS: slots})
        for slots in halving(most, 1):
            memory = self._predict({**sizes, SLOTS: slots})
            room = memory.parts["activations"] + memory.parts.get("offloaded", 0)
            if memory.peak <= USABLE_MEMORY * memory.limit or memory.parts["cache"] <= room:
                break
        return memory

    def _predict(self, sizes: dict[str, Any]) -> MemoryPlan:
        tokens = self.steps.largest_micro_batch(self.parallel, sizes[MICRO_BATCH])
        slots, cached = self.local_load(sizes.get(SLOTS))
        work = workload(sizes, tokens, self.steps.longest, slots, cached)
        parts = self.policy.parts(work) | self._other_models(work)
        if self.on_gpus and (wanted := self.parallel.offloaded):
            trained = sum(model.offloaded(model.parts(work)) for model in self.trained)
            parts["offloaded"] = trained + parts["reference"] * ("reference" in wanted)
        if routing := self._routing_bytes(cached):
            place = "host" if self.on_gpus else "routing"
            parts[place] = parts.get(place, 0) + routing
        machine = self.machine
        memory = MemoryPlan(sizes, parts, machine.limit, self._host(parts), machine.host_limit)
        return self._with_servers(memory, self.servers, work) if self.servers else memory

    def _other_models(self, work: Workload) -> dict[str, int]:
        """They take turns with the policy, so only what they keep between turns is added."""
        kept = {
            name: sum(map(m.parts(work).__getitem__, _STATE)) for name, m in self.others.items()
        }
        for name, models in self.frozen.items():
            kept[name] = sum(model.parts(work)["weights"] for model in models)
        return {
            "reference": self.policy.reference_bytes * self.plan.algorithm.keeps_reference,
            **kept,
        }

    def _routing_bytes(self, cached: int) -> int:
        """Each response keeps its prompt's too. The engine's table for cached tokens doubles."""
        recipe, steps = self.recipe, self.steps
        responses = (1 + recipe.engine.lag) * recipe.train.batch_size * steps.group
        episode = min(steps.longest_row + steps.response, steps.longest)
        return (
            (responses * episode + 2 * cached) * self.policy.shape.routing_bytes * bool(responses)
        )

    def _host(self, parts: Mapping[str, int]) -> dict[str, int]:
        """Return what the first node keeps in CPU memory beside its GPUs."""
        if not self.on_gpus:
            return {}
        each = {
            "activations and routing": parts["host"],
            "offloaded state": parts.get("offloaded", 0) + self.state_on_host,
        }
        return {name: size * self.per_node for name, size in each.items()}

    @cached_property
    def state_on_host(self) -> int:
        """The bytes that `cpu_offload` or `adam_offload` keep off each GPU."""
        if not (self.parallel.cpu_offload or self.parallel.adam_offload):
            return 0
        work, off = Workload(1, 1, False), {"parallel.cpu_offload": False}
        without = self.with_settings(off | {"parallel.adam_offload": False})
        here, all_of_it = (
            sum(model.parts(work)[name] for model in planner.trained for name in _STATE)
            for planner in (self, without)
        )
        return max(0, all_of_it - here)

    def _with_servers(self, memory: MemoryPlan, servers: Servers, work: Workload) -> MemoryPlan:
        spec, parts, slots = servers.spec, dict(memory.parts), memory.sizes[SLOTS]
        if not self.on_gpus:  # They take the same memory as the ranks.
            held = servers.replicas * (self.policy.weights + parts["runtime"]) // self.per_node
            return replace(memory, parts=parts | {"engine": held} if not spec.config.url else parts)
        parts["runtime"] += servers.sender_bytes
        beside = self._between_steps(parts, work) + servers.sync_bytes
        if not spec.sleeps:
            beside = max(beside, peak_bytes(parts))
        share = servers.choose_share(slots, USABLE_MEMORY * memory.limit - beside)
        engine, host = servers.parts(slots, share), dict(memory.host)
        if spec.shares_gpus:
            parts["engine"] = sum(engine.values())
            beside += parts["engine"]
            if spec.sleeps:
                parts["engine_asleep"] = SERVER_RUNTIME_BYTES
        if spec.sleeps and spec.config.starts_servers:
            host["sleeping servers"] = servers.replicas * self.policy.weights
        if spec.sync == "disk":
            in_memory = str(spec.config.weights_folder).startswith("/dev/shm")
            size = self.policy.saved_model
            host["weight sync"] = min(size, servers.bucket_bytes) + 2 * size * in_memory
        return replace(
            memory,
            sizes=memory.sizes | {SHARE: share} if spec.config.starts_servers else memory.sizes,
            parts=parts,
            host=host,
            engine=engine,
            serving_peak=beside,
            engine_shortage=servers.shortage(slots, share),
        )

    def _between_steps(self, parts: Mapping[str, int], work: Workload) -> int:
        """Return what training holds beside waking servers.

        Weights count even if they are offloaded, since they return to be sent and to be compared.
        """
        held = peak_bytes({**parts, "activations": 0, "cache": 0, "loading": 0})
        away = [part for part in self.parallel.offloaded if part == "optimizer"]
        for model in self.trained:
            settings = model.sharding.settings.model_copy(update={"offload_while_sampling": away})
            model = replace(model, sharding=replace(model.sharding, settings=settings))
            held -= model.passing_bytes + model.offloaded(model.parts(work))
        return held


def _estimate_trained(model: ModelSpec, plan: Plan) -> MemoryEstimate:
    recipe, images = plan.recipe, plan.data["train"].image_fraction
    return estimate_memory(
        model, plan.hardware, recipe.optimizer, recipe.parallel.resolved(), plan.per_node, images
    )


def _estimate_frozen(model: ModelSpec) -> MemoryEstimate:
    estimate = frozen_estimate(model, frozen_hardware(model, "cpu"))  # Only its dtype matters.
    return replace(estimate, shape=replace(estimate.shape, trainable=0), image_fraction=0)
