"""Each method's own settings. The RL names are presets of one loop."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from burnish.recipe.fields import Auto, Count, Natural, NonNegative, Positive, Section, Share


class BaseMethod(Section):
    rates: ClassVar[tuple[float, float]]
    """The default learning rate for all weights, and for LoRA."""
    name: str


class Sft(BaseMethod):
    rates = 2e-5, 2e-4
    name: Literal["sft"]
    train_on: Literal["assistant", "everything"] = "assistant"
    """The assistant's turns with their end-of-turn tokens, or prompts as well."""


class Dpo(BaseMethod):
    rates = 1e-6, 2e-5
    name: Literal["dpo"]
    beta: Positive = 0.1
    """The higher, the closer the model stays to the one that it started as."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """The loss of a pair's margin."""
    length_average: bool | Auto = "auto"
    """Divide each reply's log-ratio by its length; auto does so only for ipo."""
    label_smoothing: Annotated[Share, Field(lt=0.5)] = 0.0
    """The assumed share of pairs that are the wrong way round."""
    sft_weight: NonNegative = 0.0
    """Add this many times the SFT loss of the chosen replies."""

    @property
    def averages(self) -> bool:
        return self.loss == "ipo" if self.length_average == "auto" else self.length_average


class RewardModelling(BaseMethod):
    rates = 1e-5, 1e-4
    name: Literal["reward"]


class OnlineMethod(BaseMethod):
    """Sample a group of responses to each prompt, and favour the group's better ones."""

    rates = 2e-6, 2e-5
    group_size: Annotated[Count, Field(ge=2)] = 8
    """Responses sampled for each prompt."""
    updates: Count = 1
    """Optimizer updates per rollout. The step's groups are divided among them."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    clip_dual: Annotated[Positive, Field(gt=1)] | None = 3.0
    """Cap on the ratio where the advantage is negative; null turns it off."""
    average: Literal["token", "sequence"] = "token"
    """Whether every token or every response of an update weighs the same."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal with groups for new prompts."""
    max_rounds: Count = 10
    """Most rounds of sampling that dynamic sampling may spend on one step."""
    overlong_buffer: Natural | Auto = 0
    """Tokens before the limit at which the length penalty starts; auto is a fifth of the limit."""
    overlong_penalty: NonNegative = 1.0
    """The length penalty of a response that reaches the limit."""

    def buffer_tokens(self, max_new_tokens: int) -> int:
        if self.overlong_buffer == "auto":
            return max(1, max_new_tokens // 5)
        return self.overlong_buffer


class Grpo(OnlineMethod):
    name: Literal["grpo"]


class Dapo(OnlineMethod):
    name: Literal["dapo"]
    clip_high: NonNegative = 0.28
    dynamic_sampling: bool = True
    overlong_buffer: Natural | Auto = "auto"


Method = Annotated[Sft | Dpo | RewardModelling | Grpo | Dapo, Field(discriminator="name")]
METHODS: dict[str, type[BaseMethod]] = {
    "sft": Sft,
    "dpo": Dpo,
    "reward": RewardModelling,
    "grpo": Grpo,
    "dapo": Dapo,
}
