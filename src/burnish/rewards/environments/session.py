"""What every kind of environment provides for one episode."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.data.rows import BadRow
from burnish.rewards.environments.observations import Observation, Opening
from burnish.rewards.environments.tools import Tool
from burnish.templates import Message

_LONE_NAME = "environment"


class EnvSession:
    """By itself it has no rewards, and is done once the model replies without calling a tool.

    A failure that costs the episode is raised as a `CallError`.
    """

    opening: Opening
    instance: Any = None
    """The object that rewards get in `environments`."""
    tools: Sequence[Tool] = ()
    step_tools: list[dict[str, Any]] | None = None
    """The schemas of the tools whose calls `step` answers. With None, it is given no calls."""
    max_turns: int | None = None
    """The limit where the recipe sets none."""
    done = False
    tool_errors = 0

    def __init__(self) -> None:
        self.rewards: dict[str, float] = {}

    @property
    def gives_rewards(self) -> bool:
        return True

    async def step(self, reply: Message) -> list[Observation]:
        self.done = True
        return []

    async def finish(self) -> None:
        """Add the last rewards of an episode that has ended for any reason but a failure."""

    async def close(self) -> None:
        """Free what the episode holds. This never raises."""

    def add_rewards(self, rewards: Mapping[str, float]) -> None:
        for name, reward in rewards.items():
            self.rewards[name] = self.rewards.get(name, 0.0) + reward

    def default_to_zero(self) -> None:
        self.rewards = self.rewards or {_LONE_NAME: 0.0}


def read_rewards(value: Any) -> dict[str, float]:
    """Read a number, or a mapping of names to numbers. None is no reward."""
    named = value if isinstance(value, Mapping) else {_LONE_NAME: value}
    try:
        rewards = {str(name): float(item) for name, item in named.items() if item is not None}
    except (TypeError, ValueError):
        raise BadRow(f"a reward is a number or a dict of numbers, not {value!r:.60}") from None
    for reward in rewards.values():
        if not math.isfinite(reward):
            raise BadRow(f"the reward is {reward}")
    return rewards
