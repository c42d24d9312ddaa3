"""The settings of the methods that learn from sampled responses. Most are presets of one loop."""

import math
from collections.abc import Iterator
from os import PathLike
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from burnish.config.data import SourceConfig
from burnish.config.engine import EngineConfig, has_login
from burnish.config.fields import (
    Auto,
    BaseConfig,
    Count,
    Fraction,
    KeyVariable,
    Location,
    Natural,
    NonNegative,
    Positive,
)
from burnish.config.markers import (
    OperatorOnly,
    Resumable,
    ResumeRule,
    ServerModel,
    UserCode,
    server_choices,
)
from burnish.config.methods.base import Average, Code, MethodConfig, is_user_code, known_loss
from burnish.config.rewards import RewardConfig
from burnish.config.schema import Sections

LOSSES = ("ppo", "gspo", "cispo", "sapo", "cpgd")
PolicyLossName = Annotated[Code, known_loss(*LOSSES), server_choices(*LOSSES)]
KlEstimator = Literal["k1", "abs", "k2", "k3", "low_var_k3"]

_CLIPS = ("clip_low", "clip_high", "clip_dual")
_IF_OFF_POLICY = "if method.updates or method.epochs is above 1"


class KlConfig(BaseConfig):
    coef: NonNegative = 0.001
    """The weight of the KL to the reference. With 0 it is only logged."""
    where: Literal["loss", "reward"] = "loss"
    """Add it to each token's loss, or subtract it from each token's reward."""
    estimator: KlEstimator | Auto = "auto"
    """The estimator; auto is low_var_k3 in the loss, and k1 in the reward."""
    target: Positive | None = None
    """Adapt the weight after each rollout, so that the KL per token stays near this."""
    horizon: Count = 10_000
    """The number of responses over which the weight changes by at most a fifth."""

    @property
    def formula(self) -> KlEstimator:
        usual: KlEstimator = "low_var_k3" if self.where == "loss" else "k1"
        return usual if self.estimator == "auto" else self.estimator

    @model_validator(mode="after")
    def _settings_act(self) -> Self:
        if self.changed("horizon") and not self.target:
            raise ValueError("horizon needs a target")
        if self.target and not self.coef:
            raise ValueError("a coef of 0 can never adapt; raise it, or remove target")
        return self


class PretrainConfig(BaseConfig):
    data: SourceConfig
    """Text or chats, all of whose tokens are learned: a path, or a mapping like data.train."""
    coef: Positive = 0.05
    """The weight of their mean cross-entropy."""
    batch_size: Count | None = None
    """The rows in each optimizer update. Default: as many as it has prompts."""

    @field_validator("data", mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | PathLike) else value

    @model_validator(mode="after")
    def _settings_act(self) -> Self:
        if self.data.weight:
            raise ValueError("data.weight belongs to a mix, and this is one source; use coef")
        return self


