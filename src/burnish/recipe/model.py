"""A recipe's `model` section."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from burnish.recipe.fields import (
    Auto,
    BelowOne,
    Count,
    Location,
    OneOrMore,
    Positive,
    Section,
    Text,
)


class Lora(Section):
    rank: Count = 8
    """Rank of each adapter."""
    alpha: Positive | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    dropout: BelowOne = 0.0
    """Dropout on the adapter's input."""
    target_modules: Annotated[OneOrMore[Text], Field(min_length=1)] = ["all-linear"]
    """Names of the modules to adapt; all-linear is every linear layer but the head."""
    bias: Literal["none", "lora_only", "all"] = "none"
    """Which of the model's own biases are trained too: those of adapted layers, or all."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank) instead."""
    dora: bool = False
    """Also learn each output's magnitude, apart from its direction."""
    train_tokens: Auto | OneOrMore[Text] = "auto"
    """Tokens whose embedding and head rows are trained; auto is the template's untrained ones."""


class Dropout(Section):
    hidden: BelowOne = 0.0
    """Dropout on the output of each attention and feed-forward block."""
    attention: BelowOne = 0.0
    """Dropout on attention probabilities."""
    feed_forward: BelowOne = 0.0
    """Dropout on the activations inside each feed-forward block."""


class Model(Section):
    name: Location
    """A Hub id, or the folder of a model, adapter, run or checkpoint."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""
    tokenizer: Location | None = None
    """A Hub id or folder, where the tokenizer is not the model's own."""
    chat_template: Location = "auto"
    """own, chatml, none, or a Jinja file; auto is the model's own, or else ChatML for chats."""
    config: dict[str, JsonValue] = {}
    """Overrides of the model's config.json."""
    quantization: Literal["auto", "none", "nf4"] = "auto"
    """How the frozen weights are held; auto is none, or what a continued adapter was trained on."""
    lora: Lora | None = None
    """Train an adapter. Omit it to train all weights."""
    dropout: Dropout = Dropout()
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
