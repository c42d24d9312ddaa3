"""An item of a recipe's `reward` list."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_validator,
    model_validator,
)

from burnish.config.fields import (
    Auto,
    BaseConfig,
    Count,
    KeyVariable,
    Natural,
    Number,
    Positive,
    Text,
    describe_code,
)
from burnish.config.markers import (
    OperatorOnly,
    Resumable,
    ResumeRule,
    ServerRule,
    ServerSafe,
    find_marker,
)

BUILTIN_REWARDS = ("math", "exact", "choice", "format", "tool_call", "gym", "code", "judge")
MODEL_PREFIX = "model:"
_CALLS = ("timeout", "concurrency", "retries")

Signature = Literal["trl", "verl", "verl-batch", "easyr1", "easyr1-sequential", "openrlhf"]

_SETTINGS_BY_KIND = {
    "function": (*_CALLS, "batch_size", "signature", "args"),
    "url": (*_CALLS, "batch_size", "protocol"),
    "format": ("pattern",),
    "exact": ("case_sensitive",),
    "gym": ("timeout", "allow_unsandboxed"),
    "code": (
        "time_limit",
        "memory_limit",
        "process_limit",
        "output_limit",
        "concurrency",
        "allow_unsandboxed",
    ),
    "judge": ("url", "model", "rubric", "scale", "api_key_env", "args", *_CALLS),
}
_KIND_NAMES = {"function": "a function", "url": "a URL", "model": "a reward model"}


def _is_same_reward(old: Any, new: Any) -> bool:
    return reward_identity(old) == reward_identity(new)


def _too_long_to_compile(pattern: Any) -> str | None:
    """Limit a pattern, because the schema compiles it in the job server's own process."""
    is_long = isinstance(pattern, str) and len(pattern) > 1000
    return "on this server it has at most 1,000 characters" if is_long else None


