"""Convert another tool's config file to a validated recipe or study."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from burnish.config.loader import validate
from burnish.config.overrides import assign, flatten, parse_overrides
from burnish.config.recipe import Recipe
from burnish.config.study import Study
from burnish.importers.detect import read_config
from burnish.importers.result import Imported, MissingKey
from burnish.importers.table import drop_defaults
from burnish.importers.unresolved import ISSUED_KEY, is_secret
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

_MASKED = "It held a login or a token, which is now ***. Write that as ${env.NAME}."


def import_config(file: str | PathLike[str], overrides: Iterable[str] = ()) -> Imported:
    """Import another tool's config, recognized by its content. Scripts and modules are never run.

    Each override is `dotted.key=value`, as for `load_recipe`, and may supply what is needed.
    """
    changes = [*parse_overrides(overrides)]
    # Some configs leave these two to the command, and their defaults and batch sizes follow them.
    kinds = {"method.name": str, "parallel.processes": int}
    preset = {key: value for key, value in changes if type(value) is kinds.get(key)}
    imported = read_config(Path(file), preset)
    masked: list[MissingKey] = []
    settings = _without_secrets(imported.settings, "", masked)
    needs = [*imported.needs, *masked]
    for key, value in changes:
        assign(settings, key, value)
        needs = [need for need in needs if not _overlap(key, need.setting)]
    _check(settings, [need for need in needs if need not in masked], imported.kind, str(file))
    return replace(imported, settings=drop_defaults(settings, imported.kind), needs=tuple(needs))


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _without_secrets(value: Any, key: str, masked: list[MissingKey]) -> Any:
    if isinstance(value, Mapping):
        return {k: _without_secrets(v, f"{key}.{k}".lstrip("."), masked) for k, v in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key, masked) for item in value]
    if not isinstance(value, str):
        return value
    shown = "***" if is_secret(key.rpartition(".")[2]) else ISSUED_KEY.sub("***", redact(value))
    if shown.count("***") > value.count("***"):
        masked.append(MissingKey(key, _MASKED, shown))
    return shown


def _check(settings: dict[str, Any], needs: list[MissingKey], kind: str, file: str) -> None:
    """Validate the settings with placeholders for what is missing, and no variable expanded."""
    whole: dict[str, Any] = {"output": "any"} | deepcopy(settings)
    for need in needs:
        assign(whole, need.setting, need.example)
    origin = f"{file}, as a {kind}"
    try:
        if kind == "recipe":
            validate(Recipe, whole, origin)
            return
        for name, arm in validate(Study, whole, origin).arms.items():
            recipe = deepcopy(whole["recipe"]) | {"output": "any"}
            for key, value in flatten(arm):
                assign(recipe, key, value)
            validate(Recipe, recipe, f"{origin}, arm {name}")
    except InputError as error:
        error.add_note(f"Change the config, or add an override: burnish import {file} KEY=VALUE")
        raise