class RlConfig(MethodConfig):
    """Sample responses to each prompt, and favor the better ones."""

    algorithm = "policy_gradient:PolicyGradient"
    row_kind = "prompts"
    learning_rates = 2e-6, 2e-5
    estimator: ClassVar[str]
    """The function in `burnish.losses.advantages` that computes its advantages."""
    group_size: Count = 8
    """The number of responses that are sampled for each prompt."""
    updates: Count = 1
    """The number of minibatches that a rollout is divided into. Each is one optimizer update."""
    epochs: Count = 1
    """The number of passes over each rollout."""
    loss: PolicyLossName = "ppo"
    """The policy loss: ppo, gspo, cispo, sapo, cpgd, or your own as file.py:function."""
    clip_low: Fraction = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    clip_dual: Annotated[Positive, Field(gt=1)] | None = 3.0
    """The cap on the ratio where the advantage is negative; null turns it off."""
    sapo_tau: tuple[Positive, Positive] = (1.0, 1.05)
    """The sharpness of sapo's gate, for positive and for negative advantages."""
    average: Average = "token"
    """How the tokens of an update are averaged; constant is Dr. GRPO's way."""
    advantage: UserCode[Code | None] = None
    """Your own advantage estimator, as file.py:function, in place of the method's."""
    whiten: bool = False
    """Give the advantages of a rollout's tokens mean 0 and variance 1."""
    advantage_clip: Positive | None = None
    """Clip advantages to plus and minus this, after any whitening."""
    reward_norm: Literal["none", "scale", "standardize"] = "none"
    """Divide rewards by their running standard deviation; standardize also subtracts the mean."""
    reward_clip: Positive | None = None
    """Clip rewards to plus and minus this, after any normalization."""
    entropy_bonus: NonNegative = 0.0
    """Subtract this many times the policy's entropy from the loss."""
    kl: KlConfig | None = None
    """Penalize the KL to the model that the run started from, with the keys below."""
    pretrain: PretrainConfig | None = None
    """Add a language-modeling loss (PTX) to each update, with the keys below."""
    importance: Literal["auto", "none", "token", "sequence"] = "auto"
    """Truncated importance sampling for the sampler's error; auto is token with a server or lag."""
    importance_cap: Positive = 2.0
    """The largest importance weight."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with groups for new prompts."""
    max_rounds: Count = 10
    """The most rounds of sampling that dynamic sampling may spend on one step."""
    overlong_buffer: Natural | Auto = 0
    """The length penalty starts this many tokens before the limit; auto is a fifth of the limit."""
    overlong_penalty: NonNegative = 1.0
    """The length penalty of a response that reaches the limit."""
    skip_truncated: bool = False
    """Count truncated responses in their group's baseline, but leave them out of the loss."""

    @property
    def updates_per_step(self) -> int:
        return self.updates * self.epochs

    @property
    def compares_within_groups(self) -> bool:
        return self.advantage is None

    def count_updates(self, steps: int) -> int:
        return steps * self.updates_per_step

    def needs_own_rewards(self, recipe: Sections) -> bool:
        """Return whether there would be nothing to learn from without an environment's rewards."""
        weighted = any(RewardConfig.of(item).weight for item in recipe.reward)
        return not weighted and any(self._conflicts_without_rewards(recipe))

    def learns_from_rewards(self, recipe: Sections) -> bool:
        weighted = any(RewardConfig.of(item).weight for item in recipe.reward)
        return weighted or bool(recipe.multi_turn and recipe.multi_turn.may_score)

    def importance_with(self, engine: EngineConfig) -> str:
        if self.importance != "auto":
            return self.importance
        return "token" if engine.is_server or engine.samples_ahead else "none"

    def buffer_tokens(self, limit: int) -> int:
        return max(1, limit // 5) if self.overlong_buffer == "auto" else self.overlong_buffer

    def conflicts(self, recipe: Sections) -> Iterator[str]:
        if not self.learns_from_rewards(recipe):
            yield from self._conflicts_without_rewards(recipe)
        elif self.group_size == 1 and (self.compares_within_groups or self.dynamic_sampling):
            yield (
                f"method.group_size: this {self.name} run compares the responses to one prompt, "
                "so it needs at least 2"
            )
        if "reference" in recipe.parallel.offloaded and not self.kl:
            yield (
                "parallel.offload_while_sampling: without method.kl there is no reference. "
                "Remove it"
            )
        if self.changed("importance_cap") and self.importance_with(recipe.engine) == "none":
            yield "method.importance_cap needs method.importance: token or sequence"
        if self.changed("sapo_tau") and self.loss in {*LOSSES} - {"sapo"}:
            yield "method.sapo_tau needs method.loss: sapo"
        if self.updates > recipe.train.batch_size:
            yield (
                f"method.updates ({self.updates}) exceeds train.batch_size "
                f"({recipe.train.batch_size}); each update needs at least one prompt"
            )
        if self.changed("max_rounds") and not self.dynamic_sampling:
            yield "method.max_rounds needs method.dynamic_sampling: true"
        if self.changed("overlong_penalty") and self.overlong_buffer == 0:
            yield "method.overlong_penalty needs a method.overlong_buffer above 0"

    def ineffective(self) -> Iterator[tuple[str, str]]:
        if self.updates_per_step == 1 and not is_user_code(self.loss):
            yield from ((key, _IF_OFF_POLICY) for key in self.changed(*_CLIPS, "sapo_tau", "loss"))
        if self.loss == "sapo":
            yield from ((key, "with a loss that clips") for key in self.changed(*_CLIPS))
        if self.loss in ("cispo", "cpgd") and self.changed("clip_dual"):
            yield "clip_dual", "with the ppo or gspo loss"

    def resolve(self, recipe: Sections) -> dict[str, Any]:
        settings: dict[str, Any] = {"method.importance": self.importance_with(recipe.engine)}
        if self.kl:
            settings["method.kl.estimator"] = self.kl.formula
        if self.pretrain and not self.pretrain.batch_size:
            prompts = math.ceil(recipe.train.batch_size / self.updates)
            settings["method.pretrain.batch_size"] = prompts
        return settings

    def _conflicts_without_rewards(self, recipe: Sections) -> Iterator[str]:
        unweighted = "every weight is 0, so there is nothing to learn from. Give one a weight"
        yield f"reward: {unweighted if recipe.reward else 'required, but missing'}"

    @field_validator("advantage")
    @classmethod
    def _users_estimator(cls, estimator: Code | None) -> Code | None:
        if estimator and not is_user_code(estimator):
            raise ValueError("write it as file.py:function; method.name chooses the built-in ones")
        return estimator


class GroupRelativeConfig(RlConfig):
    estimator = "grpo"
    divide_by_std: bool = True
    """Divide a group's centered rewards by their standard deviation. Dr. GRPO does not."""
    leave_one_out: bool = False
    """Center each reward on the mean of its group's other rewards, as rloo does."""

    def ineffective(self) -> Iterator[tuple[str, str]]:
        yield from super().ineffective()
        rescaled = self.reward_clip or (self.kl and self.kl.where == "reward")
        if self.changed("reward_norm") and self.divide_by_std and not (self.advantage or rescaled):
            yield "reward_norm", "where a group's own deviation does not cancel it"


class GrpoConfig(GroupRelativeConfig):
    title = "GRPO"
    name: Literal["grpo"]


class DapoConfig(GroupRelativeConfig):
    title = "DAPO"
    name: Literal["dapo"]
    clip_high: NonNegative = 0.28
    dynamic_sampling: bool = True
    overlong_buffer: Natural | Auto = "auto"


class GspoConfig(GroupRelativeConfig):
    title = "GSPO"
    name: Literal["gspo"]
    loss: PolicyLossName = "gspo"
    clip_low: Fraction = 3e-4
    clip_high: NonNegative = 4e-4
    clip_dual: Annotated[Positive, Field(gt=1)] | None = None
    average: Average = "sequence"


class RlooConfig(RlConfig):
    title = "RLOO"
    estimator = "rloo"
    name: Literal["rloo"]


class DiscountedConfig(RlConfig):
    whiten: bool = True
    gamma: Fraction = 1.0
    """The discount factor for each token."""


class ReinforceConfig(DiscountedConfig):
    title = "REINFORCE++"
    estimator = "reinforce"
    name: Literal["reinforce"]
    baseline: bool = False
    """Subtract the group's mean reward."""

    @property
    def compares_within_groups(self) -> bool:
        return self.baseline and self.advantage is None

    @model_validator(mode="after")
    def _settings_act(self) -> Self:
        if self.baseline and self.gamma != 1:
            raise ValueError("with a baseline, every token gets the whole reward; remove gamma")
        return self


class CriticConfig(BaseConfig):
    learning_rates: ClassVar[tuple[float, float]] = 1e-5, 1e-4
    model: ServerModel[Location | None] = None
    """ppo: a reward model, an earlier critic or a language model. Default: the policy's start."""
    lr: NonNegative | Auto = "auto"
    """Its peak learning rate; auto is 1e-5, or 1e-4 with LoRA. The rest of optimizer applies."""
    warmup_steps: Natural = 0
    """The number of steps at the start in which only the critic learns."""
    value_clip: Positive | None = 0.5
    """How far a value may move from the rollout's before its gradient stops; null is no limit."""


class PpoConfig(DiscountedConfig):
    title = "PPO"
    algorithm = "ppo:Ppo"
    estimator = "ppo"
    name: Literal["ppo"]
    gae_lambda: Fraction = 1.0
    """GAE's lambda: 0 trusts the critic's next value alone, and 1 waits for the actual rewards."""
    critic: CriticConfig = CriticConfig()

    @property
    def compares_within_groups(self) -> bool:
        return False

    def count_updates(self, steps: int) -> int:
        return super().count_updates(steps - self.critic.warmup_steps)

    def conflicts(self, recipe: Sections) -> Iterator[str]:
        yield from super().conflicts(recipe)
        if self.critic.lr == "auto" and recipe.optimizer.name == "sgd":
            yield "method.critic.lr: the default rates are for adamw; give the critic one for sgd"

    def ineffective(self) -> Iterator[tuple[str, str]]:
        yield from super().ineffective()
        if self.updates_per_step == 1 and self.critic.changed("value_clip"):
            yield "critic.value_clip", _IF_OFF_POLICY

    def resolve(self, recipe: Sections) -> dict[str, Any]:
        lr = self.critic.lr
        lr = self.critic.learning_rates[bool(recipe.model.lora)] if lr == "auto" else lr
        return super().resolve(recipe) | {"method.critic.lr": lr}


def _are_servers(old: Any, new: Any) -> bool:
    """A teacher's server may move, because the manifest checks that its model is the same."""
    # A secret URL is stored as the variable that held it.
    return all(str(name).startswith(("http://", "https://", "${env.")) for name in (old, new))


class DistillConfig(GroupRelativeConfig):
    title = "Distillation"
    algorithm = "distill:Distill"
    name: Literal["distill"]
    teacher: Annotated[ServerModel[Location], ResumeRule(_are_servers)]
    """A Hub id or folder, or the URL of a vLLM or SGLang server."""
    api_key_env: Resumable[OperatorOnly[KeyVariable | None]] = None
    """The environment variable that holds the bearer key of a teacher's server."""
    coef: Positive = 1.0
    """The weight of the teacher's term in each token's advantage."""
    divergence: Literal["reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """The divergence from the teacher that is minimized on the student's own responses."""
    jsd_weight: Annotated[Fraction, Field(gt=0, lt=1)] = 0.5
    """The teacher's weight in the mixture of jsd."""
    task_reward: bool = True
    """Also learn from the recipe's rewards, as grpo does. They are logged either way."""

    def learns_from_rewards(self, recipe: Sections) -> bool:
        return self.task_reward and super().learns_from_rewards(recipe)

    def conflicts(self, recipe: Sections) -> Iterator[str]:
        yield from super().conflicts(recipe)
        if self.changed("jsd_weight") and self.divergence != "jsd":
            yield "method.jsd_weight needs method.divergence: jsd"
        if self.api_key_env and ("://" not in self.teacher or has_login(self.teacher)):
            yield "method.api_key_env needs method.teacher to be a URL, and one without a login"
        if "://" in self.teacher and recipe.sampling.temperature != 1:
            yield "sampling.temperature: a server scores at temperature 1, so the student must too"

    def _conflicts_without_rewards(self, recipe: Sections) -> Iterator[str]:
        shaping = "reward_norm", "reward_clip", "overlong_buffer", "dynamic_sampling"
        for key in self.changed(*shaping, "divide_by_std", "leave_one_out"):
            yield f"method.{key} acts on the task's reward, which this run does not learn from"
