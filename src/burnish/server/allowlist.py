"""Check a request's recipe against what its settings declare (see `burnish.config.markers`).

This reads the plain JSON before the schema does, because validating a recipe already opens files.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import ByteSize

from burnish.config.agent import AgentConfig
from burnish.config.catalog import bundled_paths
from burnish.config.data import SourceConfig
from burnish.config.environment import CALCULATOR, EnvironmentConfig
from burnish.config.error_messages import suggest_key
from burnish.config.fields import BaseConfig, as_list, sections_in
from burnish.config.markers import ServerRule, find_marker
from burnish.config.methods import METHODS
from burnish.config.recipe import Recipe
from burnish.config.rewards import RewardConfig
from burnish.config.tasks import GENERATED_MATH_TASKS, HELD_OUT, TaskConfig
from burnish.server.settings import ServerSettings
from burnish.server.uploads import checked_path
from burnish.utils.errors import InputError, did_you_mean

ALLOWED_GRADERS = ("math", "exact", "choice", "format", "tool_call")
"""The graders that run no code from a row or a response, and call no other server."""
ALLOWED_TASKS = GENERATED_MATH_TASKS

Rule = ServerRule | type[BaseConfig] | None
"""A key's rule: that of a value, the class of a section, or None if the key is refused."""


@dataclass(frozen=True)
class Registry:
    """Everything that a request may refer to by name."""

    settings: ServerSettings
    locate_upload: Callable[[str], Path | None]
    """Return the folder of the upload NAMESPACE/NAME, if there is one."""
    locate_result: Callable[[str], Path | None] = lambda name: None
    """Return the folder of a completed job's model, if the name stands for one."""


def apply_allowlist(recipe: Mapping[str, Any], registry: Registry) -> dict[str, Any]:
    """Return the recipe with its names resolved, or raise `InputError` if any part is refused."""
    if "${env." in json.dumps(recipe):
        raise InputError("A request cannot read the server's environment with ${env...}.")
    rules = dict(RULES)
    # Methods may declare one key differently. The schema refuses the keys of the other methods.
    method = recipe.get("method") if isinstance(recipe, Mapping) else None
    if isinstance(method, Mapping) and (config := METHODS.get(str(method.get("name")))):
        rules.update(_declared_rules(config, "method."))
    return _Resolver(registry, rules).section(recipe, "")


def _declared_rules(
    config: type[BaseConfig], prefix: str = "", inherited: ServerRule | None = None
) -> Iterator[tuple[str, Rule]]:
    for name, field in config.model_fields.items():
        declared = find_marker(field, ServerRule) or inherited
        sections = list(sections_in(field.annotation))
        default = ServerRule() if _is_plain(field.annotation) else None
        yield prefix + name, sections[0] if sections else declared or default
        for section in sections:
            yield from _declared_rules(section, f"{prefix}{name}.", declared)


