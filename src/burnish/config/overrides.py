"""Read and set nested settings by dotted keys, as in the override `optimizer.lr=1e-5`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

from pydantic import BaseModel

from burnish.config.data import SPLITS
from burnish.config.serialization import parse_yaml
from burnish.utils.errors import InputError

# Overriding one of a pair replaces the other, so `train.epochs=2` works on any recipe.
_ALTERNATIVES = [
    ("steps", "epochs"),
    ("steps", "max_steps"),
    ("steps", "max_steps_per_epoch"),
    ("warmup_steps", "warmup_ratio"),
    ("every", "every_epochs"),
    ("eval", "eval_ratio"),
    ("test", "test_ratio"),
]
# These sections may be written as one value, which then stands for the given key.
_SHORTHANDS = {
    "environment": "name",
    "agent": "run",
    "method.pretrain.data": "path",
    **{f"data.{split}": "path" for split in SPLITS},
}


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"{override!r}: write an override as key=value, like optimizer.lr=1e-5.")
    return key, parse_yaml(text, key)


def parse_overrides(overrides: Iterable[str]) -> Iterator[tuple[str, Any]]:
    return map(parse_override, [overrides] if isinstance(overrides, str) else overrides)


def lookup(settings: Any, key: str) -> Any:
    """Return the value at a dotted key, or None if there is none."""
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, Mapping) else None
    return settings


def flatten(
    settings: Mapping[Any, Any],
    is_section: Callable[[str, Mapping[Any, Any]], bool] = lambda key, value: bool(value),
    prefix: str = "",
) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key. A mapping that is not a section counts as a value."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and is_section(f"{prefix}{name}", value):
            yield from flatten(value, is_section, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in place."""
    *parents, leaf = key.split(".")
    section = settings
    if parents[:1] == ["reward"] and len(parents) > 1 and parents[1].isdecimal():
        section, parents = _reward_at(int(parents[1]), settings, key), parents[2:]
    for depth, name in enumerate(parents, start=1):
        short, given = _SHORTHANDS.get(".".join(parents[:depth])), section.get(name)
        if short and (isinstance(given, str | PathLike) or callable(given)):
            section[name] = {short: given}
        if section.get(name) is None:
            section[name] = {}
        if not isinstance(section[name], dict):
            raise InputError(f"{key}: {'.'.join(parents[:depth])} is a value, not a section.")
        section = section[name]
    for pair in _ALTERNATIVES:
        if leaf in pair and value:
            section.pop(pair[1 - pair.index(leaf)], None)
    section[leaf] = copy_settings(value)


def copy_settings(value: Any) -> Any:
    """Copy sections into new dictionaries, so that overrides leave the caller's untouched."""
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name in value.model_fields_set}
    return {k: copy_settings(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def with_settings(section: Any, settings: Mapping[str, Any]) -> Any:
    """Return a copy of a validated config with the dotted keys set, without validating it again."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        inner = with_settings(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: inner})
    return section


def _reward_at(index: int, settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Turn an item of the reward list into a mapping, so that `reward.0.timeout=5` always works."""
    given = settings.get("reward") or []
    settings["reward"] = items = list(given) if isinstance(given, list | tuple) else [given]
    if index >= len(items):
        raise InputError(f"{key}: there are {len(items)} rewards, which are counted from 0.")
    item = copy_settings(items[index])
    items[index] = item if isinstance(item, dict) else {"source": item}
    return items[index]
