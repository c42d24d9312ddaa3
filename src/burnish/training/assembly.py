"""Load a run's models, as they start or as a checkpoint has them, and make its trainer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from burnish.evaluation.offline import Scorer
from burnish.learner import Learner
from burnish.model import ModelSource, Policy, load_policy
from burnish.model.process import release_memory, reusing_memory
from burnish.runs import Checkpoint
from burnish.runs.checkpoints import CRITIC_FOLDER
from burnish.sampling import LocalSampler, Sampler
from burnish.sampling.servers import Server
from burnish.training.credit import Assessor
from burnish.training.critic import Critic
from burnish.training.engines import open_engine
from burnish.training.fitting import CHECKPOINTING, MICRO_BATCH, SLOTS
from burnish.training.offline import OfflineTrainer
from burnish.training.online import OnlineTrainer
from burnish.training.plan import OnlinePlan, Plan
from burnish.training.reference import Reference
from burnish.training.teaching import LocalTeacher, RemoteTeacher, Teacher
from burnish.training.trainer import Trainer

Check = Callable[[], None]


def build_trainer(
    plan: Plan,
    sizes: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    reference: Reference | None,
    check: Check,
    closing: ExitStack,
) -> Trainer:
    """`Trainer.load` restores the rest of a checkpoint. `closing` is to stop any servers."""
    source = plan.source.resumed_from(checkpoint.path) if checkpoint else plan.source
    with reusing_memory():  # A block of its own, which hands back what only loading needed.
        if isinstance(plan, OnlinePlan):
            return _online(plan, source, sizes, checkpoint, check, closing)
        learner = _learner(plan, source, sizes)
    scorer = Scorer(learner.policy, sizes[MICRO_BATCH], check)
    return OfflineTrainer(plan, learner, scorer, reference.totals if reference else {})


def _online(
    plan: OnlinePlan,
    source: ModelSource,
    sizes: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    check: Check,
    closing: ExitStack,
) -> OnlineTrainer:
    starting = critic = None
    if plan.method.kl and checkpoint:  # First, so that the two models are never held together.
        starting = _trainable(_load(plan, plan.source)[0])
        release_memory()
    learner = _learner(plan, source, sizes)
    if plan.method.kl and not checkpoint:
        starting = _trainable(learner.policy)
    if start := plan.companions.critic:
        own = start.resumed_from(checkpoint.path / CRITIC_FOLDER) if checkpoint else start
        critic = Critic(plan, start, _learner(plan, own, sizes), check)
    teacher = _teacher(plan, sizes[MICRO_BATCH], check)
    sampler: Sampler
    if plan.recipe.engine.is_server:
        sampler = closing.enter_context(open_engine(plan, learner, sizes[SLOTS], check))
    else:
        sampler = LocalSampler(learner.policy, sizes[SLOTS], sizes[MICRO_BATCH], check)
    return OnlineTrainer(Assessor(plan, learner, check, starting, critic, teacher), sampler)


def _load(plan: Plan, source: ModelSource) -> tuple[Policy, dict[str, Tensor]]:
    return load_policy(source, plan.hardware, plan.longest_sequence, plan.recipe.train.seed)


def _learner(plan: Plan, source: ModelSource, sizes: Mapping[str, Any]) -> Learner:
    return Learner(
        *_load(plan, source),
        plan.recipe.optimizer,
        sizes[MICRO_BATCH],
        plan.recipe.train.seed,
        sizes[CHECKPOINTING],
        source.settings.router_loss,
    )


def _trainable(policy: Policy) -> dict[str, Tensor]:
    return {name: p.detach().clone() for name, p in policy.named_parameters() if p.requires_grad}


def _teacher(plan: OnlinePlan, tokens: int, check: Check) -> Teacher | None:
    teacher, temperature = plan.companions.teacher, plan.sampling.scoring_temperature
    if isinstance(teacher, Server):
        return RemoteTeacher(teacher, check)
    if teacher is None:
        return None
    return LocalTeacher(teacher, plan.recipe.device, tokens, temperature, check)
