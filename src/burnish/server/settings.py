"""What the operator decides: the address, the keys, what requests may name, and the limits."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, JsonValue, ValidationInfo, field_validator, model_validator

from burnish.config.agent import AgentConfig
from burnish.config.data import SourceConfig
from burnish.config.environment import CALCULATOR, EnvironmentConfig
from burnish.config.fields import BaseConfig, Count, Location, Natural, OneOrMore, Positive, Text
from burnish.config.loader import ConfigT, validate
from burnish.config.rewards import RewardConfig
from burnish.utils.errors import InputError
from burnish.utils.user_code.loader import is_file_spec

KEYS_VARIABLE = "BURNISH_API_KEYS"
SNAPSHOTS = "snapshots"

_NAME = re.compile(r"\w[\w.@+/-]{0,199}", re.ASCII)
_KEY = re.compile(r"[!-~]{16,}")
Size = Annotated[ByteSize, Field(ge=1)]


class ServerSettings(BaseConfig):
    dir: Path
    """The data folder: the database, the uploads and the jobs."""
    models: dict[str, Location]
    """What requests may train, or learn from, by the names that they use."""
    datasets: dict[str, Location | dict[str, JsonValue]] = Field(default_factory=dict)
    """Data that requests may name besides uploads, each in the form of a recipe's data.train."""
    rewards: dict[str, Text | dict[str, JsonValue]] = Field(default_factory=dict)
    """Rewards that requests may name besides the plain graders, each as in a recipe."""
    environments: dict[str, Text | dict[str, JsonValue]] = Field(default_factory=dict)
    """Environments that requests may name besides the calculator, each as in a recipe."""
    tools: dict[str, Text | dict[str, JsonValue]] = Field(default_factory=dict)
    """Functions and MCP servers that requests may name, each as in environment.tools."""
    agents: dict[str, Text | dict[str, JsonValue]] = Field(default_factory=dict)
    """Agents that requests may name, each as in a recipe."""
    host: Text = "127.0.0.1"
    port: Annotated[Natural, Field(le=65535)] = 8000
    keys: dict[str, str] = Field(default_factory=dict, repr=False)
    """API keys, by the names that jobs record."""
    allowed_hosts: OneOrMore[Text] = Field(default_factory=list)
    """Names under which clients reach the server, besides its own."""
    max_body: Size = ByteSize(2**20)
    max_upload: Size = ByteSize(2**30)
    """The size of one uploaded dataset, over all its files."""
    quota: Size | None = None
    """The disk space of each key's uploads and jobs. Default: a part of what is free."""
    max_queue: Count = 1000
    """Jobs that may wait, with those that are being checked."""
    max_running: Count | None = None
    threads: Count | None = None
    """The threads of each job. Default: a GPU's part of the cores, or all, but at most 8."""
    memory: Size | None = None
    """The host's memory that jobs may have together. Default: all."""
    retries: Natural = 3
    """Crashes in a row, without a new checkpoint, after which a job is still resumed."""
    time_limit: Positive | None = None
    """Seconds of running for any job. A request may set a lower limit."""
    plan_timeout: Positive = 600.0
    nice: Annotated[Natural, Field(le=19)] = 5
    """How much lower the priority of jobs is than the server's."""
    tinker_clients: Count = 16
    """The training clients that one key may have at once."""
    tinker_timeout: Positive = 300.0
    """Seconds of silence after which a Tinker session is saved and freed."""
    tinker_precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @field_validator("dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("models", "datasets", "rewards", "environments", "tools", "agents", "keys")
    @classmethod
    def _plain_names(cls, named: dict[str, Any]) -> dict[str, Any]:
        if not all(map(_NAME.fullmatch, named)):  # It is not quoted, since it may be a key.
            raise ValueError("each name is letters, digits and any of . _ - + @ /")
        return named

    @field_validator("models")
    @classmethod
    def _models_exist(cls, models: dict[str, str]) -> dict[str, str]:
        if not models:
            raise ValueError("register at least one, as in --model small=Qwen/Qwen3-0.6B")
        for name, model in models.items():
            if _is_missing(model):
                raise ValueError(f"{name}: there is no folder {model}")
        return models

    @field_validator("datasets")
    @classmethod
    def _datasets_exist(cls, datasets: dict[str, Any]) -> dict[str, Any]:
        for name, given in datasets.items():
            source = _validate(
                SourceConfig, {"path": given} if isinstance(given, str) else given, name
            )
            if _is_missing(source.path):
                raise ValueError(f"{name}: there is no file or folder {source.path}")
        return datasets

    @field_validator("rewards")
    @classmethod
    def _rewards_exist(cls, rewards: dict[str, Any]) -> dict[str, Any]:
        for name, given in rewards.items():
            item = _validate(
                RewardConfig, {"source": given} if isinstance(given, str) else given, name
            )
            if item.kind is None and "${env." not in str(item.source):
                raise ValueError(
                    f"{name} is not a reward. Give a grader, file.py:function, a URL or model:NAME"
                )
        return rewards

    @field_validator("environments", "tools", "agents")
    @classmethod
    def _code_exists(cls, named: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for name, given in named.items():
            for spec in code_of(str(info.field_name), given, name):
                if spec == CALCULATOR or "${env." in spec:
                    continue
                if not is_file_spec(spec):
                    raise ValueError(f"{name}: {spec!r} names no code. Write it as file.py:name")
                if not os.path.isfile(file := os.path.expanduser(spec.rpartition(":")[0])):
                    raise ValueError(f"{name}: there is no file {file}")
        return named

    @field_validator("keys")
    @classmethod
    def _hard_to_guess(cls, keys: dict[str, str]) -> dict[str, str]:
        for name in (name for name, key in keys.items() if not _KEY.fullmatch(key)):
            raise ValueError(f"the key of {name} needs 16 or more ASCII characters, and no spaces")
        if len(set(keys.values())) < len(keys):
            raise ValueError("two names have the same key, so jobs could not tell them apart")
        if len({name.lower() for name in keys}) < len(keys):
            raise ValueError("two names differ only in case, so they might share a folder")
        return keys

    @model_validator(mode="after")
    def _needs_keys_if_public(self) -> Self:
        if not self.is_loopback and not self.keys:
            raise ValueError(
                f"host: other machines can reach {self.host}, so it needs API keys. "
                f"Give --keys FILE, or set {KEYS_VARIABLE}=NAME=KEY"
            )
        return self


def code_of(kind: str, given: Any, name: str) -> list[str]:
    """Check one of the `environments`, `tools` or `agents`, and return its Python code."""
    if kind == "agents":
        return [str(run)] if (run := _validate(AgentConfig, given, name).run) else []
    section = {"tools": [given]} if kind == "tools" else given
    return [*map(str, _validate(EnvironmentConfig, section, name).code)]


def _validate(section: type[ConfigT], given: Any, name: str) -> ConfigT:
    try:
        return validate(section, given, name)
    except InputError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def _is_missing(location: str) -> bool:
    """Return whether this is a path that does not exist. Hub ids and URLs are left to the plan."""
    is_path = location.startswith((".", "/", "~")) and "${env." not in location
    return is_path and not os.path.exists(os.path.expanduser(location))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
