"""POST /v1/chat/completions."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from burnish.chat_api import responses
from burnish.chat_api.errors import ChatError, error_body, field_error
from burnish.server.chat.request import ChatRequest, model_not_found
from burnish.server.chat.scheduler import ChatScheduler, QueuedChat
from burnish.server.http import ApiSpec, Json, ServiceDep, read_json
from burnish.server.service import Service
from burnish.server.tinker.checkpoints import SCHEME
from burnish.utils.http_error import HTTPError

log = logging.getLogger(__name__)

# The second keeps nginx from collecting the events.
_STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.chat = scheduler = ChatScheduler(app.state.service)
    try:
        yield
    finally:
        await scheduler.close()


def _error_response(error: HTTPError) -> Response:
    error = _as_chat_error(error)
    return Json(error_body(error), error.status)


def _as_chat_error(error: HTTPError) -> ChatError:
    if isinstance(error, ChatError):
        return error
    if error.problems:
        problem = error.problems[0]
        return field_error(problem["loc"][1:], problem, ChatRequest.model_fields)
    code = "invalid_api_key" if error.status == 401 else None
    return ChatError(error.message, code=code, status=error.status)


router = APIRouter(tags=["openai"], lifespan=_lifespan)
API = ApiSpec(router, prefixes=("/v1/chat/",), error=_error_response)


@router.post("/v1/chat/completions")
async def complete(body: ChatRequest, request: Request, service: ServiceDep) -> Response:
    await read_json(request)  # It refuses text that no tokenizer could read.
    chat = _queued_chat(body, service)
    if body.user:
        log.info("A chat with %s, for the user %r.", body.model, body.user)
    return _CompletionResponse(request.app.state.chat, chat)


def _queued_chat(request: ChatRequest, service: Service) -> QueuedChat:
    models = service.settings.models
    if request.model in models:
        return QueuedChat(request, models[request.model], is_job_result=False)
    try:
        if request.model.startswith(SCHEME):
            folder = service.checkpoints.folder(service.checkpoints.get(request.model))
            return QueuedChat(request, str(folder), is_job_result=True)
        job = service.get_completed(request.model)
    except HTTPError as error:
        if error.status != 404:
            raise
        raise model_not_found(
            f"There is no model {request.model!r}. Give a completed job's id, its output model, "
            f"or one of: {', '.join(models)}."
        ) from None
    return QueuedChat(request, str(service.model_folder(job)), is_job_result=True)


class _CompletionResponse(Response):
    """It keeps its chat queued or running only while its client is connected."""

    def __init__(self, scheduler: ChatScheduler, chat: QueuedChat) -> None:
        super().__init__()
        self._scheduler, self._chat = scheduler, chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._scheduler.queued(self._chat):
            answer = asyncio.create_task(self._answer(scope, receive, send))
            disconnect = asyncio.ensure_future(receive())  # Nothing else follows the body.
            try:
                await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
                disconnect.cancel()
        if answer.done():
            answer.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, events = self._chat.request, self._chat.events()
        await anext(events)  # Until it has started, a refusal can have its own status.
        if request.stream:
            chunks = responses.stream(request, events)
            response = StreamingResponse(chunks, 200, _STREAM_HEADERS, "text/event-stream")
            await response.stream_response(send)
        else:
            await Json(await responses.collect(request, events))(scope, receive, send)
