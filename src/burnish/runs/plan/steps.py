"""Count the work of a run's steps, whatever the layout: rows, tokens and arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

from burnish.config.data import Split
from burnish.config.parallel import ParallelConfig
from burnish.data import Dataset
from burnish.models.shape import ModelShape
from burnish.models.traffic import Passes
from burnish.runs.plan.plan import Plan
from burnish.trainer.sizes import CHECKPOINTING, MICRO_BATCH

_STEPS_LOOKED_AT, _ROWS_LOOKED_AT = 200, 200_000


class Tokens(NamedTuple):
    """What a pass computes: tokens, those that the head predicts, and pairs that attend."""

    inputs: float
    targets: float
    pairs: float

    @classmethod
    def of_mean_row(cls, rows: Dataset[Any], added: int) -> Self:
        tokens, trained, longest = (rows.facts[name] for name in ("tokens", "trained", "longest"))
        pairs = (tokens * (longest / 2)).mean()
        return cls(float(tokens.mean()) + added, float(trained.mean()), float(pairs))

    def flops(self, shape: ModelShape) -> float:
        attending = max(0, shape.layers - shape.recurrent.layers)
        routed = shape.experts * shape.experts_per_token / (shape.expert_count or 1)
        products = self.inputs * (shape.linear + routed) + self.targets * shape.head * shape.width
        return 2 * products + 4 * self.pairs * attending * shape.query_width


@dataclass(frozen=True)
class Steps:
    rows: float
    """The rows of a mean step."""
    mean_rows: Mapping[Split, Tokens]
    totals: frozenset[int]
    """The numbers of tokens that the first steps have."""
    longest_row: int
    longest: int
    """The tokens in the longest sequence."""
    largest: int
    """The tokens in the largest episode, which is never split."""
    group: int = 0
    """The responses to each row, which are all taken to have `response` tokens."""
    response: int = 0
    updates: int = 1
    epochs: int = 1

    @classmethod
    def of(cls, plan: Plan) -> Self:
        algorithm, tokens = plan.algorithm, plan.data["train"].facts["tokens"]
        train, rollouts = plan.recipe.train, algorithm.rollouts
        size = train.batch_size if train.steps else min(train.batch_size, len(tokens))
        count = min(_STEPS_LOOKED_AT, _ROWS_LOOKED_AT // size)
        steps = [tokens[rows] for rows in islice(plan.batches(), count)]
        largest = int(max(map(max, steps)) if plan.steps == len(steps) else tokens.max())
        totals = {int(step.sum()) for step in steps} or {math.ceil(size * tokens.mean())}
        added, sampled = 0, {}
        if rollouts:
            method, added = rollouts.method, rollouts.added_to_prompts
            each = added + method.group_size * rollouts.response_limit
            totals, largest = {n + size * each for n in totals}, algorithm.longest_sequence
            sampled = {"group": method.group_size, "response": rollouts.response_limit}
            sampled |= {"updates": method.updates, "epochs": method.epochs}
        return cls(
            rows=size if train.steps else len(tokens) / math.ceil(len(tokens) / size),
            mean_rows={s: Tokens.of_mean_row(rows, added) for s, rows in plan.data.items() if rows},
            totals=frozenset(totals),
            longest_row=algorithm.longest_row,
            longest=algorithm.longest_sequence,
            largest=largest,
            **sampled,
        )

    def tokens(self, split: Split, rows: float, responses: int) -> Tokens:
        """Count so many mean rows, each with so many responses that reach their limit."""
        row, new = self.mean_rows[split], responses * self.response
        pairs = row.pairs + new * (row.inputs + self.response / 2)
        return Tokens(rows * (row.inputs + new), rows * (row.targets + new), rows * pairs)

    def largest_micro_batch(self, parallel: ParallelConfig, budget: int) -> int:
        """Return a rank's most tokens. A step's micro-batches are made even."""
        per_rank = (math.ceil(total / parallel.processes) for total in self.totals)
        even = max(tokens // math.ceil(tokens / budget) for tokens in per_rank)
        return max(even, math.ceil(self.largest / parallel.sequence))

    def passes(self, parallel: ParallelConfig, sizes: Mapping[str, Any]) -> Passes:
        """Return a rank's training passes in the largest step. An episode is never split."""
        ranks, tokens = parallel.processes // parallel.sequence, max(self.totals) / self.updates
        budget, rows = sizes[MICRO_BATCH] * parallel.sequence, math.ceil(self.rows) / self.updates
        count = min(tokens / budget, rows * max(1, self.group))
        if self.group:
            prompt = self.mean_rows["train"].inputs
            together = max(1, (budget - prompt) // self.response)
            if together < self.group:  # Each micro-batch then repeats a prompt.
                count = rows * self.group / together
                tokens += (count - rows) * prompt
        updates = self.updates * self.epochs
        return Passes(
            tokens=math.ceil(updates * tokens / parallel.processes),
            micro_batches=updates * math.ceil(count / ranks),
            updates=updates,
            checkpointing=sizes[CHECKPOINTING],
        )

    @property
    def old_scorings(self) -> float:
        """The fraction of a batch that is scored before the updates: all but the first's part."""
        return 1 - 1 / self.updates
