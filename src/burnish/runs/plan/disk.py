"""Predict what a run writes: its checkpoints, and their copies on the way to the disk."""

import math

from burnish.runs.plan.memory import MemoryPlanner


def disk_bytes(planner: MemoryPlanner) -> int:
    """Return the most that checkpoints and the result take. An old one goes after a new one."""
    plan, train = planner.plan, planner.recipe.train
    named = sum(step < plan.steps for step in set(train.keep_steps))
    written = math.ceil(plan.steps / train.save_every) + named
    if plan.recipe.eval.best:
        written += plan.steps // (plan.eval_every or plan.steps)
    kept = written if train.keep_checkpoints == "all" else train.keep_checkpoints + 1
    kept = min(written, kept + bool(plan.recipe.eval.best))
    models = 1 + min(named, written - kept)
    return kept * _checkpoint_bytes(planner) + models * planner.policy.saved_model


def staged_bytes(planner: MemoryPlanner) -> int:
    """Return a node's part of a checkpoint. It waits in CPU memory, as far as there is room."""
    return _checkpoint_bytes(planner) * planner.per_node // planner.parallel.processes


def _checkpoint_bytes(planner: MemoryPlanner) -> int:
    return sum(model.saved_checkpoint for model in planner.trained)
