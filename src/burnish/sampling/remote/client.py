"""The interface of a vLLM or SGLang client: how to launch a server, and how to call its routes."""

import base64
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

import httpx

from burnish.batch.episode import Routing
from burnish.config.engine import SyncRoute
from burnish.config.model import LoraConfig
from burnish.sampling.protocol import SamplingParams
from burnish.sampling.remote.buckets import Bucket, Handle
from burnish.utils.calls import CallError
from burnish.utils.calls.http import send

LOOPBACK = "127.0.0.1"
SERVED_NAME = "burnish"
INITIAL_LABEL = "default"  # The weight version that a server reports when it has just started.
LABEL_PREFIX = "burnish-"  # Every `WeightSnapshot.owner` begins with it.
PARTIAL = "-partial"  # It follows the label while a transfer is under way.
PRIVATE_FOLDER = "<private folder>"  # As a variable's value, it becomes the server's own folder.

Post = Callable[..., Any]
"""A blocking call `post(route, **body)` that returns the parsed reply."""


@dataclass(frozen=True)
class WeightSnapshot:
    """The policy as servers are to hold it."""

    folder: Path
    label: str
    """A name that begins with `owner` and is unique, even among restarts of the same run."""
    owner: str
    """A name for the run, by which a resumed one finds the adapters that it left behind."""
    version: int
    is_adapter: bool
    route: SyncRoute = "disk"

    @property
    def is_streamed(self) -> bool:
        """Whether the weights go straight from the trainer, and `folder` holds all but them."""
        return self.route != "disk" and not self.is_adapter


@dataclass(frozen=True)
class LaunchSpec:
    """The settings with which Burnish starts a server."""

    model: str
    revision: str | None
    tokenizer: str
    dtype: str
    context: int
    slots: int
    tensor_parallel: int
    memory_share: float | None  # None without a GPU.
    lora_rank: int | None
    sleeps: bool
    trust_remote_code: bool
    sampling: SamplingParams
    returns_routing: bool = False
    processor: Mapping[str, Any] | None = None
    """The recipe's settings for the processor, or None if the server is sent no images."""
    route: SyncRoute = "disk"
    """How all weights will come. Unless that is by disk, the server starts without any."""


class ServerAddress(NamedTuple):
    url: str
    key: str | None = None
    socket: str | None = None  # A Unix socket, for a server without a port.


class OriginalModel(NamedTuple):
    """The weights that a user's server had before Burnish sent any, and gets back afterwards."""

    path: str
    label: str


class ImagePrompt(NamedTuple):
    """A prompt with one token for each image, and the images as data URLs."""

    tokens: tuple[int, ...]
    urls: tuple[str, ...]


class GenerateRequest(NamedTuple):
    """A request for one response of at most `limit` tokens."""

    prompt: tuple[int, ...]
    seed: int
    limit: int
    with_images: ImagePrompt | None = None  # The server must expand this to `prompt`.
    allowed: tuple[int, ...] | None = None


