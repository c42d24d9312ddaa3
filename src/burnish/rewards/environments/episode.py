"""One episode of an environment, as the rollout sees it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from burnish.batch import Image
from burnish.templates import Message


class EnvStep(NamedTuple):
    messages: list[Message]
    images: tuple[Image, ...]
    rewards: dict[str, float]
    done: bool


class EnvEpisode(ABC):
    """Its attributes are the opening. A failure that costs the episode is a `CallError`."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    images: tuple[Image, ...]
    instance: Any = None
    """The user's object, for rewards that take `environments`."""

    @abstractmethod
    async def step(self, reply: Message) -> EnvStep:
        """Answer the model's latest reply."""

    @abstractmethod
    async def finish(self) -> dict[str, float]:
        """Return the last rewards of an episode that has ended for any reason but a failure."""

    @abstractmethod
    async def close(self) -> None:
        """Free what the episode holds. This never raises."""
