"""The routes by which Tinker's SDK trains and samples."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from pydantic import ValidationError
from starlette.responses import Response

from burnish.server.http import ApiSpec, Json, ServiceDep
from burnish.server.service import Service
from burnish.server.tinker import checkpoint_routes, schemas
from burnish.server.tinker.futures import explain
from burnish.server.tinker.sessions import Model, Sampler, Sessions
from burnish.utils.errors import InputError, require_extra
from burnish.utils.http_error import HTTPError

MAX_BODY = 2**25
"""This is the size of a pass or a prompt. The SDK cuts a batch into pieces of 5 MB."""
POLL_SECONDS = 30.0  # The SDK gives up after 45.
_SAMPLES_AT_ONCE = 512
_SAVES = {
    "save_weights": "weights",
    "save_weights_for_sampler": "sampler_weights",
    "save_weights_external": "external_weights",
}
_LACKING = {
    "copy_weights": "Load the checkpoint, and save it under another name.",
    "external_weights_upload_start": "Register the merged model with --model.",
    "training_runs/{run}/checkpoints/{kind}/{name}/publish": "Download it, and send the files.",
    "checkpoints/search": "List the checkpoints.",
    "sessions": "List the training runs.",
    "sessions/{rest:path}": "List the training runs.",
    "billing/{rest:path}": "Nothing is billed, and each checkpoint lists its size.",
    "audit": "The server's log is its operator's.",
}


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.tinker = sessions = Sessions(app.state.service)
    watching = asyncio.create_task(sessions.watch())
    try:
        yield
    finally:
        watching.cancel()
        await sessions.close()


async def _sessions(request: Request) -> Sessions:
    return request.app.state.tinker


SessionsDep = Annotated[Sessions, Depends(_sessions)]
router = APIRouter(prefix="/api/v1", tags=["tinker"], lifespan=_lifespan)
router.include_router(checkpoint_routes.router)
API = ApiSpec(
    router, uploads="/api/v1/(forward_backward|asample)", public=checkpoint_routes.DOWNLOADS
)


@router.post("/client/config")
async def client_config() -> Response:
    """Ask for a batch's pieces in order.

    Otherwise the SDK sends the first one last, and never if another is refused. All its later
    requests then wait for that piece, without end.
    """
    flags = {"sample_max_concurrent_requests": _SAMPLES_AT_ONCE, "parallel_fwdbwd_chunks": False}
    return Json(flags)


@router.post("/client/dynamic_config")
async def dynamic_config() -> Response:
    return Json({})


@router.post("/telemetry")
async def discard_telemetry() -> Response:
    return Json({"status": "accepted"})


@router.get("/healthz")
async def healthz() -> Response:
    return Json({"status": "ok"})


@router.get("/get_server_capabilities")
async def capabilities(service: ServiceDep) -> Response:
    able = {"trainable": True, "sampleable": True}
    return Json({"supported_models": [{"model_name": n, **able} for n in service.settings.models]})


@router.post("/create_session")
async def create_session(service: ServiceDep, sessions: SessionsDep) -> Response:
    require_extra("tinker", "tinker", "The server's Tinker API")
    return Json({"type": "create_session", "session_id": sessions.create(service).id})


@router.post("/session_heartbeat")
async def heartbeat(
    body: schemas.InSession, service: ServiceDep, sessions: SessionsDep
) -> Response:
    try:
        sessions.get(service, body.session_id)
    except HTTPError as error:
        raise HTTPError(410, error.message) from None  # Only this ends the heartbeats.
    return Json({})


@router.post("/sessions/{session_id}/finish")
async def finish(
    session_id: str, body: schemas.Finish, service: ServiceDep, sessions: SessionsDep
) -> Response:
    sessions.end(sessions.get(service, session_id), saves=body.reason.type != "success")
    return Response(status_code=204)


@router.post("/create_model")
async def create_model(
    body: schemas.CreateModel, service: ServiceDep, sessions: SessionsDep
) -> Response:
    session = sessions.get(service, body.session_id)
    return Json(sessions.create_model(session, body, body.base_model, body.lora_config))


@router.post("/load_weights")
async def load_weights(
    body: schemas.LoadWeights, service: ServiceDep, sessions: SessionsDep
) -> Response:
    session, checkpoint = sessions.get(service, body.session_id), service.checkpoints.get(body.path)
    if body.optimizer and not checkpoint.name.startswith("weights/"):
        raise InputError(f"{body.path} has no optimizer. Use create_training_client_from_state.")
    base_model = _base_of(checkpoint.body["base_model"], body.base_model, sessions)
    lora = schemas.Lora(**service.checkpoints.run(checkpoint.namespace).body["lora"])
    state = service.checkpoints.folder(checkpoint), body.optimizer
    return Json(sessions.create_model(session, body, base_model, lora, state))


@router.post("/get_info")
async def get_info(body: schemas.OfModel, service: ServiceDep, sessions: SessionsDep) -> Response:
    model = sessions.model(service, body.model_id)
    location = service.settings.models[sessions.registered(model.base_model)]
    # The client loads the tokenizer itself. Only the server's own user may learn a path.
    is_hidden = service.key is not None and os.path.exists(os.path.expanduser(location))
    data = {"model_name": model.base_model, "tokenizer_id": None if is_hidden else location}
    info = {"model_name": model.base_model, "is_lora": True, "lora_rank": model.spec.lora.rank}
    return Json({"model_id": body.model_id, "model_data": data, **info})


@router.post("/forward_backward")
async def forward_backward(
    request: Request, service: ServiceDep, sessions: SessionsDep
) -> Response:
    head = _protobuf_head(body := await _read(request, service))
    return Json(sessions.in_order(service, head, Model.forward_backward, body))


@router.post("/optim_step")
async def optim_step(request: Request, service: ServiceDep, sessions: SessionsDep) -> Response:
    head = _parse(schemas.Numbered, body := await request.body())
    return Json(sessions.in_order(service, head, Model.optim_step, body))


async def save(request: Request, service: ServiceDep, sessions: SessionsDep) -> Response:
    kind = _SAVES[request.url.path.rpartition("/")[2]]
    head = _parse(schemas.Numbered, body := await request.body())
    return Json(sessions.in_order(service, head, lambda model, body: model.save(kind, body), body))


@router.post("/create_sampling_session")
async def create_sampler(
    body: schemas.CreateSampler, service: ServiceDep, sessions: SessionsDep
) -> Response:
    session, base_model, folder = sessions.get(service, body.session_id), body.base_model, None
    if body.model_path is not None:
        checkpoint = service.checkpoints.get(body.model_path)
        base_model = _base_of(checkpoint.body["base_model"], base_model, sessions)
        folder = service.checkpoints.folder(checkpoint)
    host = sessions.hosts[sessions.registered(base_model := base_model or "")]
    sampler = Sampler(host, base_model, folder, body.model_path)
    return Json(session.add_sampler(body.sampling_session_seq_id, sampler))


@router.get("/samplers/{sampler_id}")
async def get_sampler(sampler_id: str, service: ServiceDep, sessions: SessionsDep) -> Response:
    sampler = sessions.sampler(service, sampler_id)
    found = {"base_model": sampler.base_model, "model_path": sampler.model_path}
    return Json({"sampler_id": sampler_id, **found})


@router.post("/asample")
async def sample(request: Request, service: ServiceDep, sessions: SessionsDep) -> Response:
    body = await _read(request, service)
    return Json(sessions.sample(service, _parse(schemas.Sample, body), len(body)))


@router.post("/retrieve_future")
async def retrieve(body: schemas.Retrieve, service: ServiceDep, sessions: SessionsDep) -> Response:
    result = await sessions.futures.result(body.request_id, service.key, POLL_SECONDS)
    if result is None:
        is_paused = any(host.is_paused for host in sessions.hosts.values())
        paused = {"queue_state": "paused_capacity", "queue_state_reason": "A job has its turn."}
        return Json(paused if is_paused else {"queue_state": "active"}, 408)
    if isinstance(result, bytes):
        return Response(result, media_type="application/x-protobuf")
    return Json(result)


def _refusal(advice: str) -> Any:
    async def refuse() -> None:  # The SDK would repeat a 501 for minutes.
        raise HTTPError(400, f"This server lacks that part of Tinker's API. {advice}")

    return refuse


for _path in _SAVES:
    router.add_api_route(f"/{_path}", save, methods=["POST"], name=_path)
for _path, _advice in _LACKING.items():
    _methods = ["GET", "POST", "PUT", "DELETE"]
    router.add_api_route(f"/{_path}", _refusal(_advice), methods=_methods, include_in_schema=False)


def _base_of(trained_on: str, asked: str | None, sessions: Sessions) -> str:
    if asked is not None and sessions.registered(asked) != sessions.registered(trained_on):
        raise InputError(f"base_model: the checkpoint was trained on {trained_on}.")
    return asked or trained_on


async def _read(request: Request, service: Service) -> bytes:
    body, limit = bytearray(), max(MAX_BODY, service.settings.max_body)
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise HTTPError(413, f"The body is larger than the limit of {limit:,} bytes.")
    return bytes(body)


def _parse(schema: Any, body: bytes) -> Any:
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def _protobuf_head(body: bytes) -> schemas.Numbered:
    """Read the first two fields alone. The SDK's own messages would bring torch in with them."""
    require_extra("tinker", "tinker", "The server's Tinker API")
    from google.protobuf import empty_pb2, message, unknown_fields

    try:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(body))
        head = {field.field_number: field.data for field in fields if field.field_number <= 2}
        return schemas.Numbered(model_id=head[1], seq_id=head[2])
    except (message.DecodeError, KeyError, ValidationError):
        raise InputError("The body is not a ForwardBackwardRequest in protobuf.") from None
