"""One step of the online loop: sample, score, learn."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from burnish.errors import NonFiniteError
from burnish.evaluation.held_out import evaluate
from burnish.evaluation.responses import Judge
from burnish.learner import Learner, Update
from burnish.objectives import ClippedPolicyLoss
from burnish.recipe.data import Role
from burnish.rewards import Context
from burnish.sampling import LocalSampler
from burnish.training.plan import OnlinePlan
from burnish.training.records import rollout_metrics, sample_records, update_metrics, with_additions
from burnish.training.rollout import Collector, Rollout
from burnish.training.trainer import StepResult

log = logging.getLogger(__name__)


class OnlineTrainer:
    def __init__(
        self, plan: OnlinePlan, learner: Learner, sampler: LocalSampler, check: Callable[[], None]
    ) -> None:
        self.learner = learner
        self._plan, self._sampler, self._check = plan, sampler, check
        self._method = method = plan.method
        self._objective = ClippedPolicyLoss(method.clip_low, method.clip_high, method.clip_dual)
        self._judge = Judge(plan.source.tokenizer, plan.rewards)
        self._collector = Collector(plan, self._judge)

    def step(self, step: int, cursor: int) -> StepResult:
        started = time.perf_counter()
        context = Context(step - 1, self._plan.steps)
        rollout = self._collect(step, cursor, context)
        updates = self._learn(step, rollout) if rollout else []
        metrics = {
            "step": step,
            **update_metrics(updates, self._objective),
            "lr": self._rate(step, max(0, len(updates) - 1)),
            **rollout_metrics(rollout, self._method.dynamic_sampling),
            **({"loss_scale": scale.value} if (scale := self.learner.loss_scale) else {}),
            **context.counts,
            "seconds": time.perf_counter() - started,
        }
        metrics = with_additions(metrics, {name: fmean(v) for name, v in context.metrics.items()})
        if rollout is None:
            return StepResult(metrics, self._collector.rows_wanted(cursor))
        return StepResult(metrics, len(rollout.sampled), list(sample_records(step, rollout)))

    def evaluate(self, role: Role, step: int) -> dict[str, float]:
        plan, recipe, sampling = self._plan, self._plan.recipe, self._plan.sampling
        if recipe.eval.temperature is not None:
            sampling = replace(sampling, temperature=recipe.eval.temperature)
        problems, context = list(plan.data[role]), Context(step, plan.steps)
        with self._sampler.serving(self.learner.weight_version) as sample:
            return evaluate(
                problems,
                recipe.eval.samples,
                self._judge,
                sample,
                sampling,
                recipe.train.seed,
                context,
            )

    def _collect(self, step: int, cursor: int, context: Context) -> Rollout | None:
        try:
            with self._sampler.serving(self.learner.weight_version) as sample:
                return self._collector.collect(step, cursor, sample, context)
        except NonFiniteError as error:
            log.warning("Step %d: %s.", step, error)
            return None

    def _learn(self, step: int, rollout: Rollout) -> list[Update]:
        temperature = self._plan.sampling.scoring_temperature
        return [
            # Once the weights have moved, the step can only be finished, not abandoned.
            self.learner.update(
                episodes,
                self._objective,
                self._rate(step, index),
                temperature,
                self._check if index == 0 else lambda: None,
            )
            for index, episodes in enumerate(self._collector.updates(rollout))
        ]

    def _rate(self, step: int, update: int) -> float:
        return self._plan.schedule.rate((step - 1) * self._method.updates + update)