class RewardConfig(BaseConfig):
    source: Annotated[
        Text | Callable[..., Any] | list[Text],
        ServerRule(lookup="reward"),
        ResumeRule(_is_same_reward),
    ]
    """The reward, written like a plain item, or a list of URLs that serve the same scorer."""
    name: ServerSafe[Text | None] = None
    """It is logged as reward_NAME. By default it is named after the source, or model or remote."""
    weight: Number = 1.0
    """The score is multiplied by this. With 0, the reward is only logged."""
    timeout: Resumable[OperatorOnly[Positive | Auto]] = "auto"
    """The seconds allowed per call. `auto` is 600 for a batch, 60 for a response, 10 for gym."""
    concurrency: Resumable[OperatorOnly[Count | Auto]] = "auto"
    """The calls at a time. `auto` is 1 for a plain function, the cores for code, else 8 per URL."""
    retries: Resumable[OperatorOnly[Natural | Auto]] = "auto"
    """The number of retries of a failed call. `auto` is 2 for a function and 4 for a URL."""
    batch_size: OperatorOnly[Count | Auto] = "auto"
    """The most responses in one call. `auto` follows the signature or the protocol."""
    signature: OperatorOnly[Signature | Auto] = "auto"
    """The calling convention of a function. `auto` infers it from the parameters' names."""
    args: OperatorOnly[dict[str, JsonValue]] = {}
    """Extra keyword arguments for a function, or extra keys for a judge's request."""
    protocol: OperatorOnly[Literal["auto", "openrlhf", "lightrft"]] = "auto"
    """The request format for a URL. `auto` sends the keys of both formats."""
    pattern: Annotated[Text | None, ServerRule(_too_long_to_compile)] = None
    """The regex that `format` matches whole responses with. Default: a think block, then text."""
    case_sensitive: bool = False
    """Make the `exact` grader distinguish upper and lower case."""
    time_limit: OperatorOnly[Count] = 10
    """The CPU seconds for one program of `code`. Its wall-clock limit is three times that."""
    memory_limit: OperatorOnly[Annotated[ByteSize, Field(ge=2**26)]] = ByteSize(2**30)
    """The memory for one program of the `code` grader, such as 2GiB."""
    process_limit: OperatorOnly[Count] = 16
    """The most processes and threads that one program of `code` may have at a time."""
    output_limit: OperatorOnly[Annotated[ByteSize, Field(ge=1)]] = ByteSize(2**20)
    """How much one program of the `code` grader may print beyond its expected output."""
    allow_unsandboxed: Resumable[OperatorOnly[bool]] = False
    """Without a sandbox, let `code` and `gym` run generated code with your files and network."""
    url: Resumable[OperatorOnly[Text | None]] = None
    """The judge's OpenAI-compatible server, such as http://localhost:8000/v1."""
    model: OperatorOnly[Text | None] = None
    """The name of the judge's model on that server."""
    rubric: OperatorOnly[Text | None] = None
    """It tells the judge what makes a response good. The default is each row's rubric column."""
    scale: OperatorOnly[tuple[Number, Number]] = (1, 5)
    """The judge's lowest and highest scores, which become rewards of 0 and 1."""
    api_key_env: Resumable[OperatorOnly[KeyVariable | None]] = None
    """The environment variable with the judge's API key. The default is JUDGE_API_KEY, if set."""

    @classmethod
    def of(cls, item: Any) -> Self:
        """Return the config of a list item, which is a plain source or a mapping."""
        is_mapping = isinstance(item, Mapping | cls)
        return cls.model_validate(item if is_mapping else {"source": item})

    @property
    def kind(self) -> str | None:
        """The built-in reward's name, or function, url or model, or None if it is unknown."""
        source = self.source
        if callable(source):
            return "function"
        if isinstance(source, list) or _is_url(source):
            return "url"
        if source in BUILTIN_REWARDS:
            return source
        if source.startswith(MODEL_PREFIX) or _is_folder(source):
            return "model"
        return "function" if re.search(r"\.py:[^:]+$|^<function ", source) else None

    def stored(self) -> str | dict[str, Any]:
        """Return the shortest form of the item, as a run's recipe stores it."""
        source = self.source if isinstance(self.source, list) else describe_code(self.source)
        settings = {name: getattr(self, name) for name in self.changed()} | {"source": source}
        return source if isinstance(source, str) and len(settings) == 1 else settings

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[\w-]+", name):
            raise ValueError(f"{name!r} cannot name a metric; use letters, digits, - and _")
        return name

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None and not (_is_url(url) or "${env." in url):
            raise ValueError("must begin with http:// or https://")
        return url

    @field_validator("scale")
    @classmethod
    def _check_scale(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] >= scale[1]:
            raise ValueError("give the lowest score and then the highest, such as [1, 5]")
        return scale

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        # A secret URL is stored as the variable that held it.
        if isinstance(self.source, list) and not (
            self.source and all(_is_url(url) or "${env." in url for url in self.source)
        ):
            raise ValueError("a list as the source must hold URLs; make other rewards items")
        if (kind := self.kind) is None:
            return self
        allowed = ("name", "weight", *_SETTINGS_BY_KIND.get(kind, ()))
        for name in self.changed():
            if name not in ("source", *allowed):
                raise ValueError(
                    f"{name} does not apply to {_KIND_NAMES.get(kind, kind)}, which takes "
                    f"{', '.join(allowed)}. Remove it"
                )
        return self


CALL_SETTINGS = {
    name
    for name, field in RewardConfig.model_fields.items()
    if find_marker(field, ResumeRule) == ResumeRule()
}
"""The settings that decide whether a score arrives, but not what it is."""


def _form(item: Any) -> str:
    return "settings" if isinstance(item, Mapping | RewardConfig) else "plain"


RewardItem = Annotated[
    Annotated[Text | Callable[..., Any], Tag("plain")] | Annotated[RewardConfig, Tag("settings")],
    Discriminator(_form),
]


def reward_identity(stored: Any) -> str:
    """Return what identifies a stored item, regardless of its limits and its server's address."""
    settings = RewardConfig.of(stored)
    return "a remote scorer" if settings.kind == "url" else str(settings.source)


def _is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def _is_folder(source: str) -> bool:
    try:
        path = Path(source).expanduser()
        # A checkpoint that has been pruned may still be among its run's `bases/`.
        return path.is_dir() or (path.parent.name == "checkpoints" and path.parent.is_dir())
    except (OSError, RuntimeError):  # It is too long for a path, or names an unknown user's home.
        return False
