"""A recipe's `engine` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from burnish.config.fields import (
    Auto,
    BaseConfig,
    Count,
    KeyVariable,
    Location,
    Natural,
    OneOrMore,
    Positive,
    Text,
)
from burnish.config.markers import External, Resumable, server_choices

SyncRoute = Literal["disk", "nccl", "ipc", "http"]

_LAUNCH_SETTINGS = ("command", "args", "replicas", "tensor_parallel", "devices", "memory_share")
_SERVER_SETTINGS = (
    *("url", "api_key_env", *_LAUNCH_SETTINGS),
    *("sleep", "timeout", "max_wait", "sync", "weights_folder"),
)
_RESERVED_FLAGS = (
    "--host",
    "--port",
    "--uds",
    "--api-key",
    "--admin-api-key",
    "--served-model-name",
    "--logprobs-mode",
)


def has_login(url: str) -> bool:
    return "@" in url.partition("://")[2].partition("/")[0]


class EngineConfig(BaseConfig):
    name: Annotated[Resumable[Literal["local", "vllm", "sglang"]], server_choices("local")] = (
        "local"
    )
    """The inference engine. `local` samples from the model that is being trained."""
    slots: Resumable[Count | Auto] = "auto"
    """The most responses that are generated at a time. With servers, it is per replica."""
    lag: Natural = 0
    """Sample each rollout this many steps ahead, so that sampling overlaps with training."""
    max_staleness: Natural = 0
    """Learn from the groups that finish first, each started at most this many steps ago."""
    lockstep: Resumable[bool | Auto] = "auto"
    """Episodes take their turns together. `auto` does so only if a run needs it to repeat."""
    url: Resumable[External[OneOrMore[Text]]] = []
    """The URL of each running replica. Without any, Burnish starts and stops the servers."""
    api_key_env: Resumable[External[KeyVariable | None]] = None
    """The variable with the key for `url`. Default: VLLM_API_KEY or SGLANG_ADMIN_API_KEY."""
    command: Resumable[External[Location | None]] = None
    """The vllm or sglang executable, in its own environment. By default it is found on PATH."""
    args: Resumable[External[OneOrMore[Text]]] = []
    """Extra command-line arguments for the servers that Burnish starts, one word per item."""
    replicas: Resumable[External[Count | Auto]] = "auto"
    """The number of servers to start. Each holds a whole copy of the model."""
    tensor_parallel: Resumable[External[Count | Auto]] = "auto"
    """The tensor-parallel size, which is the number of GPUs that each server uses."""
    devices: Resumable[External[OneOrMore[Natural] | Auto]] = []
    """The servers' GPU indices. By default they share training's. `auto` may take any GPU."""
    memory_share: Resumable[External[Annotated[Positive, Field(lt=1)] | Auto]] = "auto"
    """The fraction of GPU memory for a server. `auto` is 0.85, or what training leaves."""
    sleep: Resumable[External[bool | Auto]] = "auto"
    """Free the servers' memory between rollouts. `auto` does so on training's GPUs."""
    timeout: Resumable[External[Positive]] = 60.0
    """The run stops if a server is unresponsive, or keeps failing, for this many seconds."""
    max_wait: Resumable[External[Positive]] = 1800.0
    """A live server may take this many seconds to start, load weights or finish a response."""
    sync: Resumable[External[SyncRoute | Auto]] = "auto"
    """How weights reach the servers. `auto` goes by their placement, and falls back to `disk`."""
    weights_folder: Resumable[External[Location | None]] = None
    """The folder for `sync: disk`, which servers must see at the same path. Default: the run's."""

    def changed(self, *names: str) -> list[str]:
        # Stored recipes have these as 1 with any engine, which asks for nothing.
        ones = [name for name in ("replicas", "tensor_parallel") if getattr(self, name) == 1]
        return [name for name in super().changed(*names) if name not in ones]

    @property
    def gpus_per_replica(self) -> int:
        """The tensor-parallel size. Where no plan has chosen it, it is the least that will do."""
        if self.tensor_parallel != "auto":
            return self.tensor_parallel
        return 1 if self.replicas == "auto" else max(1, len(self._named_gpus) // self.replicas)

    @property
    def replica_count(self) -> int:
        """The number of servers to start. Where no plan has chosen it, they fill `devices`."""
        if self.replicas != "auto":
            return self.replicas
        return max(1, len(self._named_gpus) // self.gpus_per_replica)

    @property
    def gpus(self) -> list[int]:
        return self._named_gpus or list(range(self.replica_count * self.gpus_per_replica))

    @property
    def _named_gpus(self) -> list[int]:
        return [] if self.devices == "auto" else self.devices

    @property
    def is_server(self) -> bool:
        return self.name != "local"

    @property
    def samples_ahead(self) -> str | None:
        """The key by which rollouts come from older weights than the step's, if any."""
        return next((f"engine.{name}" for name in self.changed("lag", "max_staleness")), None)

    @property
    def resolved_lockstep(self) -> bool | Auto:
        return False if self.max_staleness else self.lockstep

    @property
    def starts_servers(self) -> bool:
        return self.is_server and not self.url

    @field_validator("url")
    @classmethod
    def _web_addresses(cls, urls: list[str]) -> list[str]:
        if not all(url.startswith(("http://", "https://")) for url in urls):
            raise ValueError("each address must start with http:// or https://")
        if len({url.rstrip("/") for url in urls}) < len(urls):
            raise ValueError("an address is given twice; name each replica once")
        return urls

    @field_validator("args")
    @classmethod
    def _no_reserved_flags(cls, words: list[str]) -> list[str]:
        for flag in (word.partition("=")[0].replace("_", "-") for word in words):
            if flag in _RESERVED_FLAGS:
                raise ValueError(f"Burnish decides {flag} itself. Remove it, or give engine.url")
            if flag.startswith("--") and " " in flag:
                raise ValueError(f"each item is one word; write [{', '.join(flag.split())}]")
        return words

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if not self.is_server and (unused := self.changed(*_SERVER_SETTINGS)):
            raise ValueError(f"{unused[0]} needs a server; set engine.name to vllm or sglang")
        if self.url and (unused := self.changed(*_LAUNCH_SETTINGS)):
            raise ValueError(
                f"{unused[0]} is for servers that Burnish starts, but url names running ones. "
                "Remove one of the two"
            )
        if self.api_key_env and not self.url:
            raise ValueError("api_key_env is for url. Servers started here get their own key")
        if self.api_key_env and any(map(has_login, self.url)):
            raise ValueError("a login in url would be sent in place of api_key_env's key. Give one")
        if self.weights_folder and self.sync not in ("auto", "disk"):
            raise ValueError(f"weights_folder is for sync: disk, not {self.sync}. Remove one")
        if self.url and self.sync == "ipc":
            raise ValueError(
                "sync: ipc is for servers that Burnish starts, since it must know their GPUs and "
                "keep other users out. Remove it, or url"
            )
        if self.max_staleness and (fixed := self.lag or self.lockstep is True):
            other = "lockstep" if fixed is True else "lag"
            raise ValueError(f"{other} fixes a schedule, and max_staleness has none. Remove one")
        needed = self.replica_count * self.gpus_per_replica
        if (named := self._named_gpus) and not len(named) == len(set(named)) == needed:
            raise ValueError(
                f"devices must name {needed} different GPUs, which is replicas x tensor_parallel"
            )
        return self
