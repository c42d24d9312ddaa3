"""On-policy distillation: the policy gradient, with a teacher's term in each token's advantage."""

import math
from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from burnish.algorithms.common.base import LoadContext, RunSpec
from burnish.algorithms.common.extra_models import (
    check_context,
    check_images,
    load_beside,
    open_extra_model,
    with_policys_processor,
)
from burnish.algorithms.common.minibatches import TrainBatch, concatenate
from burnish.algorithms.common.teachers import LocalTeacher, RemoteTeacher, Teacher
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.config.methods.rl import DistillConfig
from burnish.evaluation.validation import divergence_metrics
from burnish.losses.advantages import Experience
from burnish.losses.kl import MAX_LOG_RATIO
from burnish.models.hf_config import context_length
from burnish.rollouts.rollout import Rollout
from burnish.rollouts.trajectory import Group, flatten_groups
from burnish.sampling.remote.client import route_url
from burnish.sampling.remote.logprobs import is_url
from burnish.utils.errors import InputError

_KEY = "method.teacher"


def teacher_terms(student: Tensor, teacher: Tensor, method: DistillConfig) -> tuple[Tensor, Tensor]:
    """Return each token's estimate of the divergence, and the advantage that descends its gradient.

    With r the teacher's probability over the student's, a divergence is the student's mean of
    some f(r), and its gradient is the policy gradient with the advantage r f'(r) - f(r). So the
    sampled token's two log-probabilities are enough, and a server can supply the teacher's.
    """
    log_ratio = (teacher - student).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    if method.divergence == "reverse_kl":
        return -log_ratio, log_ratio
    if method.divergence == "forward_kl":
        return ratio * log_ratio - (ratio - 1), ratio - 1
    weight = method.jsd_weight
    log_mixture = (log_ratio + math.log(weight)).logaddexp(ratio.new_tensor(math.log(1 - weight)))
    estimate = weight * ratio * (log_ratio - log_mixture) - (1 - weight) * log_mixture
    return estimate, (1 - weight) * log_mixture


class Distill(PolicyGradient[DistillConfig]):
    teacher: Teacher

    def __init__(self, run: RunSpec) -> None:
        super().__init__(run)
        name = self.method.teacher
        if is_url(name):
            self._connect(name)
            return
        model = open_extra_model(_KEY, name, run)
        if model.value_head:
            raise InputError(f"{_KEY}: {name} is a reward model. Give it as a reward instead.")
        model = with_policys_processor(model, run.model)
        self.frozen_models["teacher"] = model = model if run.only_planning else model.kept()
        self.fingerprints[_KEY] = model.fingerprint()
        check_images(_KEY, model, run)
        check_context(_KEY, context_length(model.config), self.longest_episode)

    def make_batch(self, rollout: Rollout) -> TrainBatch:
        """Ask the teacher first, since an episode that it fails on is left out."""
        scores = self.rollouts.scores(rollout)
        scored = ~scores.isnan()
        trajectories = compress(flatten_groups(rollout.groups), scored.flatten())
        with self.timer.timing("teacher"):
            answers = self.teacher([trajectory.episode() for trajectory in trajectories])
        scores[scored] += scores.new_tensor([math.nan if a is None else 0.0 for a in answers])
        batch = TrainBatch.of(rollout, scores, self.rollouts)
        batch["teacher_logprob"] = concatenate([a for a in answers if a is not None])
        batch.metrics["teacher_failures"] = len(answers) - len(batch.episodes)
        return batch

    def compute_advantages(self, batch: TrainBatch, experience: Experience) -> Tensor:
        method = self.method
        # Without rewards only the KL's penalties are left, which must not be normalized.
        advantages = experience.rewards
        if method.learns_from_rewards(self.run.recipe) or method.advantage:
            advantages = super().compute_advantages(batch, experience)
        divergence, term = teacher_terms(batch["sampler_logprob"], batch["teacher_logprob"], method)
        batch.metrics["teacher_divergence"] = divergence.mean().item()
        return advantages + method.coef * term

    def on_policy_metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        episodes = {id(t): t.episode() for t in flatten_groups(groups) if t.tokens}
        answers = zip(episodes.items(), self.teacher([*episodes.values()]), strict=True)
        means = {}
        for (key, episode), teacher in answers:
            if teacher is not None:
                student = concatenate([episode.values["sampler_logprob"]])
                means[key] = teacher_terms(student, teacher, self.method)[0].mean().item()
        by_prompt = [[means.get(id(trajectory)) for trajectory in group] for group in groups]
        return divergence_metrics("teacher_divergence", by_prompt)

    def load(self, context: LoadContext) -> None:
        super().load(context)
        if source := self.frozen_models.get("teacher"):
            model = load_beside(self.trainer, source)
            self.run.closing.callback(model.close)
            self.teacher = LocalTeacher(model, self.rollouts.params.scoring_temperature)

    def _connect(self, url: str) -> None:
        engine, policy = self.run.recipe.engine, self.run.model
        self.teacher = teacher = RemoteTeacher(
            url, policy, self.run.closing, self.method.api_key_env
        )
        self.fingerprints[_KEY] = teacher.server.model
        check_images(_KEY, None, self.run)
        # A server counts the one token that it is asked to write.
        check_context(
            _KEY, teacher.server.context and teacher.server.context - 1, self.longest_episode
        )
        if (
            route_url(url, "") in (route_url(u, "") for u in engine.url)
            and not policy.settings.lora
        ):
            raise InputError(
                "engine.url: this server is the teacher too, and the student's weights would "
                "replace the teacher's. Give each a server of its own."
            )
