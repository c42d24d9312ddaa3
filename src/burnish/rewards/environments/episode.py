"""One episode of an environment, as the rollout sees it."""

import copy
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from burnish.batch import Image
from burnish.rewards.environments.observations import (
    Content,
    Observation,
    answer_to,
    escape_markers,
)
from burnish.rewards.environments.session import EnvSession
from burnish.rewards.environments.tools import ConnectionLost, Tool, ToolError
from burnish.templates import Message
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)


class EnvStep(NamedTuple):
    messages: list[Message]
    images: tuple[Image, ...]
    done: bool


class EnvEpisode:
    """A session with the recipe's tools. A failure that costs the episode is a `CallError`."""

    def __init__(
        self,
        session: EnvSession,
        tools: Sequence[Tool],
        disconnect: Callable[[], Awaitable[None]],
        reported: set[str],
        reads_images: bool,
    ) -> None:
        """`reported` holds the tools whose first exception has been logged."""
        self._session, self._disconnect = session, disconnect
        self._reported, self._reads_images = reported, reads_images
        self.messages, self.images = session.opening
        self.instance, self.max_turns = session.instance, session.max_turns
        self._tools = {tool.name: tool for tool in (*tools, *session.tools)}
        schemas = [*(tool.schema for tool in (*tools, *session.tools)), *(session.step_tools or ())]
        names = [schema["function"]["name"] for schema in schemas]
        for name in (name for name in self._tools if names.count(name) > 1):
            raise InputError(f"environment: two tools have the name {name!r}. Rename one.")
        self.tools, self._names = schemas or None, set(names)

    @property
    def tool_errors(self) -> int | None:
        """The number of calls for which the model read an error, unless `step` answers them all."""
        is_known = self._tools or self._session.step_tools is None
        return self._session.tool_errors if is_known else None

    async def step(self, reply: Message) -> EnvStep:
        """Run the reply's calls in order. The session gets a reply that is not only such calls."""
        session, calls = self._session, reply.get("tool_calls", [])
        left = [call for call in calls if self._is_for_step(call["function"]["name"])]
        observations = [await self._call(c) for c in calls if c not in left and not session.done]
        if left or not calls:
            observations += await session.step(reply | {"tool_calls": left} if left else reply)
        if session.done:
            return EnvStep([], (), True)
        if 0 < len(left) < len(calls):  # Most templates match results to calls by their order.
            order = {call["id"]: index for index, call in enumerate(calls)}
            observations.sort(key=lambda o: order.get(o.message.get("tool_call_id"), len(calls)))
        images = tuple(image for observation in observations for image in observation.images)
        return EnvStep([*map(self._message, observations)], images, False)

    async def finish(self) -> dict[str, float]:
        """Return the rewards of an episode that has ended for any reason but a failure."""
        await self._session.finish()
        await self._disconnect()
        return self._session.rewards

    async def close(self) -> None:
        """Free what the episode holds. This never raises."""
        await self._disconnect()
        await self._session.close()

    def _is_for_step(self, name: str) -> bool:
        if self._session.step_tools is None or name in self._tools:
            return False
        return name in self._names or not self._tools

    async def _call(self, call: Mapping[str, Any]) -> Observation:
        name, arguments = call["function"]["name"], copy.deepcopy(call["function"]["arguments"])
        result: Content | CallFailure = CallFailure(ToolError(f"Tool {name} not found."))
        if name in self._tools:
            result = await self._tools[name].call(arguments)
        if isinstance(result, CallFailure):
            result = self._as_error(name, result)
        return Observation(answer_to(call) | {"content": result.text}, result.images)

    def _as_error(self, name: str, failure: CallFailure) -> Content:
        """Return the error in TRL's words."""
        if isinstance(error := failure.error, ConnectionLost):
            raise error
        self._session.tool_errors += 1
        if name not in self._reported and name in self._tools:
            self._reported.add(name)
            log.warning(
                "environment: the tool %s %s. The model reads such errors, and tool_errors counts "
                "them.",
                name,
                (f"said: {error}" if isinstance(error, ToolError) else failure.reason).rstrip("."),
            )
        text = f"Tool {name} {error}." if isinstance(error, CallError) else str(error)
        return Content(str({"error": text}))

    def _message(self, observation: Observation) -> Message:
        message, images = observation
        if images or not self._reads_images:
            return message
        return message | {"content": escape_markers(message["content"])}
