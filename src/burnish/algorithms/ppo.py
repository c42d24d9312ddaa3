"""PPO: the policy gradient with a critic, which is a second trainer whose head gives values."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from burnish.algorithms.common.base import LoadContext, RunSpec
from burnish.algorithms.common.extra_models import (
    check_context,
    check_images,
    open_extra_model,
    with_policys_processor,
)
from burnish.algorithms.common.minibatches import (
    TrainBatch,
    Update,
    concatenate,
    update_metrics,
    with_value,
)
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.config.methods.rl import PpoConfig
from burnish.config.model import DropoutConfig, LoraConfig, ModelConfig
from burnish.losses.advantages import Experience, gae
from burnish.losses.base import Loss, Values
from burnish.models import ModelSpec, open_model
from burnish.models.hf_config import context_length
from burnish.storage.checkpoints import CRITIC_FOLDER
from burnish.trainer import Trainer
from burnish.utils.errors import InputError, rewrite_error

_KEY = "method.critic.model"


@dataclass(frozen=True)
class ValueLoss(Loss):
    """It computes the returns itself, so that the first update's one pass gives the old values."""

    method: PpoConfig

    @property
    def reads(self) -> tuple[str, ...]:
        return "weight", "reward"

    @property
    def whole_episodes(self) -> bool:
        return True

    def __call__(self, outputs: Tensor, values: Values) -> Tensor:
        old = values.get("old_value", outputs.detach())
        returns = old + gae(values["reward"], old, values["episode"], self.method)
        losses = value_losses(outputs, old, returns, self.method.critic.value_clip)
        return (losses * values["weight"]).sum()


def value_losses(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    clipped = values.clamp(old - clip, old + clip) if clip else values
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


class Ppo(PolicyGradient[PpoConfig]):
    has_values = True

    def __init__(self, run: RunSpec) -> None:
        super().__init__(run)
        self.warmup_steps = self.method.critic.warmup_steps
        if self.warmup_steps >= run.steps:
            raise InputError(
                f"method.critic.warmup_steps: the run has only {run.steps} steps, so the policy "
                "would never learn. Lower it, or raise train.steps."
            )
        critic = _open_critic(self.method.critic.model, run)
        critic = with_policys_processor(
            critic.for_text() if run.model.text_only else critic, run.model
        )
        if self.method.critic.model:
            critic = critic if run.only_planning else critic.kept()
            self.fingerprints[_KEY] = critic.fingerprint()
        check_images(_KEY, critic, run)
        check_context(_KEY, context_length(critic.config), self.longest_episode)
        self.trained_models["critic"] = critic
        updates = run.steps * self.method.updates_per_step
        self.critic_schedule = replace(
            run.schedule, peak=float(self.method.critic.lr), updates=updates
        )

    def compute_advantages(self, batch: TrainBatch, experience: Experience) -> Tensor:
        """Train the critic first, since its first pass also gives the values from before."""
        batch["reward"] = experience.rewards
        with self.timer.timing("critic"):
            values = self.update_critic(batch)
        if len(values) > 1:
            errors = gae(experience.rewards, values, experience.episode, self.method)
            explained = 1 - errors.var() / (values + errors).var()
            batch.metrics |= {"value": values.mean().item(), "explained_variance": explained.item()}
        return super().compute_advantages(batch, replace(experience, values=values))

    def update_critic(self, batch: TrainBatch) -> Tensor:
        """Take the step's updates of the critic, and return each token's value from before them."""
        critic, loss, minibatches = self.critic, ValueLoss(self.method), batch.minibatches()
        for index, later in enumerate(minibatches[1:], start=1):
            minibatches[index] = with_value(later, "old_value", critic.target_logprobs(later))
        earlier, updates = (batch.step - 1) * self.method.updates_per_step, list[Update]()
        for _ in range(self.method.epochs):
            for minibatch in minibatches:
                result = critic.forward_backward(minibatch, loss)
                stats = critic.optim_step(lr := self.critic_schedule.rate(earlier + len(updates)))
                if not updates:
                    minibatches[0] = with_value(minibatch, "old_value", result.target_logprobs)
                updates.append(Update(minibatch, result, stats, lr))
        batch.metrics |= {f"critic_{key}": value for key, value in update_metrics(updates).items()}
        return concatenate([e.values["old_value"] for minibatch in minibatches for e in minibatch])

    @property
    def trainers(self) -> dict[str, Trainer]:
        """The critic is saved as a reward model, so that it can also start another run's critic."""
        return super().trainers | {CRITIC_FOLDER: self.critic}

    def load(self, context: LoadContext) -> None:
        super().load(context)
        folder = context.checkpoint.path / CRITIC_FOLDER if context.checkpoint else None
        model = self.trained_models["critic"]
        config = replace(
            context.config,
            model=model,
            checkpoint=folder,
            keep_reference=False,
            samples_locally=False,
        )
        self.critic = Trainer.from_config(config, context.cluster, beside=self.trainer)
        if context.checkpoint and folder:
            self.critic.load_optimizer(folder, context.checkpoint.state["critic"])


def _open_critic(name: str | None, run: RunSpec) -> ModelSpec:
    """It is trained as the policy is: all of its weights, or an adapter of the same kind."""
    policy, like = run.model, run.model.settings
    if lora := like.lora:
        targets = [target for target in lora.target_modules if not target.endswith("lm_head")]
        lora = lora.model_copy(update={"target_modules": targets or LoraConfig().target_modules})
    stored = open_extra_model(_KEY, name, run) if name else None
    with rewrite_error(lambda message: message.replace("model.name", _KEY)):
        if stored is None:
            # An adapter that writes text is of no use under another head, so its base serves.
            changes = {
                "name": policy.base.name,
                "revision": None,
                "tokenizer": run.recipe.model.tokenizer or (policy.adapter and policy.adapter.name),
                "quantization": like.quantization if lora else "auto",
                "lora": lora,
                "dropout": DropoutConfig(),
                "own_dropout": False,
                "router_loss": 0.0,
            }
            critic = open_model(
                like.model_copy(update=changes), policy.base.commit, value_head=True
            )
            return replace(critic, base=policy.base, nf4_experts=policy.nf4_experts)
        if stored.vocabulary < policy.vocabulary:
            raise InputError(f"model.name: {name} has embeddings for fewer tokens than the policy.")
        if lora and lora.target_parameters and stored.config.model_type != policy.config.model_type:
            lora = lora.model_copy(update={"target_parameters": "auto", "expert_rank": None})
        is_nf4 = lora and like.quantization == "nf4" and not stored.stores_mxfp4
        settings = ModelConfig(
            name=stored.settings.name,
            lora=LoraConfig() if lora and stored.adapter else lora,
            quantization="nf4" if is_nf4 else "auto",
            freeze_vision=like.freeze_vision and stored.processor is not None,
            trust_remote_code=like.trust_remote_code,
        )
        critic = open_model(settings, value_head=True, recorded=run.recorded.get(_KEY))
        return critic if critic.adapter else replace(critic, nf4_experts=policy.nf4_experts)
