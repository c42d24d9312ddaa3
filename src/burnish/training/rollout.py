"""One step's experience: sample groups, score them, and turn them into weighted episodes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.batch import Episode
from burnish.errors import TrainingError
from burnish.evaluation.responses import Group, Judge
from burnish.objectives import group_advantages, has_signal, loss_weights, overlong_penalties
from burnish.rewards import Context
from burnish.sampling import Sample
from burnish.seeds import derive_seed
from burnish.training.plan import OnlinePlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]
    """The groups to learn from."""
    sampled: list[Group]
    """Those and the ones that dynamic sampling dropped."""
    penalties: Tensor
    advantages: Tensor
    """[groups, samples], like `penalties`."""


class Collector:
    def __init__(self, plan: OnlinePlan, judge: Judge) -> None:
        self._plan, self._judge, self._method = plan, judge, plan.method
        self._problems, self._order = plan.data["train"], plan.order

    def rows_wanted(self, cursor: int) -> int:
        if self._method.dynamic_sampling:
            return self._plan.recipe.train.batch_size
        return len(self._plan.rows_at(cursor))

    def collect(self, step: int, cursor: int, sample: Sample, context: Context) -> Rollout:
        """Takes one row from the data, starting at `cursor`, for each group that it samples."""

        def draw(start: int, count: int) -> list[Group]:
            seed, rows = self._plan.recipe.train.seed, range(cursor + start, cursor + start + count)
            problems = [(derive_seed(seed, step, r), self._problems[self._order[r]]) for r in rows]
            size, settings = self._method.group_size, self._plan.sampling
            return self._judge.attempt(problems, size, sample, settings, context)

        wanted = self.rows_wanted(cursor)
        groups = sampled = draw(0, wanted)
        if self._method.dynamic_sampling:
            for _ in range(self._method.max_rounds - 1):
                found = len(_with_signal(sampled))
                if found >= wanted:
                    break
                # As many as should fill the batch, at the rate at which groups have had signal.
                needed = math.ceil((wanted - found) * len(sampled) / found) if found else wanted
                sampled = sampled + draw(len(sampled), min(needed, wanted))
            groups = _with_signal(sampled)[:wanted]
            self._report_shortfall(step, groups, sampled, wanted)
        return self._with_advantages(groups, sampled)

    def _with_advantages(self, groups: list[Group], sampled: list[Group]) -> Rollout:
        plan = self._plan
        penalties = overlong_penalties(
            _lengths(groups),
            plan.sampling.max_new_tokens,
            self._method.buffer_tokens(plan.sampling.max_new_tokens),
            self._method.overlong_penalty,
        )
        return Rollout(groups, sampled, penalties, group_advantages(rewards_of(groups) + penalties))

    def _report_shortfall(
        self, step: int, groups: Sequence[Group], sampled: Sequence[Group], wanted: int
    ) -> None:
        rounds = self._method.max_rounds
        if not groups:
            raise TrainingError(
                f"Step {step}: no group has signal. In {rounds} rounds of dynamic sampling, the "
                f"responses to each of {len(sampled)} prompts all had the same reward (on average "
                f"{rewards_of(sampled).nanmean():.3g}). The problems may be too hard or too easy, "
                "or the reward may be wrong. Check it, or raise method.group_size, "
                "method.max_rounds or sampling.max_new_tokens."
            )
        if len(groups) < wanted:
            log.warning(
                "Step %d: only %d of %d groups have signal after %d rounds; training on those.",
                *(step, len(groups), wanted, rounds),
            )

    def updates(self, rollout: Rollout) -> list[list[Episode]]:
        """The episodes of each optimizer update, with their weights fixed before any split."""
        indices = torch.arange(len(rollout.groups))
        parts = indices.tensor_split(min(self._method.updates, len(indices)))
        return [self._episodes(rollout, part.tolist(), stale=i > 0) for i, part in enumerate(parts)]

    def _episodes(self, rollout: Rollout, indices: list[int], stale: bool) -> list[Episode]:
        groups = [rollout.groups[index] for index in indices]
        weights = loss_weights(_lengths(groups).flatten(), self._method.average).tolist()
        advantages = rollout.advantages[indices].flatten().tolist()
        outcomes = [outcome for group in groups for outcome in group]
        # The old log-probabilities need no pass: they are the sampler's, or, while the weights
        # have not moved, the trainer's own. Nor does an episode without advantage need one.
        name = "old_logprob" if stale else "sampler_logprob"
        return [
            Episode.from_response(outcome.problem.tokens, outcome.response.tokens).with_values(
                advantage=advantage, weight=weight, **{name: outcome.response.logprobs}
            )
            for outcome, advantage, weight in zip(outcomes, advantages, weights, strict=True)
            if advantage != 0
        ]


def rewards_of(groups: Sequence[Group]) -> Tensor:
    rewards = [[o.score.reward for o in group] for group in groups]
    filled = [[math.nan if reward is None else reward for reward in group] for group in rewards]
    return torch.tensor(filled, dtype=torch.float64)


def _lengths(groups: Sequence[Group]) -> Tensor:
    return torch.tensor([[len(o.response.tokens) for o in group] for group in groups])


def _with_signal(groups: Sequence[Group]) -> list[Group]:
    return [g for g, signal in zip(groups, has_signal(rewards_of(groups)), strict=True) if signal]
