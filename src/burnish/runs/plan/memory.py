"""Choose the sizes that a recipe leaves open, so that the run fits in memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

from burnish.evaluation.showcase import SHOWCASE_SLOTS
from burnish.models import ModelSpec
from burnish.models.load import frozen_bytes
from burnish.models.memory import MemoryEstimate, Workload
from burnish.models.traffic import Passes, predict_traffic
from burnish.runs.plan.plan import Plan
from burnish.sampling.local.engine import cache_tokens_for
from burnish.trainer.config import MAX_SLOTS, estimate_memory
from burnish.trainer.sizes import (
    CHECKPOINTING,
    MICRO_BATCH,
    OFFLOADING,
    USABLE_MEMORY,
    MemoryPlan,
    asked_in,
    first_that_fits,
    halving,
    host_limit,
    memory_limit,
    size_choices,
    workload,
)

SLOTS = "engine.slots"
_STEPS_LOOKED_AT, _ROWS_LOOKED_AT = 200, 200_000


@dataclass(frozen=True)
class MemoryPlanner:
    plan: Plan
    policy: MemoryEstimate
    others: Mapping[str, MemoryEstimate]
    """The other models that are trained, such as a critic."""
    frozen_bytes: Mapping[str, int]
    asked: Mapping[str, Any]
    longest: int
    """The tokens in the longest sequence."""
    largest: int
    """The tokens in the largest episode, which is never split."""
    step_tokens: list[int]
    """The tokens in each of the first steps."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        algorithm, tokens = plan.algorithm, plan.data["train"].facts["tokens"]
        size = plan.recipe.train.batch_size
        size = size if plan.recipe.train.steps else min(size, len(tokens))
        count = min(_STEPS_LOOKED_AT, _ROWS_LOOKED_AT // size)
        steps = [tokens[rows] for rows in islice(plan.batches(), count)]
        largest = int(max(map(max, steps)) if plan.steps == len(steps) else tokens.max())
        totals = [int(step.sum()) for step in steps] or [math.ceil(size * tokens.mean())]
        if rollouts := algorithm.rollouts:
            each = rollouts.added_to_prompts + rollouts.method.group_size * rollouts.response_limit
            totals = [total + plan.recipe.train.batch_size * each for total in totals]
            largest = algorithm.longest_sequence
        return cls(
            plan=plan,
            policy=_estimate(plan.model, plan),
            others={name: _estimate(m, plan) for name, m in algorithm.trained_models.items()},
            frozen_bytes={name: frozen_bytes(m) for name, m in algorithm.frozen_models.items()},
            asked=asked_sizes(plan),
            longest=algorithm.longest_sequence,
            largest=largest,
            step_tokens=totals,
        )

    def keeping(self, earlier: Mapping[str, Any]) -> Self:
        """Return a planner that keeps a resumed run's choices, since sizes change rounding."""
        asked = {key: earlier.get(key, v) if v == "auto" else v for key, v in self.asked.items()}
        if asked[OFFLOADING] is True and asked[CHECKPOINTING] is False:  # One was just changed.
            asked |= {key: self.asked[key] for key in (OFFLOADING, CHECKPOINTING)}
        return replace(self, asked=asked)

    def choose(self) -> MemoryPlan:
        """Return the fastest choice that fits, or else the smallest."""
        return first_that_fits(map(self._predict, self._candidates()))

    def disk_bytes(self) -> int:
        """Return the most that checkpoints and the result take. An old one goes after a new one."""
        train, saved = self.plan.recipe.train, self.policy.saved_model
        named = sum(step < self.plan.steps for step in set(train.keep_steps))
        written = math.ceil(self.plan.steps / train.save_every) + named
        if self.plan.recipe.eval.best:
            written += self.plan.steps // (self.plan.eval_every or self.plan.steps)
        kept = written if train.keep_checkpoints == "all" else train.keep_checkpoints + 1
        kept = min(written, kept + bool(self.plan.recipe.eval.best))
        checkpoint = sum(model.saved_checkpoint for model in self._trained)
        return kept * checkpoint + (1 + min(named, written - kept)) * saved

    def traffic_bytes(self, memory: MemoryPlan) -> int:
        """Return the most that one rank sends in a step, for the updates of all trained models."""
        rollouts = self.plan.algorithm.rollouts
        updates, epochs = (rollouts.method.updates, rollouts.method.epochs) if rollouts else (1, 1)
        tokens = math.ceil(max(self.step_tokens) / self.plan.recipe.parallel.processes)
        micro_batches = updates * math.ceil(tokens / updates / memory.sizes[MICRO_BATCH])
        passes = Passes(tokens, micro_batches, updates, memory.sizes[CHECKPOINTING])
        return epochs * sum(predict_traffic(model, passes).total for model in self._trained)

    @property
    def _trained(self) -> list[MemoryEstimate]:
        return [self.policy, *self.others.values()]

    def _candidates(self) -> Iterator[dict[str, Any]]:
        asked, algorithm, at_least = self.asked, self.plan.algorithm, 1
        if algorithm.rollouts:
            # A group that is split repeats its prompt, which should be at most half of the work.
            whole = max(self.longest, 2 * algorithm.longest_row)
            at_least = math.ceil(whole / self.plan.recipe.parallel.sequence)
        for sizes in size_choices(self.policy, asked, at_least):
            yield sizes | {SLOTS: self._slots(sizes)} if SLOTS in asked else sizes

    def _slots(self, sizes: Mapping[str, Any]) -> int:
        if self.asked[SLOTS] != "auto":
            return self.asked[SLOTS]
        for slots in halving(MAX_SLOTS[self.plan.hardware.device.type], 1):
            memory = self._predict({**sizes, SLOTS: slots})
            room = memory.parts["activations"] + memory.parts.get("offloaded", 0)
            if memory.peak <= USABLE_MEMORY * memory.limit or memory.parts["cache"] <= room:
                break
        return slots

    def _predict(self, sizes: dict[str, Any]) -> MemoryPlan:
        plan, parallel = self.plan, self.plan.recipe.parallel
        # A step's micro-batches are made even.
        per_rank = (math.ceil(tokens / parallel.processes) for tokens in self.step_tokens)
        tokens = max(n // math.ceil(n / sizes[MICRO_BATCH]) for n in per_rank)
        tokens = max(tokens, math.ceil(self.largest / parallel.sequence))
        slots, cached = self._sampling(sizes)
        work = workload(sizes, tokens, self.longest, slots, cached)
        known = plan.recipe.train.max_memory, plan.target.memory_bytes if plan.target else None
        limit = min(map(int, filter(None, known)), default=0)
        limit = limit or memory_limit(plan.hardware, plan.per_node)
        parts = self.policy.parts(work) | self._other_models(work)
        parts |= self._offloaded(work, parts["reference"])
        if routing := self._routing_bytes(cached):
            place = "host" if plan.hardware.device.type == "cuda" else "routing"
            parts[place] = parts.get(place, 0) + routing
        return MemoryPlan(
            sizes, parts, limit, math.inf if plan.target else host_limit(plan.per_node)
        )

    def _sampling(self, sizes: Mapping[str, Any]) -> tuple[int, int]:
        """Return the most sequences and the most tokens that the local engine holds."""
        plan, recipe, algorithm = self.plan, self.plan.recipe, self.plan.algorithm
        slots = cached = 0
        if (rollouts := algorithm.rollouts) and not recipe.engine.is_server:
            group, new_tokens = rollouts.method.group_size, rollouts.params.max_new_tokens
            held_out = max((len(rows) for s, rows in plan.data.items() if s != "train"), default=0)
            started = recipe.train.batch_size * (1 + recipe.engine.max_staleness)
            responses = max(started * group, held_out * recipe.eval.samples)
            responses = min(responses, recipe.agent.concurrency if recipe.agent else responses)
            slots = min(sizes[SLOTS], max(group, math.ceil(responses / recipe.parallel.processes)))
            cached = cache_tokens_for([algorithm.longest_episode] * slots)
            has_rounds = (
                recipe.multi_turn or recipe.engine.max_staleness or rollouts.method.dynamic_sampling
            )
            if not (held_out or has_rounds or responses > slots * recipe.parallel.processes):
                # The cache doubles only until it holds all of them, with each prompt once.
                prompts = [algorithm.longest_row] * math.ceil(slots / group)
                cached = min(cached, 2 * cache_tokens_for([*prompts, *[new_tokens] * slots]))
        elif (shown := recipe.showcase).prompts:
            slots = min(SHOWCASE_SLOTS, len(shown.prompts) * max(1, len(shown.system_prompts)))
            cached = cache_tokens_for([int(recipe.sampling.max_new_tokens)] * slots)
        for task in () if recipe.engine.is_server else plan.tasks:
            busy = min(sizes.get(SLOTS, SHOWCASE_SLOTS), len(task.problems) * task.config.samples)
            slots, cached = max(slots, busy), max(cached, cache_tokens_for([task.longest] * busy))
        return slots, cached

    def _routing_bytes(self, cached: int) -> int:
        """Each response keeps its prompt's too. The engine's table for cached tokens doubles."""
        recipe, algorithm = self.plan.recipe, self.plan.algorithm
        if not (rollouts := algorithm.rollouts):
            return 0
        responses = (1 + recipe.engine.lag) * recipe.train.batch_size * rollouts.method.group_size
        episode = min(algorithm.longest_row + rollouts.response_limit, self.longest)
        return (responses * episode + 2 * cached) * self.policy.shape.routing_bytes

    def _offloaded(self, work: Workload, reference: int) -> dict[str, int]:
        """Only a GPU's memory is other than the host's."""
        wanted = self.plan.recipe.parallel.offload_while_sampling
        if not wanted or self.plan.hardware.device.type != "cuda":
            return {}
        trained = sum(model.offloaded(model.parts(work)) for model in self._trained)
        return {"offloaded": trained + reference * ("reference" in wanted)}

    def _other_models(self, work: Workload) -> dict[str, int]:
        """They take turns with the policy, so only what they keep between turns is added."""
        policy, kept = self.policy, ("weights", "gradients", "optimizer")
        return {
            "reference": policy.reference_bytes * self.plan.algorithm.keeps_reference,
            **{name: sum(map(m.parts(work).__getitem__, kept)) for name, m in self.others.items()},
            **self.frozen_bytes,
            "rewards": self.plan.rewards.memory_bytes,
        }


def asked_sizes(plan: Plan) -> dict[str, Any]:
    asked = asked_in(plan.recipe.train)
    return asked | {SLOTS: plan.recipe.engine.slots} if plan.algorithm.rollouts else asked


def _estimate(model: ModelSpec, plan: Plan) -> MemoryEstimate:
    recipe, images = plan.recipe, plan.data["train"].image_fraction
    return estimate_memory(
        model, plan.hardware, recipe.optimizer, recipe.parallel, plan.per_node, images
    )
