"""Each method's own settings. The RL names are presets of one loop."""

from typing import Annotated, Literal

from pydantic import Field

from burnish.recipe.fields import Auto, Count, Natural, NonNegative, Positive, Section, Share


class OnlineMethod(Section):
    """Sample a group of responses to each prompt, and favour the group's better ones."""

    name: str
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


Method = Annotated[Grpo | Dapo, Field(discriminator="name")]
METHODS: dict[str, type[Section]] = {"grpo": Grpo, "dapo": Dapo}
