"""Add up what one rank sends in a step, for all of a job's models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from burnish.models.traffic import Passes, Traffic, Transfer, predict_traffic
from burnish.runs.plan.memory import MemoryPlanner


def step_passes(planner: MemoryPlanner, sizes: Mapping[str, Any]) -> Passes:
    """Return the policy's passes on one rank, in the largest step."""
    steps = planner.steps
    passes = steps.passes(planner.parallel, sizes)
    return replace(
        passes, scorings=policy_scorings(planner) / steps.epochs, gathers=steps.group > 0
    )


def policy_scorings(planner: MemoryPlanner) -> float:
    """Return how often a batch is scored by the reference, or by the policy before its updates."""
    algorithm = planner.plan.algorithm
    has_reference = algorithm.keeps_reference or getattr(algorithm, "uses_reference", False)
    return has_reference + planner.steps.old_scorings


def step_traffic(planner: MemoryPlanner, sizes: Mapping[str, Any]) -> Traffic:
    passes, steps = step_passes(planner, sizes), planner.steps
    total = predict_traffic(planner.policy, passes)
    for model in planner.others.values():
        total += predict_traffic(
            model, replace(passes, scorings=steps.old_scorings / steps.epochs, gathers=0)
        )
    # A sharded reward model or teacher is gathered for each micro-batch that it scores.
    for model in (model for models in planner.frozen.values() for model in models):
        for group in (group for group in model.groups if group.gathering != "never"):
            size, near = group.shards.size, group.shards.on_one_node(planner.per_node)
            sent = group.count * model.hardware.dtype.itemsize * (1 - 1 / size)
            sent *= passes.micro_batches / steps.epochs
            total += Traffic((Transfer("all_gather", sent, sent / near if near < size else 0),))
    return total
