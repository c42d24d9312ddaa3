"""GRPO, DAPO, GSPO, RLOO and REINFORCE++. PPO and distillation extend this loop.

The methods differ only in their settings, their estimator (`losses/advantages.py`) and their
surrogate loss (`losses/policy.py`).
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from burnish.algorithms.common.base import LoadContext, RunSpec, StepResult
from burnish.algorithms.common.minibatches import (
    TrainBatch,
    Update,
    concatenate,
    policy_metrics,
    update_metrics,
    with_value,
)
from burnish.algorithms.common.online import OnlineAlgorithm, RlConfigT
from burnish.algorithms.common.plugins import checked_estimator, checked_policy_loss
from burnish.algorithms.common.pretrain import PretrainMix
from burnish.batch import Episode
from burnish.losses.advantages import ESTIMATORS, Experience, whiten_advantages
from burnish.losses.kl import adapted_coefficient, kl_estimate
from burnish.losses.policy import SURROGATES, PolicyLoss
from burnish.losses.reward_shaping import RewardNormalizer
from burnish.rollouts.metrics import rollout_metrics, sample_records, with_logged
from burnish.rollouts.rollout import Rollout
from burnish.utils import interrupt
from burnish.utils.timer import Timer

log = logging.getLogger(__name__)

# Beyond it, the square of a gradient overflows fp32.
_LARGEST_ADVANTAGE = 1e18
# This is well beyond what half precision does to a token's probability.
_WIDE_CLIP = 0.1


class PolicyGradient(OnlineAlgorithm[RlConfigT]):
    has_values = False
    """Whether a critic's values are given to the estimator."""
    warmup_steps = 0
    """The number of steps at the start in which the policy is not updated."""

    def __init__(self, run: RunSpec) -> None:
        super().__init__(run)
        method = self.method
        self.estimator, surrogate = ESTIMATORS[method.estimator], SURROGATES.get(str(method.loss))
        if method.advantage:
            code = self.load_user_code("method.advantage", method.advantage)
            self.estimator = checked_estimator(code, method, self.has_values)
        if surrogate is None:
            surrogate = checked_policy_loss(self.load_user_code("method.loss", method.loss), method)
        self.loss = PolicyLoss(method, surrogate)
        self.pretrain = PretrainMix(run, method.pretrain) if method.pretrain else None
        if self.pretrain:
            self.extra_data["pretrain"] = self.pretrain.rows
            self.fingerprints["method.pretrain.data"] = self.pretrain.rows.fingerprint
        self.keeps_reference = method.kl is not None
        self.kl_coef, self.normalizer = method.kl.coef if method.kl else 0.0, RewardNormalizer()

    def step(self, step: int, cursor: int) -> StepResult:
        self.timer, before = Timer(), self.updates_applied
        with (
            self.queue.take(step, cursor, self.timer) as rollout,
            interrupt.deferred(once=lambda: self.updates_applied > before),
        ):
            result = self.learn(rollout) if rollout.groups else self._skipped(rollout)
        return replace(result, metrics=result.metrics | self.timer.metrics())

    def learn(self, rollout: Rollout) -> StepResult:
        """Compute a rollout's advantages, and update the policy with them."""
        method, staleness = self.method, rollout.staleness(self.trainer.weight_version)
        batch = self.make_batch(rollout)

        scores, normalizer = batch.scores, self.normalizer
        if method.reward_norm != "none":
            normalizer = normalizer.including(scores)
            scores = normalizer.normalize(scores, center=method.reward_norm == "standardize")
        scores = _clamp(scores, method.reward_clip)
        experience = Experience.of(scores, rollout.lengths, self.kl_penalties(batch))

        advantages = self.compute_advantages(batch, experience)
        advantages = whiten_advantages(advantages) if method.whiten else advantages
        batch["advantage"] = advantages = _clamp(advantages, method.advantage_clip)
        _warn_if_huge(advantages, rollout.step)

        with self.timer.timing("update"):
            metrics = self.update_policy(batch)

        # Only now, so that a checkpoint after a failed step has the state from before it.
        self.normalizer = normalizer
        if method.kl and math.isfinite(kl := batch.metrics["kl"]):
            self.kl_coef = adapted_coefficient(self.kl_coef, kl, len(batch.episodes), method.kl)
        metrics |= staleness if self.run.recipe.engine.samples_ahead else {}
        return self._report(rollout, batch, experience, metrics)

    def make_batch(self, rollout: Rollout) -> TrainBatch:
        return TrainBatch.of(rollout, self.rollouts.scores(rollout), self.rollouts)

    def kl_penalties(self, batch: TrainBatch) -> Tensor | float:
        """Score the batch with the reference, and return what the KL takes off each reward."""
        if not (kl := self.method.kl):
            return 0.0
        reference = sampled = batch["sampler_logprob"]
        with self.timer.timing("reference"):
            if self.trainer.weight_version:  # Until then, the policy is its own reference.
                reference = concatenate(
                    self.trainer.target_logprobs(batch.episodes, reference=True)
                )
        batch["reference_logprob"] = reference
        estimates = kl_estimate(sampled, reference, kl.formula)
        batch.metrics |= {"kl": estimates.mean().item(), "kl_coef": self.kl_coef}
        return self.kl_coef * estimates if kl.where == "reward" else 0.0

    def compute_advantages(self, batch: TrainBatch, experience: Experience) -> Tensor:
        """Return one advantage for each token."""
        return experience.per_token(self.estimator(experience, self.method))

    def update_policy(self, batch: TrainBatch) -> dict[str, Any]:
        """Take an optimizer step on each minibatch, in each epoch."""
        if batch.step <= self.warmup_steps:
            return {"loss": 0.0, "grad_norm": 0.0, "skipped": 0, "lr": 0.0}
        kl_coef = self.kl_coef if self.method.kl and self.method.kl.where == "loss" else 0.0
        on_policy = replace(self.loss, kl_coef=kl_coef)
        off_policy = replace(on_policy, old="old_logprob")
        minibatches = [self._with_gradient(part, on_policy) for part in batch.minibatches()]
        minibatches[1:] = [self._with_old_logprobs(minibatch) for minibatch in minibatches[1:]]
        updates: list[Update] = []
        for _ in range(self.method.epochs):
            for minibatch in minibatches:
                number = self._update_number(batch.step) + len(updates)
                loss, lr = off_policy if updates else on_policy, self.run.schedule.rate(number)
                result = self.trainer.forward_backward(minibatch, loss)
                ptx = self.pretrain.forward_backward(self.trainer, number) if self.pretrain else 0.0
                stats = self.trainer.optim_step(lr)
                if not updates:  # The first update's own pass gives its old log-probabilities.
                    minibatches[0] = with_value(minibatch, "old_logprob", result.target_logprobs)
                updates.append(Update(minibatch, result, stats, lr, ptx))
        return update_metrics(updates) | policy_metrics(updates, off_policy)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        engine = self.run.recipe.engine
        if (engine.samples_ahead or engine.is_server) and self.method.importance == "none":
            yield (
                "method.importance: with none, nothing corrects for how the sampler's model "
                "differs."
            )

    def save(self, checkpoint: Path) -> dict[str, Any]:
        running = {"kl_coef": self.kl_coef, "rewards": asdict(self.normalizer)}
        return super().save(checkpoint) | {"running": running}

    def load(self, context: LoadContext) -> None:
        super().load(context)
        if running := context.checkpoint and context.checkpoint.state.get("running"):
            self.kl_coef = running["kl_coef"]
            self.normalizer = RewardNormalizer(**running["rewards"])

    def _with_gradient(self, episodes: Sequence[Episode], loss: PolicyLoss) -> list[Episode]:
        """Leave out the episodes whose pass would change nothing."""
        weighted = (episode for episode in episodes if episode.values["weight"].any())
        return [e for e in weighted if loss.has_gradient(e) or self.run.recipe.model.router_loss]

    def _with_old_logprobs(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The sampler's need no pass, but a narrow clip would take their rounding for a change."""
        method, recipe = self.method, self.run.recipe
        is_wide = min(method.clip_low, method.clip_high) >= _WIDE_CLIP
        rounds = recipe.precision != "fp32" or (recipe.train.tf32 and recipe.device == "cuda")
        is_exact = not (rounds or recipe.engine.is_server or recipe.engine.samples_ahead)
        if method.importance == "none" and (is_wide or is_exact):
            return [e.with_values(old_logprob=e.values["sampler_logprob"]) for e in episodes]
        return with_value(episodes, "old_logprob", self.trainer.target_logprobs(episodes))

    def _update_number(self, step: int) -> int:
        """Return the number of the step's first update, counted from 0."""
        return (step - 1 - self.warmup_steps) * self.method.updates_per_step

    def _skipped(self, rollout: Rollout) -> StepResult:
        number = self._update_number(rollout.step)
        lr = self.run.schedule.rate(number) if number >= 0 else 0.0
        unknown = dict.fromkeys(("loss", "grad_norm", "reward", "response_length"), math.nan)
        metrics = {"step": rollout.step, "skipped": 1, "tokens": 0, **unknown, "lr": lr}
        return StepResult(metrics, rollout.rows)

    def _report(
        self,
        rollout: Rollout,
        batch: TrainBatch,
        experience: Experience,
        updated: Mapping[str, Any],
    ) -> StepResult:
        metrics = {"step": rollout.step, **updated, **rollout_metrics(rollout, self.rollouts)}
        metrics |= batch.metrics | self.timer.metrics()
        metrics["skipped"] += metrics.pop("critic_skipped", 0)
        logged = {name: fmean(values) for name, values in rollout.context.metrics.items()}
        lengths, advantages = rollout.lengths, batch["advantage"]
        sums = advantages.new_zeros(lengths.numel()).index_add(0, experience.episode, advantages)
        means = sums.view_as(lengths) / lengths.clamp(min=1)
        samples = sample_records(rollout, self.rollouts, means)
        return StepResult(with_logged(metrics, logged), rollout.rows, list(samples))


def _clamp(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


def _warn_if_huge(advantages: Tensor, step: int) -> None:
    if (advantages.abs() > _LARGEST_ADVANTAGE).any():
        log.warning(
            "Step %d: an advantage of %.3g is too large to learn from. Scale the rewards down, "
            "or set method.reward_clip.",
            step,
            advantages.abs().max(),
        )
