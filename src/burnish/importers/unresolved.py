"""Values that a config leaves until run time, and secrets, which must not be shown."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_SECRET = re.compile(
    r"api[-_]?key|(?-i:[a-z]Token$)|secret|passw|credential|authorization|"
    r"(access|auth|private|wandb|openai|anthropic|judge)_key"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!per_)(?<![a-z])token$",
    re.IGNORECASE,
)
ISSUED_KEY = re.compile(
    r"(?<![\w-])((sk|nvapi)-[\w-]{20,}|(hf|ghp)_[^\W_]{30,}|Bearer [\w.-]{20,})"
)
"""This matches API keys and tokens, which are secret whatever their field is called."""
_INTERPOLATION = re.compile(r"\$\{(?!env\.)\w*\.[\w.]+[:}]")


@dataclass(frozen=True)
class Unresolved:
    """A placeholder for a value that only running the file would give."""

    line: int | None = None

    def __str__(self) -> str:
        where = f" (line {self.line})" if self.line else ""
        return f"Only running the file would give this value{where}."


@dataclass(frozen=True)
class EnvValue:
    """Text that depends on the environment."""

    reference: str
    """The text as a recipe writes it, with `${env.X}`."""
    value: Any
    """Its value if no variable is set."""

    @classmethod
    def named(cls, name: str, default: Any, line: int) -> Any:
        if is_secret(name) and default:
            default = Unresolved(line)
        if isinstance(default, Unresolved):
            return cls(f"${{env.{name}}}", default)
        if isinstance(default, str | None) and "}" not in (default or ""):
            return cls(f"${{env.{name}:={default or ''}}}", default)
        return default


def is_secret(name: object) -> bool:
    return bool(_SECRET.search(str(name)))


def resolve_env_defaults(value: Any) -> Any:
    """Return the value with every environment variable at its default."""
    if isinstance(value, Mapping):
        return {key: resolve_env_defaults(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [resolve_env_defaults(item) for item in value]
    return value.value if isinstance(value, EnvValue) else value


def mark_interpolations(value: Any) -> Any:
    """Mark values such as `${oc.env:HOME}` as unresolved: OmegaConf fills them in at run time."""
    if isinstance(value, Mapping):
        return {key: mark_interpolations(item) for key, item in value.items()}
    return Unresolved() if isinstance(value, str) and _INTERPOLATION.search(value) else value


def find_unresolved(value: Any) -> Iterator[Unresolved]:
    if isinstance(value, Unresolved):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_unresolved(item)
