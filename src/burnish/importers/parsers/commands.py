"""A command's words as a config, in the syntax of OmegaConf, Hydra or transformers' parser."""

import re
from pathlib import Path
from typing import Any

from burnish.config.overrides import assign
from burnish.config.serialization import parse_yaml
from burnish.importers.parsers.files import included
from burnish.importers.parsers.shell import after_equals, flag_name, read_flags, text_of
from burnish.importers.unresolved import EnvValue, Unresolved, resolve_env_defaults
from burnish.utils.errors import InputError

_OVERRIDE = re.compile(r"\+*([A-Za-z_][\w.]*)=")
_LISTS = (
    *("lora_target_modules", "lora_target_parameters", "lora_modules_to_save", "report_to"),
    *("loss_type", "loss_weights", "reward_funcs", "reward_weights"),
)


def joined(commands: list[list[Any]]) -> list[list[Any]]:
    """Join flags and dotted overrides that stand on lines of their own to the command before."""
    whole: list[list[Any]] = []
    for words in filter(None, commands):
        if whole and (flag_name(words[0]) or _OVERRIDE.match(text_of(words[0]))):
            whole[-1] += words
        else:
            whole.append(words)
    return whole


def as_line(words: list[Any]) -> str:
    return " ".join(map(text_of, words)).replace("-", "_")


def omegaconf(words: list[Any], path: Path) -> dict[str, Any]:
    """Read EasyR1's command line, which has `config=FILE` and dotted keys with YAML values."""
    overrides = {}
    for word in words[words.index("verl.trainer.main") + 1 :]:
        if isinstance(word, Unresolved):
            raise InputError(f"{path}, line {word.line}: only running it would give this override.")
        overrides[text_of(word).partition("=")[0]] = after_equals(word)
    name = resolve_env_defaults(overrides.pop("config", None))
    return _with(included(name, path) if name else {}, overrides, path)


def hydra(words: list[Any], path: Path) -> tuple[dict[str, Any], list[Unresolved]]:
    """Return the overrides, and the words after the program that only running would give."""
    starts = (at for at, word in enumerate(words) if re.search(r"main_\w+(\.py)?$", text_of(word)))
    words = words[next(starts, 0) :]
    flags, _ = read_flags(words, (), ())
    unread = [w for w in words if not text_of(w) or re.fullmatch(r"\$\{env\.\w+\}", text_of(w))]
    strays = [word for word in resolve_env_defaults(unread) if isinstance(word, Unresolved)]
    return _with({}, flags | _overrides(words), path), strays


def hf_flags(words: list[Any], path: Path) -> tuple[dict[str, Any], list[Unresolved]]:
    """Read flags on top of a YAML file, which follows `--config` or the word `train`."""
    flags, strays = read_flags(words, (), _LISTS)
    name = flags.pop("config", None)
    for at, word in enumerate(words[1:], start=1):
        if re.search(r"\btrain(\.py)?$", text_of(words[at - 1])) and text_of(word).endswith("ml"):
            name, flags = word, flags | _overrides(words[at:])
    values: dict[str, Any] = {}
    for key, value in flags.items():
        if key.startswith("no_") and value is True:
            key, value = key.removeprefix("no_"), False
        values[key] = value[0] if isinstance(value, list) and len(value) == 1 else value
    config = included(resolve_env_defaults(name), path) if name else {}
    return _with(config, values, path), strays


def _overrides(words: list[Any]) -> dict[str, Any]:
    keys = ((_OVERRIDE.match(text_of(word)), word) for word in words)
    return {key[1]: after_equals(word) for key, word in keys if key}


def _with(config: dict[str, Any], overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    for key, value in overrides.items():
        if isinstance(value, EnvValue) and re.fullmatch(r"\[.*\]", value.reference):
            value = [item.strip(" '\"") for item in value.reference[1:-1].split(",")]
        elif isinstance(value, str) and re.fullmatch(r"[\[{].*[\]}]|null|['\"].*", value):
            value = parse_yaml(value, f"{path}: {key}")
        assign(config, key, value)
    return config
