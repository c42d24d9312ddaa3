"""A recipe's `data` section."""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    JsonValue,
    Tag,
    field_serializer,
    field_validator,
    model_validator,
)

from burnish.config.fields import BaseConfig, BelowOne, Count, Location, OneOrMore, Positive, Text
from burnish.config.markers import OperatorOnly, ServerRule, ServerSafe, Template

TASK_PREFIX = "task:"
UPLOADS_VARIABLE = "BURNISH_UPLOADS"
"""Names a folder of datasets whose rows are not trusted to name any file outside their own."""
Split = Literal["train", "eval", "test"]
SPLITS: tuple[Split, ...] = ("train", "eval", "test")
PROMPT_COLUMNS = ("prompt", "messages", "input", "answer", "system", "tools", "images", "ignore")
"""The settings of `ColumnsConfig` that apply where a row is a prompt to sample a response to."""
Column = ServerSafe[Text | None]


class ColumnsConfig(BaseConfig):
    prompt: Column = None
    """The column with the prompt. In each of these, dots reach into nested objects."""
    answer: Column = None
    """The reply to learn, or in RL the reference answer."""
    input: Column = None
    """Text that goes after the prompt, as Alpaca's input does."""
    system: Column = None
    """The row's system prompt."""
    thinking: Column = None
    """The reasoning before the reply."""
    messages: Column = None
    """A whole chat."""
    tools: Column = None
    """The tools that the assistant may call."""
    images: Column = None
    """The row's image, or a list of its images."""
    text: Column = None
    """A plain document."""
    chosen: Column = None
    """The better side of a pair."""
    rejected: Column = None
    """The worse side."""
    label: Column = None
    """Whether the reply is desirable, in unpaired preferences."""
    conversation: Column = None
    """In a table with one message per row: the conversation's id."""
    role: Column = None
    """In such a table: who speaks."""
    content: Column = None
    """In such a table: what is said."""
    order: Column = None
    """In such a table: a number or ISO time that orders the messages. Default: file order."""
    ignore: ServerSafe[OneOrMore[Text]] = []
    """Columns and message keys that are neither read nor reported. Rewards still get them."""

    @property
    def named(self) -> dict[str, str]:
        """The column that is named for each use."""
        return {use: getattr(self, use) for use in self.changed() if use != "ignore"}


class SourceConfig(BaseConfig):
    path: Annotated[Location, ServerRule(lookup="dataset")]
    """A file, a folder, a URL, a Hub id or task:addition."""
    config: OperatorOnly[Text | None] = None
    """The configuration of a Hub dataset."""
    revision: OperatorOnly[Text | None] = None
    """The branch, tag or commit of a Hub dataset."""
    split: ServerSafe[Text | None] = None
    """The split of a Hub dataset, a folder or a task."""
    limit: ServerSafe[Count | Text | None] = None
    """Read only the first rows: a number of them, or a share such as 10%."""
    weight: Positive | None = None
    """In a mix: this source's share of the rows, relative to the others' weights."""
    columns: ColumnsConfig | None = None
    """Replaces data.columns for this source."""

    @field_validator("limit", mode="before")
    @classmethod
    def _rows_or_share(cls, value: Any) -> Any:
        if value is None or re.fullmatch(r"(100|[1-9]\d?)%", str(value)):
            return value
        if not re.fullmatch(r"[1-9]\d{0,17}", str(value)):
            raise ValueError("give a number of rows, or a whole percentage such as 10%")
        return int(value)


