"""A recipe's `environment` section."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, field_serializer, model_validator

from burnish.config.fields import (
    Auto,
    BaseConfig,
    Count,
    OneOrMore,
    Positive,
    Text,
    describe_code,
)
from burnish.config.markers import OperatorOnly, Resumable, ResumeRule, server_numbers

CALCULATOR = "calculator"
DEFAULT_TURNS = 4
"""The turns of a class with a `step` method, and the replies that `max_tokens: auto` allows for."""

Code = Text | Callable[..., Any]
_URL = re.compile(r"(http|ws)s?://", re.IGNORECASE)
# The first release stored the default as a number.
_WAS_THE_DEFAULT = ResumeRule(lambda old, new: (old, new) == (DEFAULT_TURNS, None))


class McpConfig(BaseConfig):
    mcp: Text | Annotated[list[Text], Field(min_length=1)]
    """An MCP server: its command as a list of words, or its http or https URL."""
    shared: bool = False
    """Whether all episodes use one process or connection. Set it if the server holds no state."""
    env: dict[str, str] = {}
    """The command's environment variables, besides HOME, LOGNAME, PATH, SHELL, TERM and USER."""
    headers: dict[str, str] = {}
    """The HTTP headers that are sent to the URL, such as Authorization."""

    @model_validator(mode="after")
    def _command_or_url(self) -> Self:
        is_url = isinstance(self.mcp, str)
        if is_url and not str(self.mcp).lower().startswith(("http://", "https://")):
            raise ValueError("mcp is an http or https URL, or a list such as [python, server.py]")
        if self.env if is_url else self.headers:
            raise ValueError("env is for a command, and headers are for a URL")
        return self


class EnvironmentConfig(BaseConfig):
    name: OperatorOnly[Code | Annotated[dict[str, Code], Field(min_length=1)] | None] = None
    """The environment is calculator, your own class as file.py:Class, or an OpenEnv server's URL.
    A mapping of names to classes lets each row choose one in its `environment` column."""
    args: Annotated[dict[str, JsonValue], server_numbers("example")] = {}
    """The keyword arguments for the class's constructor, or for an OpenEnv server's reset."""
    tools: OperatorOnly[OneOrMore[Code | McpConfig]] = []
    """The tools that the model may call: functions as file.py:function, and MCP servers."""
    action_field: OperatorOnly[Text | None] = None
    """The field of an OpenEnv action that takes the reply's text. By default actions are tools."""
    observation_field: OperatorOnly[Text | None] = None
    """The field of an OpenEnv observation that the model reads. By default it reads all."""
    max_turns: Annotated[Count | None, _WAS_THE_DEFAULT] = None
    """The most assistant turns in one episode. The default is 4 for a class with `reset` and
    `step`. Otherwise only `max_tokens` limits them."""
    max_tokens: Count | Auto = "auto"
    """The most tokens after the prompt, with tool output. `auto` is `max_turns` full replies, or
    four if that is not set."""
    timeout: Resumable[Positive] = 60.0
    """A reset, a step or a tool call counts as failed after this many seconds."""
    concurrency: Resumable[Count | Auto] = "auto"
    """The most calls at the same time. `auto` runs synchronous code one call at a time on the main
    thread, and async code and servers many at once."""

    @property
    def is_openenv(self) -> bool:
        return isinstance(self.name, str) and bool(_URL.match(self.name))

    @property
    def may_score(self) -> bool:
        """Whether it may give rewards. Tools and the calculator leave that to the recipe."""
        return self.name not in (None, CALCULATOR)

    @property
    def code(self) -> list[Code]:
        """Its classes and its functions."""
        names = self.name.values() if isinstance(self.name, dict) else [self.name]
        items = [*(() if self.is_openenv else names), *self.tools]
        return [item for item in items if item and not isinstance(item, McpConfig)]

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | BaseConfig) else {"name": value}

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.name is None and not self.tools:
            raise ValueError("give it a name, or tools, or both")
        if self.name is None and self.args:
            raise ValueError("args are for the class that name gives. Tools take none")
        if not self.is_openenv and (unused := self.changed("action_field", "observation_field")):
            raise ValueError(f"{unused[0]} is for an OpenEnv server, whose URL is the name")
        return self

    @field_serializer("name")
    def _name_classes(self, name: Any) -> Any:
        if isinstance(name, dict):
            return {key: describe_code(code) for key, code in name.items()}
        return name and describe_code(name)

    @field_serializer("tools")
    def _name_functions(self, tools: list[Any]) -> list[Any]:
        return [t.model_dump() if isinstance(t, McpConfig) else describe_code(t) for t in tools]
