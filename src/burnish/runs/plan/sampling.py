"""Count what a run samples at a time, which decides the size of the cache."""

import math

from burnish.config import Recipe
from burnish.evaluation.showcase import SHOWCASE_SLOTS
from burnish.runs.plan.plan import Plan
from burnish.runs.plan.steps import Steps
from burnish.sampling.local.engine import cache_tokens_for


def responses_at_a_time(recipe: Recipe, steps: Steps, held_out_rows: int = 0) -> int:
    started = recipe.train.batch_size * (1 + recipe.engine.max_staleness)
    responses = max(started * steps.group, held_out_rows * recipe.eval.samples)
    return min(responses, recipe.agent.concurrency if recipe.agent else responses)


def local_load(plan: Plan, recipe: Recipe, steps: Steps, slots: int | None) -> tuple[int, int]:
    """Return the most sequences and the most tokens that a rank's local engine holds."""
    busy = cached = 0
    if (rollouts := plan.algorithm.rollouts) and slots and not recipe.engine.is_server:
        held_out = max((len(rows) for s, rows in plan.data.items() if s != "train"), default=0)
        responses = math.ceil(
            responses_at_a_time(recipe, steps, held_out) / recipe.parallel.processes
        )
        busy = min(slots, max(steps.group, responses))
        # An agent writes its own prompts, which may be of any length.
        episode = steps.longest if recipe.agent else steps.longest_row + steps.response
        cached = busy * cache_tokens_for([min(episode, steps.longest)])
        has_rounds = (
            recipe.multi_turn or recipe.engine.max_staleness or rollouts.method.dynamic_sampling
        )
        if not (held_out or has_rounds or responses > busy):
            # The cache doubles only until it holds all of them, with each prompt once.
            prompts = math.ceil(busy / steps.group) * cache_tokens_for([steps.longest_row])
            new = busy * cache_tokens_for([min(rollouts.params.max_new_tokens, steps.response)])
            cached = min(cached, 2 * (prompts + new))
    elif (shown := recipe.showcase).prompts:
        busy = min(SHOWCASE_SLOTS, len(shown.prompts) * max(1, len(shown.system_prompts)))
        cached = busy * cache_tokens_for([int(recipe.sampling.max_new_tokens)])
    for task in () if recipe.engine.is_server else plan.tasks:
        rows = min(slots or SHOWCASE_SLOTS, len(task.problems) * task.config.samples)
        busy, cached = max(busy, rows), max(cached, rows * cache_tokens_for([task.longest]))
    return busy, cached