class InlineRows:
    """Rows handed over from Python: a list of mappings or a `datasets.Dataset`."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


def is_mix(value: Any) -> bool:
    """Return whether a list names sources, rather than being rows itself."""

    def names_a_source(item: Any) -> bool:
        if isinstance(item, Mapping):
            others = item.keys() - SourceConfig.model_fields.keys()
            return "path" in item and not others & {*ColumnsConfig.model_fields, "question"}
        return isinstance(item, str | PathLike | SourceConfig)

    return isinstance(value, list | tuple) and bool(value) and all(map(names_a_source, value))


def _form(value: Any) -> str:
    if isinstance(value, InlineRows):
        return "rows"
    return "mix" if isinstance(value, list) else "source"


Sources = Annotated[
    Annotated[SourceConfig, Tag("source")]
    | Annotated[list[SourceConfig], Tag("mix")]
    | Annotated[InlineRows, Tag("rows")],
    Discriminator(_form),
]


def _brings_template(variables: Any) -> str | None:
    if isinstance(variables, Mapping) and "chat_template" in variables:
        return "a request cannot bring a template as chat_template"
    return None


class DataConfig(BaseConfig, arbitrary_types_allowed=True):
    train: Sources
    """A path; a mapping with the keys below; or a list of either, which is a mix."""
    eval: Sources | None = None
    """Held-out rows, in the same forms. A task brings its own unless this is null."""
    test: Sources | None = None
    """Rows on which only the finished model is scored."""
    eval_ratio: BelowOne = 0.0
    """The share of data.train to hold out as data.eval."""
    test_ratio: BelowOne = 0.0
    """The share of data.train to hold out as data.test."""
    columns: ColumnsConfig = ColumnsConfig()
    drop_if: ServerSafe[OneOrMore[Text]] = []
    """Drop the rows in which any of these columns is true."""
    skip_bad_rows: bool = False
    """Skip and count rows that cannot be read, rather than stop at the first."""
    truncate: Literal["turn", "token", "never"] = "turn"
    """SFT: cut an overlong chat after its last whole turn or at the limit, or drop it."""
    prompt: Template[Text | None] = None
    """RL: a Jinja template that makes the prompt from a row, as a task's does."""
    system_prompt: ServerSafe[Text | None] = None
    """For every chat that has none of its own."""
    tools: ServerSafe[list[dict[str, JsonValue]]] = []
    """The tools of every row that lists none of its own, each as OpenAI describes a function."""
    template_args: Annotated[dict[str, JsonValue], ServerRule(_brings_template)] = {}
    """Variables for the chat template, such as enable_thinking."""
    shuffle: bool = True
    """Take the rows in a new seeded order every epoch."""

    def sources(self, split: Split) -> list[SourceConfig | InlineRows]:
        value = getattr(self, split)
        return [] if value is None else [*value] if isinstance(value, list) else [value]

    def has(self, split: Split) -> bool:
        return bool(self.sources(split) or getattr(self, f"{split}_ratio"))

    def columns_of(self, source: SourceConfig | InlineRows) -> ColumnsConfig:
        return (source.columns if isinstance(source, SourceConfig) else None) or self.columns

    @model_validator(mode="before")
    @classmethod
    def _hold_out_task(cls, values: Any) -> Any:
        if isinstance(values, dict) and "eval" not in values and not values.get("eval_ratio"):
            train = values.get("train")
            path = train.get("path") if isinstance(train, dict) else train
            if isinstance(path, str) and path.startswith(TASK_PREFIX):
                return {**values, "eval": path}
        return values

    @field_validator(*SPLITS, mode="before")
    @classmethod
    def _wrap(cls, value: Any) -> Any:
        if isinstance(value, str | PathLike):
            return {"path": value}
        if is_mix(value):
            return [cls._wrap(item) for item in value]
        if hasattr(value, "__len__") and not isinstance(value, Mapping):
            return InlineRows(value)
        return value

    @field_serializer(*SPLITS)
    def _unwrap(self, value: Any) -> Any:
        if isinstance(value, SourceConfig):
            settings = value.model_dump(exclude_none=True)
            return settings if len(settings) > 1 else value.path
        if isinstance(value, list):
            return [self._unwrap(item) for item in value]
        return value and "<rows from Python>"

    @model_validator(mode="after")
    def _settings_act(self) -> Self:
        for split in SPLITS:
            weighted = [bool(getattr(source, "weight", None)) for source in self.sources(split)]
            if any(weighted) and (split != "train" or len(weighted) < 2):
                raise ValueError(f"{split}: a weight needs a list of several training sources")
            if any(weighted) != all(weighted) and weighted:
                raise ValueError("train: give every source of the mix a weight, or none")
            if weighted and split != "train" and getattr(self, f"{split}_ratio"):
                raise ValueError(f"give {split} or {split}_ratio, not both")
        if self.eval_ratio + self.test_ratio >= 1:
            raise ValueError("eval_ratio and test_ratio leave nothing to train on")
        return self
