"""A recipe's `agent` section."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import field_serializer, model_validator

from burnish.config.fields import Auto, BaseConfig, Count, OneOrMore, Positive, Text, describe_code
from burnish.config.markers import Resumable, UserCode


class AgentConfig(BaseConfig):
    run: UserCode[Text | Callable[..., Any] | None] = None
    """Your agent as file.py:function. It takes `(row, base_url, api_key)`, and may be async."""
    command: UserCode[OneOrMore[Text]] = []
    """Or a program, one word per item. It reads the row as JSON, and prints its result last."""
    max_calls: Count = 20
    """The most calls to the model in one episode."""
    max_tokens: Count | Auto = "auto"
    """The most tokens that the model writes in an episode. `auto` is `max_calls` full replies."""
    timeout: Resumable[Positive] = 300.0
    """An episode fails if the agent works for this many seconds without calling the model."""
    concurrency: Resumable[Count] = 64
    """The number of episodes that run at the same time."""

    @property
    def may_score(self) -> bool:
        return True

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | BaseConfig) else {"run": value}

    @model_validator(mode="after")
    def _has_one_program(self) -> Self:
        if bool(self.run) == bool(self.command):
            raise ValueError("give either run, as file.py:function, or command, as a list of words")
        return self

    @field_serializer("run")
    def _name_function(self, run: str | Callable[..., Any] | None) -> str | None:
        return run and describe_code(run)
