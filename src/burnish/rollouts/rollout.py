"""Generate one step's rollout: a scored group for each prompt, with dynamic sampling."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from burnish.config import Recipe
from burnish.config.methods import RlConfig
from burnish.data import Dataset, Prompt, RowOrder
from burnish.losses.advantages import has_signal
from burnish.losses.reward_shaping import overlong_penalties
from burnish.rewards import RewardContext
from burnish.rollouts.generator import TrajectoryGenerator
from burnish.rollouts.trajectory import Group, Trajectory, flatten_groups
from burnish.sampling import SamplingParams
from burnish.utils.errors import ServiceUnavailable, TrainingError
from burnish.utils.seeds import derive_seed

log = logging.getLogger(__name__)


class NoSignal(TrainingError):
    """Dynamic sampling found nothing more to learn from, so the run ends with what it has."""


@dataclass
class Rollout:
    step: int
    """The step that learns from it."""
    cursor: int
    rows: int
    """The number of rows that it took from the data, starting at `cursor`."""
    weight_version: int
    context: RewardContext
    """What the rewards logged."""
    groups: list[Group] = field(default_factory=list)
    """The groups to learn from. There are none if the model's outputs were not finite."""
    sampled: list[Group] = field(default_factory=list)
    """Those groups, and the ones that dynamic sampling dropped."""

    def staleness(self, version: int) -> dict[str, float]:
        """Return by how many updates its oldest token, and its average one, trail these weights."""
        turns = [turn for trajectory in flatten_groups(self.groups) for turn in trajectory.turns]
        ages = [version - old for turn in turns for old in turn.weight_versions] or [0]
        return {"stale_updates": max(ages), "mean_stale_updates": fmean(ages)}

    def table(self, value: Callable[[Trajectory], object]) -> Tensor:
        """Return a value of each trajectory, as [groups, samples]."""
        return torch.tensor([[value(trajectory) for trajectory in group] for group in self.groups])

    @cached_property
    def lengths(self) -> Tensor:
        return self.table(lambda trajectory: len(trajectory.tokens))


GroupSource = Callable[[Rollout, int, int], Awaitable[list[Group]]]
"""Given how many groups a rollout has taken and how many more it needs, this returns them."""


@dataclass(frozen=True)
class RolloutGenerator:
    recipe: Recipe
    method: RlConfig
    trajectories: TrajectoryGenerator
    params: SamplingParams
    prompts: Dataset[Prompt]
    order: RowOrder
    rows_at: Callable[[int], list[int]]
    """Returns the rows of the batch that starts at a cursor."""

    @property
    def response_limit(self) -> int:
        """The most tokens that may follow a prompt."""
        multi_turn = self.recipe.multi_turn
        return int(multi_turn.max_tokens) if multi_turn else self.params.max_new_tokens

    @cached_property
    def added_to_prompts(self) -> int:
        """The tokens that an environment's tools and opening add, going by the first prompt."""
        first = self.prompts[0]
        return max(0, len(self.trajectories.opening(first)) - len(first.tokens))

    def groups_wanted(self, cursor: int) -> int:
        dynamic = self.method.dynamic_sampling
        return self.recipe.train.batch_size if dynamic else len(self.rows_at(cursor))

    def prompt_at(self, cursor: int) -> Prompt:
        return self.prompts[self.order[cursor]]

    def seeded_prompt(self, step: int, cursor: int) -> tuple[int, Prompt]:
        return derive_seed(self.recipe.train.seed, step, cursor), self.prompt_at(cursor)

    def new_rollout(self, step: int, cursor: int, weight_version: int, steps: int) -> Rollout:
        context = RewardContext(step - 1, steps)
        return Rollout(step, cursor, self.groups_wanted(cursor), weight_version, context)

    async def generate(self, rollout: Rollout, source: GroupSource | None = None) -> None:
        """Fill in the rollout. It takes one row from the data for each group that it samples."""
        wanted, source = self.groups_wanted(rollout.cursor), source or self._sample_groups
        groups = sampled = await source(rollout, 0, wanted)
        if self.method.dynamic_sampling:
            for _ in range(self.method.max_rounds - 1):
                if (found := len(_with_signal(sampled))) >= wanted:
                    break
                # As many as should fill the batch, at the rate at which groups have had signal.
                needed = math.ceil((wanted - found) * len(sampled) / found) if found else wanted
                sampled += await source(rollout, len(sampled), min(needed, wanted))
            groups = _with_signal(sampled)[:wanted]
            self._report_shortfall(rollout.step, groups, sampled, wanted)
        if forced := sum(not (t.sequences or t.failure) for t in flatten_groups(groups)):
            rollout.context.counts["forced_episodes"] = forced
        rollout.groups, rollout.sampled, rollout.rows = groups, sampled, len(sampled)

    def length_penalties(self, rollout: Rollout) -> Tensor:
        method, limit = self.method, self.response_limit
        spent = rollout.table(lambda trajectory: trajectory.tokens_spent)
        return overlong_penalties(
            spent, limit, method.buffer_tokens(limit), method.overlong_penalty
        )

    def scores(self, rollout: Rollout) -> Tensor:
        """Return rewards plus length penalties, as [groups, samples]. NaN marks the unscored."""
        # A constraint may have forced all of an episode's tokens, so that none can take its reward.
        penalties = self.length_penalties(rollout).masked_fill(rollout.lengths == 0, math.nan)
        if self.method.learns_from_rewards(self.recipe):
            return _rewards(rollout.groups) + penalties
        failed = rollout.table(lambda trajectory: trajectory.finish_reason == "failure")
        return penalties.masked_fill(failed, math.nan)

    async def _sample_groups(self, rollout: Rollout, taken: int, count: int) -> list[Group]:
        first, n = rollout.cursor + taken, self.method.group_size
        prompts = [self.seeded_prompt(rollout.step, first + index) for index in range(count)]
        return await self.trajectories.scored_groups(prompts, n, self.params, rollout.context)

    def _report_shortfall(
        self, step: int, groups: Sequence[Group], sampled: Sequence[Group], wanted: int
    ) -> None:
        rounds = self.method.max_rounds
        if not groups and 2 * (missing := _rewards(sampled).isnan()).sum() > missing.numel():
            raise ServiceUnavailable(
                f"Step {step}: in {rounds} rounds of dynamic sampling, most responses got no "
                "score. Once the reward works, the same command resumes the run."
            )
        if not groups:
            cause = (
                f"no group has signal. In {rounds} rounds of dynamic sampling, the responses to "
                f"each of {len(sampled)} prompts all had the same reward (on average "
                f"{_rewards(sampled).nanmean():.3g})."
            )
            if step > 1:
                raise NoSignal(cause)
            raise TrainingError(
                f"Step 1: {cause} The problems may be too hard or too easy, or the reward may be "
                "wrong. Check it, or raise method.group_size, method.max_rounds or "
                "sampling.max_new_tokens."
            )
        if len(groups) < wanted:
            log.warning(
                "Step %d: only %d of %d groups have signal after %d rounds; training on those.",
                *(step, len(groups), wanted, rounds),
            )


def _rewards(groups: Sequence[Group]) -> Tensor:
    """Distillation also learns from an episode that has no reward, if none was due."""
    rewards = [[math.nan if t.unscored else t.score.reward or 0.0 for t in g] for g in groups]
    return torch.tensor(rewards, dtype=torch.float64)


def _with_signal(groups: Sequence[Group]) -> list[Group]:
    return [g for g, signal in zip(groups, has_signal(_rewards(groups)), strict=True) if signal]
