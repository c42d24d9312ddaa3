"""An OpenEnv server. One WebSocket is one episode."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect as connect_now

from burnish.config.environment import EnvironmentConfig
from burnish.data import Prompt
from burnish.data.sources import stable_json
from burnish.rewards.environments.dispatch import Caller, Dispatcher, checking_result, result_of
from burnish.rewards.environments.mcp_tools import read_result
from burnish.rewards.environments.observations import Content, Observation, appended_opening
from burnish.rewards.environments.session import EnvSession, read_rewards
from burnish.rewards.environments.tools import (
    Arguments,
    ConnectionLost,
    Tool,
    ToolError,
    describe_invalid,
    tool_schema,
)
from burnish.templates import Message
from burnish.utils.calls import CallError, CallFailure, public_url
from burnish.utils.calls.http import get_json, http_client
from burnish.utils.errors import InputError, did_you_mean, first_line

_MAX_SESSIONS = 64
_FULL, _OF_THE_ACTION = "CAPACITY_REACHED", ("VALIDATION_ERROR", "EXECUTION_ERROR")
_RETRY_SECONDS, _CLOSE_SECONDS = 0.2, 5.0
# A server that blocks in a step answers no ping.
_SOCKET_OPTIONS: dict[str, Any] = {"ping_interval": None, "max_size": 2**26, "close_timeout": 1}


class OpenEnvServer:
    def __init__(self, settings: EnvironmentConfig) -> None:
        self.settings, self.label = settings, public_url(str(settings.name))
        url = urlsplit(str(settings.name))
        secure, base = "s" * url.scheme.endswith("s"), url.path.rstrip("/").removesuffix("/ws")
        self.address = url._replace(scheme=f"ws{secure}", path=f"{base}/ws").geturl()
        try:
            schemas = url._replace(scheme=f"http{secure}", path=f"{base}/schema").geturl()
            self._read_schemas(schemas)
            limit = settings.concurrency
            self.max_sessions = self._count_sessions(_MAX_SESSIONS if limit == "auto" else limit)
        except (CallError, OSError, WebSocketException) as error:
            cause = error if isinstance(error, CallError) else f"has no /ws: {first_line(error)}"
            raise InputError(f"environment: the OpenEnv server {self.label} {cause}.") from None

    async def open(self, seed: int, problem: Prompt, caller: Caller) -> EnvSession:
        session = _OpenEnvSession(self, caller.dispatcher)
        try:
            result_of(await caller(partial(session.reset, seed, problem), on_loop=True))
        except BaseException:
            await session.close()
            raise
        return session

    def _read_schemas(self, url: str) -> None:
        with http_client(self.settings.timeout) as client:
            schemas = get_json(client, url)
        try:
            self.action = {k: v for k, v in schemas["action"].items() if k != "title"}
            fields = {
                kind: {k: v for k, v in schemas[kind]["properties"].items() if k != "metadata"}
                for kind in ("action", "observation")
            }
        except (AttributeError, LookupError, TypeError):
            raise CallError("describes no actions and observations at /schema") from None
        self.action["properties"] = fields["action"]
        for kind, known in fields.items():
            name = getattr(self.settings, f"{kind}_field")
            if name and name not in known:
                raise InputError(
                    f"environment.{kind}_field: the {kind}s of {self.label} have no field "
                    f"{name!r}. {did_you_mean(name, known)}"
                )

    def _count_sessions(self, most: int) -> int:
        """Open sessions until the server refuses one, since only then does it tell its limit."""
        with ExitStack() as stack:
            for opened in range(most):
                socket = stack.enter_context(connect_now(self.address, **_SOCKET_OPTIONS))
                with suppress(ConnectionClosed):  # A refusal may be waiting to be read.
                    socket.send(json.dumps({"type": "state"}))
                data = _parse(socket.recv(self.settings.timeout))[1]
                if data.get("code") == _FULL:
                    return min(most, max(1, data.get("max_sessions", opened)))
        return most


class _OpenEnvSession(EnvSession):
    """Its methods run on the dispatcher's event loop, except those of a `EnvSession`."""

    _socket: ClientConnection | None = None

    def __init__(self, server: OpenEnvServer, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._server, self._settings, self._dispatcher = server, server.settings, dispatcher
        self.instance = SimpleNamespace(observation={}, reward=None, done=False)

    async def reset(self, seed: int, problem: Prompt) -> None:
        # NumPy's older generators take no more than 32 bits.
        given = {"seed": seed % 2**31, **problem.row, **self._settings.args}
        while (result := await self._connect_and_reset(json.loads(stable_json(given)))) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        self._observe(result)
        text = self._text(self.instance.observation)
        addition = Content(f"\n\n{text}" if text and _has_user_text(problem) else text)
        with checking_result():
            self.opening = appended_opening(problem, addition)
        action = dict(self._server.action)
        if self._settings.action_field:
            return
        if "tool_name" in action["properties"] or not action["properties"]:  # It speaks MCP.
            listed = await self._exchange("step", {"type": "list_tools"})
            self.tools = [*map(self._mcp_tool, listed["observation"].get("tools", ()))]
        else:
            schema = tool_schema("step", action.pop("description", None), action)
            self.tools = [Tool(schema, partial(self._act, read=self._content))]

    async def step(self, reply: Message) -> list[Observation]:
        if not (field := self._settings.action_field):
            return await super().step(reply)
        result = await self._act({field: reply["content"].strip()}, self._content)
        if isinstance(result, CallFailure):
            if not isinstance(result.error, ToolError):
                result_of(result)
            self.tool_errors += 1
            result = Content(str({"error": str(result.error)}))
        return [Observation({"role": "user", "content": result.text})]

    async def finish(self) -> None:
        self.default_to_zero()
        await self.close()  # Another episode may be waiting for the server.

    async def close(self) -> None:
        if self._socket:
            await asyncio.wrap_future(self._dispatcher.loop.submit(self._disconnect()))

    def _mcp_tool(self, listed: Mapping[str, Any]) -> Tool:
        def read(observation: Mapping[str, Any]) -> Content:
            if error := observation.get("error"):
                raise ToolError(error["message"] if isinstance(error, dict) else error)
            result = observation.get("result")
            is_mcp = isinstance(result, dict) and isinstance(result.get("content"), list)
            return read_result(result) if is_mcp else Content(_as_text(result))  # type: ignore[arg-type]

        async def call(arguments: Arguments) -> Content | CallFailure:
            action = {"type": "call_tool", "tool_name": listed["name"], "arguments": arguments}
            return await self._act(action, read)

        schema = tool_schema(listed["name"], listed.get("description"), listed["input_schema"])
        return Tool(schema, call)

    async def _act(self, action: Arguments, read: Any) -> Content | CallFailure:
        """After a time-out the next answer would be this action's, so the episode cannot go on."""

        async def act() -> Content:
            result = await self._exchange("step", action)
            self._observe(result)
            with checking_result():
                self.add_rewards(read_rewards(result.get("reward")))
            self.done = self.instance.done
            return read(self.instance.observation)

        outcome = await self._dispatcher.on_loop(act)
        if isinstance(outcome, CallFailure) and not isinstance(outcome.error, ToolError):
            return CallFailure(ConnectionLost(outcome.reason))
        return outcome

    def _observe(self, result: Mapping[str, Any]) -> None:
        self.instance.observation = result.get("observation") or {}
        self.instance.reward, self.instance.done = result.get("reward"), bool(result.get("done"))

    def _content(self, observation: Mapping[str, Any]) -> Content:
        return Content(self._text(observation) or "{}")

    def _text(self, observation: Mapping[str, Any]) -> str:
        if (field := self._settings.observation_field) and field in observation:
            return _as_text(observation[field])
        shown = {name: value for name, value in observation.items() if name != "metadata"}
        if field or not shown:  # What `reset` returns may be of another type, without that field.
            return ""
        first, *others = shown.values()
        return first if isinstance(first, str) and not others else _as_text(shown)

    async def _connect_and_reset(self, arguments: Arguments) -> dict[str, Any] | None:
        """Return None if the server has no session to spare yet."""
        try:
            self._socket = await connect(self._server.address, open_timeout=None, **_SOCKET_OPTIONS)
            return await self._exchange("reset", arguments)
        except _Full:
            await self._disconnect()
            return None
        except ToolError as error:
            raise CallError(f"could not reset: {error}") from None
        except (OSError, WebSocketException) as error:
            raise CallError(f"could not be reached: {first_line(error)}") from None

    async def _exchange(self, kind: str, data: Arguments) -> dict[str, Any]:
        assert self._socket is not None
        try:
            with suppress(ConnectionClosed):  # The reason may be waiting to be read.
                await self._socket.send(json.dumps({"type": kind, "data": data}))
            kind, answer = _parse(await self._socket.recv())
        except ConnectionClosed:
            raise CallError("closed the connection") from None
        if kind != "error":
            return answer
        if answer.get("code") not in _OF_THE_ACTION:
            failure = _Full if answer.get("code") == _FULL else CallError
            raise failure(f"answered with an error: {answer.get('message')}")
        raise ToolError(describe_invalid(answer.get("errors", ())) or answer.get("message"))

    async def _disconnect(self) -> None:
        """The server closes the socket once the session is free for another episode."""
        socket, self._socket = self._socket, None
        if socket:
            with suppress(ConnectionClosed, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await socket.send(json.dumps({"type": "close"}))
                    await socket.wait_closed()
            await socket.close()


class _Full(CallError):
    """The server has as many sessions as it allows."""


def _parse(text: str | bytes) -> tuple[str, dict[str, Any]]:
    with suppress(ValueError):
        match json.loads(text):
            case {"type": str(kind), "data": dict(data)}:
                return kind, data
    raise CallError(f"answered with something other than OpenEnv's messages: {text!r:.60}")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _has_user_text(problem: Prompt) -> bool:
    prompt = problem.prompt
    return bool(prompt) and (
        isinstance(prompt, str) or bool(prompt[-1]["role"] == "user" and prompt[-1]["content"])
    )
