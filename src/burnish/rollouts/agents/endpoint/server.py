"""Listen on loopback, and give each request to the episode whose key it has."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.server import ServerState

from burnish.chat_api.errors import ChatError, error_body
from burnish.chat_api.request import JsonObject
from burnish.rollouts.agents.endpoint import anthropic_messages, chat, openai_responses, vllm
from burnish.rollouts.agents.endpoint.calls import Caller
from burnish.rollouts.recorder import EpisodeRecorder, LimitReached
from burnish.utils.errors import first_line
from burnish.utils.http_error import HTTPError
from burnish.utils.json_body import parse_json

Handler = Callable[[Caller, Any], Awaitable[JsonObject | str]]
"""It answers a body with JSON, or with all the events of a stream."""

_HANDLERS: dict[str, Handler] = {
    "/chat/completions": chat.complete,
    "/responses": openai_responses.create,
    "/messages": anthropic_messages.create,
    "/messages/count_tokens": anthropic_messages.count_tokens,
    "/inference/v1/generate": vllm.generate,
    "/tokenize": vllm.tokenize,
}
# SDKs differ on whether /v1 is part of the base URL, so a path may have it any number of times.
_VERSIONS = re.compile(r"\A(/+v1)*/+")
_MAX_BODY_BYTES = 2**27
_BACKLOG = 4096
# A client that reuses a connection just as the server closes it loses its call.
_KEEP_ALIVE_SECONDS = 24 * 3600


class Endpoint:
    """All of it runs on the episodes' loop."""

    def __init__(self) -> None:
        self.url = ""
        self._callers: dict[str, Caller] = {}
        self._state = ServerState()
        self._listener: asyncio.Server | None = None

    async def start(self) -> None:
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()

        # uvicorn's own Server would take the signals, log, and wake ten times a second.
        def connection() -> asyncio.Protocol:
            protocol_class: Any = config.http_protocol_class
            protocol = protocol_class(config=config, server_state=self._state, app_state={})
            protocol.access_log = False
            return protocol

        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(connection, "127.0.0.1", 0, backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}/v1"

    @asynccontextmanager
    async def serving(self, recorder: EpisodeRecorder) -> AsyncIterator[str]:
        """Yield the episode's key. Leaving the block revokes it, and cancels its running calls."""
        key = f"burnish-{secrets.token_hex(24)}"
        self._callers[key] = caller = Caller(recorder)
        try:
            yield key
        finally:
            del self._callers[key]
            if running := [call for call in caller.running if call.cancel()]:
                await asyncio.wait(running)

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        for connection in [*self._state.connections]:
            connection.transport.abort()
        if self._state.tasks:  # Each ends once it sees that its client has gone.
            await asyncio.wait(self._state.tasks)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            try:
                response = _response(await self._answer(request))
            except HTTPError as error:
                response = _error_response(request, error)
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> JsonObject | str:
        """Raises `ClientDisconnect`, having recorded nothing, if the client goes first."""
        self._caller(request)
        body = await _read_body(request)
        caller = self._caller(request)  # The episode may have ended meanwhile.
        call = asyncio.create_task(_handle(caller, request, body))
        caller.running.add(call)
        disconnect = asyncio.ensure_future(request.receive())  # Nothing else follows the body.
        try:
            await asyncio.wait([call, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            call.add_done_callback(caller.running.discard)
            disconnect.cancel()
            is_abandoned = call.cancel()
        if is_abandoned:
            raise ClientDisconnect
        if call.cancelled():
            raise ChatError("The episode has ended.", code="invalid_api_key", status=401)
        return call.result()

    def _caller(self, request: Request) -> Caller:
        bearer = request.headers.get("authorization", "").rpartition(" ")[2]
        for key in (bearer, request.headers.get("x-api-key", "")):
            if caller := self._callers.get(key):
                return caller
        message = "No running episode has this API key. Use the one that the agent was given."
        raise ChatError(message, code="invalid_api_key", status=401)


async def _read_body(request: Request) -> bytes | None:
    """Return None if it is too large. It is read to its end, or the client would see no reply."""
    body = bytearray()
    async for part in request.stream():
        if len(body) <= _MAX_BODY_BYTES:
            body += part
    return bytes(body) if len(body) <= _MAX_BODY_BYTES else None


async def _handle(caller: Caller, request: Request, body: bytes | None) -> JsonObject | str:
    try:
        return await _route(caller, request, body)
    except LimitReached as limit:
        code = "context_length_exceeded" if limit.reason == "length" else "max_calls_exceeded"
        refusal: HTTPError = ChatError(str(limit), code=code)
    except RecursionError:
        refusal = ChatError("The arguments of a tool call are nested too deeply.", "messages")
    except HTTPError as error:
        refusal = error
    except Exception as error:
        caller.recorder.abort(error)
        raise ChatError(f"The trainer has failed: {first_line(error)}.", status=500) from None
    caller.recorder.note_refusal(refusal.message)
    raise refusal


async def _route(caller: Caller, request: Request, body: bytes | None) -> JsonObject | str:
    path = _path(request)
    if body is None:
        raise HTTPError(413, f"The body is larger than the limit of {_MAX_BODY_BYTES:,} bytes.")
    if request.method == "GET" and f"{path}/".startswith("/models/"):
        return chat.describe_models(caller, path.removeprefix("/models").lstrip("/"))
    if request.method == "POST" and path in _HANDLERS:
        return await _HANDLERS[path](caller, parse_json(body))
    raise HTTPError(
        404,
        f"{request.method} {request.scope['path']!r:.100} is not served. Under the base URL, "
        f"there are GET /models and POST {', '.join(_HANDLERS)}.",
    )


def _path(request: Request) -> str:
    return _VERSIONS.sub("/", request.scope["path"]).rstrip("/")


def _response(content: JsonObject | str, status: int = 200) -> Response:
    if isinstance(content, str):
        return Response(content, status, media_type="text/event-stream")
    return Response(json.dumps(content), status, media_type="application/json")


def _error_response(request: Request, error: HTTPError) -> Response:
    if _path(request).startswith("/messages") or "anthropic-version" in request.headers:
        body = anthropic_messages.error_body(error)
    elif isinstance(error, ChatError):
        body = error_body(error)
    else:
        body = error_body(ChatError(error.message, status=error.status))
    response = _response(body, error.status)
    response.headers.update(error.headers | {"x-should-retry": "false"})
    return response