def _is_plain(annotation: Any) -> bool:
    """Return whether a type holds only numbers, switches and choices."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_plain(members[0])
    if origin is Literal or annotation in (bool, int, float, ByteSize, NoneType, ...):
        return True
    is_other_class = isinstance(origin, type) and origin not in (list, tuple, UnionType)
    return bool(members) and not is_other_class and all(map(_is_plain, members))


@dataclass(frozen=True)
class _Resolver:
    registry: Registry
    rules: Mapping[str, Rule]

    def section(self, given: Any, key: str) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise InputError(f"{key or 'recipe'}: expected a section, got {given!r:.80}.")
        resolved = {}
        for name, value in given.items():
            child = f"{key}.{name}" if key else str(name)
            if child not in self.rules:
                hint = suggest_key(child[:200], set(self.rules))
                raise InputError(f"{child:.200}: unknown key. {hint}")
            if "." in str(name) or (rule := self.rules[child]) is None:
                raise InputError(f"{child}: a request cannot set this.")
            resolved[name] = None if value is None else self._apply(rule, value, child)
        return resolved

    def _apply(self, rule: ServerRule | type[BaseConfig], value: Any, key: str) -> Any:
        if isinstance(rule, ServerRule):
            if objection := rule.objection(value):
                raise InputError(f"{key}: {objection}.")
            # A reward's source is looked up by `_reward`, which needs the item's other keys.
            lookups = {"model": self._model, "dataset": self._dataset, "task": self._task}
            return lookups[rule.lookup](value, key) if rule.lookup in lookups else value
        items = {SourceConfig: self._source, RewardConfig: self._reward, TaskConfig: self._named}
        if rule not in items:
            sections = {EnvironmentConfig: self._environment, AgentConfig: self._agent}
            return sections.get(rule, self.section)(value, key)
        if isinstance(value, list):
            return [items[rule](item, key) for item in value]
        return items[rule](value, key)

    def _named(self, value: Any, key: str) -> dict[str, Any]:
        """Resolve a section that may be written as its name alone."""
        return self.section(value if isinstance(value, Mapping) else {"name": value}, key)

    def _model(self, name: Any, key: str) -> str:
        if isinstance(name, str) and (result := self.registry.locate_result(name)):
            return str(result)
        models = self.registry.settings.models
        if not isinstance(name, str) or name not in models:
            hint = did_you_mean(str(name)[:200], models)
            raise InputError(f"{key}: this server has no model {name!r:.200}. {hint}")
        return models[name]

    def _source(self, value: Any, key: str) -> dict[str, Any] | str:
        given = {"path": value} if isinstance(value, str) else value
        if not isinstance(given, Mapping) or not isinstance(given.get("path"), str):
            raise InputError(f"{key}: name a dataset. Rows are uploaded, not sent with the recipe.")
        settings = self.section(given, key)
        dataset = settings.pop("path")
        if isinstance(dataset, str):
            return {"path": dataset} | settings if settings else dataset
        if "split" in dataset and "split" in settings:
            raise InputError(f"{key}.split: the server's {given['path']} is one split already.")
        return dict(dataset | settings)

    def _dataset(self, name: Any, key: str) -> Any:
        if not isinstance(name, str):
            raise InputError(f"{key}: name a dataset.")
        if name in (registered := self.registry.settings.datasets):
            return registered[name]
        if name in ALLOWED_TASKS:
            return name
        repository, inside = "/".join(name.split("/")[:2]), name.split("/", 2)[2:]
        if (folder := self.registry.locate_upload(repository)) is None:
            raise InputError(
                f"{key}: this server has no dataset {name!r:.200}. Upload it as NAMESPACE/NAME, "
                f"or choose from: {', '.join([*registered, *ALLOWED_TASKS])}."
            )
        if not (path := folder.joinpath(*map(checked_path, inside))).exists():
            raise InputError(f"{key}: the dataset {repository} has no {inside[0]!r}.")
        return str(path)

    def _reward(self, value: Any, key: str) -> dict[str, Any]:
        settings = self.section(value if isinstance(value, Mapping) else {"source": value}, key)
        name, registered = settings.pop("source", None), self.registry.settings.rewards
        if isinstance(name, str) and name in registered:
            if fixed := settings.keys() - {"name", "weight"}:
                raise InputError(f"{key}.{min(fixed)}: the server's operator sets this for {name}.")
            item = registered[name]
            return dict({"source": item} if isinstance(item, str) else item) | settings
        if name not in ALLOWED_GRADERS:
            hint = did_you_mean(str(name)[:200], {*ALLOWED_GRADERS, *registered})
            raise InputError(f"{key}: this server has no reward {name!r:.200}. {hint}")
        return {"source": name, **settings}

    def _environment(self, value: Any, key: str) -> dict[str, Any]:
        given = dict(value) if isinstance(value, Mapping) else {"name": value}
        name, names, server = (
            given.pop("name", None),
            given.pop("tools", None),
            self.registry.settings,
        )
        tools = [_registered(server.tools, "tool", tool, f"{key}.tools") for tool in as_list(names)]
        known = {CALCULATOR: CALCULATOR} | server.environments
        item = {} if name is None else _registered(known, "environment", name, key)
        if item == CALCULATOR and not tools:
            return {"name": CALCULATOR} | self.section(given, key)
        section = {"name": item} if isinstance(item, str) else item
        section = self._with_limits(section, given, key, ("max_turns", "max_tokens"))
        return section | ({"tools": [*as_list(section.get("tools")), *tools]} if tools else {})

    def _agent(self, value: Any, key: str) -> dict[str, Any]:
        given = dict(value) if isinstance(value, Mapping) else {"run": value}
        name = given.pop("run", None)
        self.section(given, key)  # A command is refused for what it is.
        item = _registered(self.registry.settings.agents, "agent", name, key)
        section = {"run": item} if isinstance(item, str) else item
        return self._with_limits(section, given, key, ("max_calls", "max_tokens"))

    def _with_limits(
        self, registered: Mapping[str, Any], given: Any, key: str, limits: tuple[str, ...]
    ) -> dict[str, Any]:
        """A request may set those limits of an episode that the operator has left open."""
        settings = self.section(given, key)
        if fixed := settings.keys() - ({*limits} - registered.keys()):
            raise InputError(f"{key}.{min(fixed)}: the server's operator sets this.")
        return {**registered, **settings}

    def _task(self, name: Any, key: str) -> Any:
        is_word = isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
        if name not in ALLOWED_TASKS and (not is_word or name in bundled_paths("task")):
            raise InputError(
                f"{key}: on this server a task is {HELD_OUT}, one of {', '.join(ALLOWED_TASKS)}, "
                f"or one of your own with data and a reward. {name!r:.200} is a file, or "
                "downloads its data."
            )
        return name


def _registered(known: Mapping[str, Any], kind: str, name: Any, key: str) -> Any:
    if not isinstance(name, str) or name not in known:
        hint = did_you_mean(str(name)[:200], known) if known else "Its operator registers them."
        raise InputError(f"{key}: this server has no {kind} {name!r:.200}. {hint}")
    return known[name]


RULES = dict(_declared_rules(Recipe))
MODEL_KEYS = {key for key, rule in RULES.items() if rule == ServerRule(lookup="model")}