class EngineClient(ABC):
    """One connection to a server. A call that fails raises `CallError`."""

    name: ClassVar[str]
    """The owner that such a server names in its list of models."""
    env: ClassVar[dict[str, str]]
    """The environment variables of a server that Burnish starts."""
    key_variable: ClassVar[str]
    """The environment variable from which such a server reads its bearer key."""
    fraction_is_of_free_memory: ClassVar[bool] = False
    """Whether `LaunchSpec.memory_share` is a fraction of the free memory, not of the whole GPU."""
    requirements: ClassVar[str]
    """The settings with which a user must start such a server for it to accept weights."""
    routes: ClassVar[tuple[SyncRoute, ...]]
    """The ways in which it takes all weights. Only `disk` and `http` also carry an adapter."""
    ipc_env: ClassVar[dict[str, str]] = {}
    """The variables that a server needs beside `env` to open CUDA IPC handles."""
    nccl_env: ClassVar[dict[str, str]] = {}
    """Its defaults for NCCL, which the other members of a group must share."""
    takes_images: ClassVar[bool] = False
    unservable: ClassVar[tuple[str, ...]] = ("dora", "bias")
    """The settings of `model.lora` with which it would not compute the adapter as trained."""

    def __init__(self, url: str, http: httpx.AsyncClient) -> None:
        self._url, self._http = url, http

    @staticmethod
    @abstractmethod
    def arguments(spec: LaunchSpec) -> list[str]:
        """Return the server's command-line arguments, apart from its address."""

    @staticmethod
    @abstractmethod
    def listen_privately(folder: Path, key: str) -> tuple[ServerAddress, list[str]]:
        """Return an address that no other user can call, and its arguments. `folder` is private."""

    @classmethod
    def unservable_in(cls, lora: LoraConfig) -> list[str]:
        """Return those of an adapter's resolved settings that such a server cannot follow."""
        return [
            *lora.changed(*cls.unservable),
            *["target_parameters"] * bool(lora.target_parameters),
        ]

    @staticmethod
    @abstractmethod
    def adapts(layer: str) -> bool:
        """Say whether it applies an adapter to the linear layers with this name, such as q_proj."""

    @staticmethod
    def unsupported_lora(device: str, precision: str) -> str | None:
        """Return why a server on that device and precision can run no adapter, if so."""
        return None

    @staticmethod
    @abstractmethod
    def unsupported_sampling(params: SamplingParams) -> str | None:
        """Return why no such server can report the log-probabilities of `Response`, if so."""

    @staticmethod
    @abstractmethod
    def logprobs_mode_error(params: SamplingParams, tempered: bool) -> str | None:
        """Return how to restart a server whose log-probabilities are not those of `Response`.

        `tempered` says whether they were seen to depend on the temperature.
        """

    @staticmethod
    @abstractmethod
    def tokenize(post: Post, model: str, text: str) -> list[int]: ...

    @staticmethod
    @abstractmethod
    def prompt_logprobs(
        post: Post, model: str, tokens: list[int], start: int
    ) -> list[tuple[int, float]]:
        """Return each token from `start` on, with its log-probability at temperature 1."""

    async def models(self) -> list[dict[str, Any]]:
        """Return the model's card, followed by those of its adapters."""
        return (await self.get("/v1/models"))["data"]

    async def load(self, weights: WeightSnapshot) -> None:
        """Load weights, such that nothing cached from earlier ones is used afterwards."""
        if weights.is_adapter:  # Caches are kept by adapter, and this one's name is new.
            await self.unload(weights.owner)
            await self._load_adapter(weights)
        else:
            await self.load_model(weights.label, str(weights.folder))

    async def holds(self, weights: WeightSnapshot) -> bool:
        if weights.is_adapter:
            return any(card["id"] == weights.label for card in await self.models())
        return await self.model_label() == weights.label

    async def unload(self, owner: str) -> None:
        for card in (await self.models())[1:]:
            if card["id"].startswith(owner):
                await self._unload_adapter(card["id"])

    @abstractmethod
    async def generate(
        self, request: GenerateRequest, params: SamplingParams, model: str, weights: WeightSnapshot
    ) -> tuple[list[int], list[float], Routing | None]:
        """Return tokens, log-probabilities and any routing. No default of the server applies."""

    @abstractmethod
    async def sleep(self) -> None: ...

    @abstractmethod
    async def wake(self) -> None: ...

    @abstractmethod
    async def load_model(self, label: str, folder: str) -> None: ...

    @abstractmethod
    async def original_model(self) -> OriginalModel | None:
        """Return the weights from before any run, or None if no path would bring them back."""

    @abstractmethod
    async def model_label(self) -> str: ...

    @abstractmethod
    async def world_size(self) -> int:
        """Return the number of its ranks."""

    @abstractmethod
    async def join_group(
        self, group: str, address: Mapping[str, Any], first_rank: int, size: int
    ) -> None:
        """Have its ranks join an NCCL group, whose rank 0 has announced that address."""

    @abstractmethod
    async def leave_group(self, group: str) -> None: ...

    @abstractmethod
    async def begin_transfer(self, route: str, label: str) -> None: ...

    @abstractmethod
    async def receive(self, bucket: Bucket, group: str, label: str) -> None:
        """Load the bucket from the group's next broadcast."""

    @abstractmethod
    async def read_shared(self, bucket: Bucket, handles: Sequence[Handle], label: str) -> None:
        """Load the bucket from a handle for each rank."""

    async def read_inline(self, bucket: Bucket, label: str) -> None:
        """Load the bucket from the request itself, if `routes` has `http`."""
        raise NotImplementedError

    @abstractmethod
    async def finish_transfer(self, label: str) -> None:
        """Take the label, such that nothing cached from earlier weights is used afterwards."""

    @abstractmethod
    async def abandon_transfer(self) -> None:
        """End any transfer that is open, so that the server can load weights again."""

    @abstractmethod
    async def _load_adapter(self, weights: WeightSnapshot) -> None: ...

    @abstractmethod
    async def _unload_adapter(self, name: str) -> None: ...

    async def _post_unless_refused(self, route: str) -> None:
        try:
            await self.post(route)
        except CallError as error:
            if not error.status:
                raise

    async def get(self, route: str) -> Any:
        return await send(self._http, "GET", route_url(self._url, route))

    async def post(self, route: str, **body: Any) -> Any:
        return await send(self._http, "POST", route_url(self._url, route), body)


def flags(options: dict[str, Any]) -> list[str]:
    """Return options as arguments. True gives a bare flag, and False and None give nothing."""
    words: list[str] = []
    for name, value in options.items():
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def pickled(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value, protocol=4)).decode()


def route_url(url: str, route: str) -> str:
    """Return the URL of a route, given the server's root or another of its routes."""
    parts = urlsplit(url)
    root = re.sub(r"/(generate|v1/completions|v1)$", "", parts.path.rstrip("/"))
    return parts._replace(path=root + route).geturl()


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def key_advice(error: CallError, variable: str | None, setting: str) -> str:
    """Return a sentence to follow a 401. `variable` holds the key that was sent, if one was."""
    if error.status != httpx.codes.UNAUTHORIZED:
        return ""
    if variable:
        return f". It refused the key in {variable}"
    return f". It needs a key, and was sent none. Set {setting}"


@contextmanager
def parsing_reply() -> Iterator[None]:
    """Turn the errors that a malformed reply causes into a `CallError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise CallError(f"answered in an unexpected form ({error!r:.80})", retry=False) from None
