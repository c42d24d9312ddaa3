"""Validate tasks and engine settings that are given outside a recipe."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from pydantic import ValidationError

from burnish.config.engine import EngineConfig
from burnish.config.error_messages import explain_errors
from burnish.config.fields import BaseConfig
from burnish.config.loader import read_source
from burnish.config.overrides import assign
from burnish.config.schema import EvalConfig
from burnish.config.tasks import TaskConfig, check_task_names
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

TaskSource = TaskConfig | Mapping[str, Any] | str | PathLike[str]


class _AsInRecipe(BaseConfig):
    """These have a recipe's keys, so that mistakes get the same messages as in a recipe."""

    eval: EvalConfig = EvalConfig()
    engine: EngineConfig = EngineConfig()


def load_tasks(given: TaskSource | Sequence[TaskSource]) -> list[TaskConfig]:
    sources = list(given) if isinstance(given, list | tuple) else [given]
    if not sources:
        raise InputError("task: name at least one, such as gsm8k.")
    tasks = [_validate({"eval": {"tasks": [one]}}, _label(one)).eval.tasks[0] for one in sources]
    try:
        check_task_names(tasks)
    except ValueError as error:
        raise InputError(f"task: {error}.") from None
    return tasks


def with_override(task: TaskConfig, key: str, value: Any) -> TaskConfig:
    """Return the task with a dotted key set. Rewards count from 0, as in `reward.0.timeout`."""
    _, _, settings = read_source(task)
    assign(settings, key, value)
    return load_tasks(settings)[0]


def load_engine(given: EngineConfig | Mapping[str, Any] | None) -> EngineConfig:
    engine = _validate({"engine": given or {}}, "").engine
    if unused := engine.changed("lag", "max_staleness", "sleep", "sync", "weights_folder"):
        raise InputError(f"engine.{unused[0]} is for training. Remove it.")
    return engine


def _validate(settings: dict[str, Any], label: str) -> _AsInRecipe:
    try:
        return _AsInRecipe.model_validate(settings)
    except ValidationError as error:
        lines = (
            line.replace("eval.tasks.", "").removeprefix("eval.tasks: ")
            for line in explain_errors(error)
        )
        raise InputError(redact(label + "\n  ".join(lines))) from None


def _label(source: Any) -> str:
    name = source.get("name") if isinstance(source, Mapping) else source
    return f"task {name}: " if isinstance(name, str | PathLike) else "task: "
