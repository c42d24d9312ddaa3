"""The tools of an MCP server, which is a command or a URL."""

import asyncio
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from burnish.config.environment import McpConfig
from burnish.rewards.environments.dispatch import Dispatcher, result_of
from burnish.rewards.environments.observations import Content, as_content
from burnish.rewards.environments.tools import (
    Arguments,
    ConnectionLost,
    Tool,
    ToolError,
    tool_schema,
)
from burnish.utils import watchdog
from burnish.utils.calls import CallError, public_url
from burnish.utils.errors import InputError, first_line, require_extra
from burnish.utils.secrets import redact

_SOURCE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
# The client kills the watchdog after two seconds, by when that must have killed the server.
_GRACE_SECONDS = 1
_STOP_SECONDS, _QUOTED_BYTES = 10.0, 300


class McpServer:
    def __init__(self, settings: McpConfig, dispatcher: Dispatcher) -> None:
        require_extra("mcp", "mcp", "environment.tools")
        import mcp  # noqa: F401 (it takes a second, which the first episode should not be timed for)

        self.settings, self._dispatcher = settings, dispatcher
        command = [] if isinstance(settings.mcp, str) else settings.mcp
        self.label = redact(shlex.join(command)) or public_url(str(settings.mcp))
        if command and not shutil.which(command[0], path=settings.env.get("PATH")):
            raise InputError(f"environment.tools: there is no program {command[0]!r} on PATH.")
        self.starts_processes = bool(command) and not settings.shared
        """Whether each episode has a process of its own."""
        files = [Path(w) for w in command if w.endswith(_SOURCE_SUFFIXES) and os.path.isfile(w)]
        self.fingerprint = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))
        self._open: set[McpConnection] = set()
        self._shared: McpConnection | None = None

    async def connect(self) -> "McpConnection":
        """Processes start a few at a time, or they would all run out of time together."""
        starts = os.cpu_count() if self.starts_processes else None
        try:
            return result_of(await self._dispatcher.on_loop(self._connect, starts))
        except CallError as error:
            raise CallError(f"could not use the MCP server {self.label}: it {error}") from None

    def tools(self, connection: "McpConnection") -> list[Tool]:
        async def call(name: str, arguments: Arguments) -> Any:
            return await self._dispatcher.on_loop(partial(connection.call, name, arguments))

        return [Tool(s, partial(call, s["function"]["name"])) for s in connection.schemas]

    async def release(self, connection: "McpConnection") -> None:
        if not self.settings.shared:
            await asyncio.wrap_future(self._dispatcher.loop.submit(connection.close()))

    def close(self) -> None:
        async def close_all() -> None:
            await asyncio.gather(*(connection.close() for connection in [*self._open]))

        if self._open:
            with suppress(TimeoutError):  # The watchdogs end what is left when this process does.
                self._dispatcher.loop.submit(close_all()).result(_STOP_SECONDS)

    async def _connect(self) -> "McpConnection":
        connection = self._shared
        if connection is None or connection.is_lost:
            if connection:
                connection.stop()
            self._open.add(connection := McpConnection(self.settings, self.label))
            connection.task.add_done_callback(lambda _: self._open.discard(connection))
            self._shared = connection if self.settings.shared else None
        try:
            await connection.ready.wait()
        except asyncio.CancelledError:
            connection.stop()
            raise
        if connection.is_lost:
            raise CallError(connection.reason)
        return connection


class McpConnection:
    """It lives on the dispatcher's event loop. One task holds the client, as anyio requires."""

    def __init__(self, settings: McpConfig, label: str) -> None:
        import anyio

        self._settings, self._label = settings, label
        self.schemas: list[dict[str, Any]] = []
        self.ready, self._scope = asyncio.Event(), anyio.CancelScope()
        self.is_lost, self.reason = False, "did not start"
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (the task closes it)
        self.task = asyncio.create_task(self._hold())

    async def call(self, name: str, arguments: Arguments) -> Content:
        from mcp import ConnectionClosedError, MCPError
        from mcp.shared.exceptions import SessionNotFoundError

        try:
            result = await self._client.call_tool(name, dict(arguments))
        except Exception as error:
            if self.is_lost or isinstance(error, ConnectionClosedError | SessionNotFoundError):
                self.is_lost = True
                raise ConnectionLost(
                    f"lost the MCP server {self._label}, which {self._explain(error)}"
                ) from None
            raise ToolError(error.message if isinstance(error, MCPError) else str(error)) from None
        return read_result(result.model_dump(mode="json"))

    def stop(self) -> None:
        self.is_lost = True
        self._scope.cancel()

    async def close(self) -> None:
        self.stop()
        await asyncio.wait([self.task], timeout=_STOP_SECONDS)

    async def _hold(self) -> None:
        from mcp import Client

        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    client = Client(await self._transport(stack))
                    self._client = await stack.enter_async_context(client)
                    await self._list_tools()
                    self.ready.set()
                    await asyncio.Future()
        except Exception as error:
            self.reason = self._explain(error)
        finally:
            self.is_lost = True
            self.ready.set()
            self._errors.close()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if isinstance(target := self._settings.mcp, str):
            http = httpx2.AsyncClient(headers=self._settings.headers, timeout=None)
            await stack.enter_async_context(http)
            return streamable_http_client(target, http_client=http, keep_open_on_network_error=True)
        watched = ["-I", "-S", watchdog.__file__, f"{os.getpid()}:{_GRACE_SECONDS}", *target]
        server = StdioServerParameters(command=sys.executable, args=watched, env=self._settings.env)
        return stdio_client(server, self._errors)

    async def _list_tools(self) -> None:
        cursor = None
        while True:
            page = await self._client.list_tools(cursor=cursor)
            self.schemas += [tool_schema(t.name, t.description, t.input_schema) for t in page.tools]
            if not (cursor := page.next_cursor):
                return

    def _explain(self, error: BaseException) -> str:
        """Return a phrase with the last line that a command wrote to stderr, or else the error."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(self._settings.mcp, str):
            return redact(f"could not be reached: {first_line(error.__cause__ or error)}")
        if self._errors.closed:
            return self.reason
        start = max(0, os.fstat(file := self._errors.fileno()).st_size - _QUOTED_BYTES)
        lines = os.pread(file, _QUOTED_BYTES, start).decode(errors="replace").strip().splitlines()
        return redact(f"ended: {lines[-1].strip() if lines else first_line(error)}")


def read_result(result: Mapping[str, Any]) -> Content:
    """Read the result of an MCP tool. Raise `ToolError` if that is what it reports."""
    parts = [*_content_parts(result.get("content") or ())]
    content = as_content(parts or result.get("structured_content") or "")
    if result.get("is_error"):
        raise ToolError(content.text)
    return content


def _content_parts(blocks: Iterable[Mapping[str, Any]]) -> Iterable[dict[str, Any]]:
    for index, block in enumerate(blocks):
        if block["type"] == "image":
            yield {"type": "image", "image": f"data:,{block['data']}"}
            continue
        inner = block.get("resource") or block
        text = inner.get("text", inner.get("uri", f"[{block['type']}]"))
        yield {"type": "text", "text": "\n" * bool(index) + str(text)}
