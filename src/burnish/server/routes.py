"""Burnish's native routes, whose jobs are recipes."""

import asyncio
import tarfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

import yaml
from fastapi import APIRouter, Query, Request
from pydantic import Field, ValidationError
from starlette.responses import Response, StreamingResponse

from burnish.config.environment import CALCULATOR
from burnish.config.error_messages import explain_errors
from burnish.config.fields import BaseConfig, Positive
from burnish.config.methods import METHODS
from burnish.config.serialization import parse_yaml
from burnish.server.allowlist import ALLOWED_GRADERS, ALLOWED_TASKS
from burnish.server.datasets import UploadedDataset, shared_name
from burnish.server.http import ApiSpec, Json, ServiceDep, read_json, submit
from burnish.server.jobs import JobRecord, Status, Submission
from burnish.server.service import Service
from burnish.server.uploads import sizes_in
from burnish.utils.errors import InputError
from burnish.utils.http_error import HTTPError
from burnish.utils.json_body import MAX_DEPTH

router = APIRouter(tags=["burnish"])
API = ApiSpec(router, uploads=r"/api/v1/datasets/[^/]+/[^/]+/files/.+", public="/health")

_JOBS, _DATASET = "/api/v1/jobs", "/api/v1/datasets/{namespace}/{name}"
_JOB = _JOBS + "/{job_id}"
_VERSION = version("burnish")
_PRIVATE = {"body", "snapshots", "cache", "worker"}
_PRIVATE |= {"saved_step", "crashes", "server_crashes", "stops"}
_LIMITS = {"max_body", "max_upload", "max_queue", "retries", "time_limit"}
_MAX_YAML_LENGTH = 2**16  # Its parser is a thousand times as slow as JSON's.

Name = Annotated[str, Field(min_length=1, max_length=255)]
Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=1000)]


class NewRecipeJob(BaseConfig):
    recipe: dict[str, Any] | str
    """This is a recipe, or its YAML text."""
    name: Name | None = None
    merge: bool = False
    """Add the adapter into its base afterwards."""
    time_limit: Positive | None = None
    """It is in seconds of running."""
    project: Name | None = None
    output_model: Name | None = None


_NEW_JOB = {"content": {"application/json": {"schema": NewRecipeJob.model_json_schema()}}}


@router.get("/health")
async def health(service: ServiceDep) -> Response:
    is_healthy = service.scheduler.is_healthy
    body = {"status": "ok" if is_healthy else "degraded", "server": "burnish", "version": _VERSION}
    return Json(body, 200 if is_healthy else 503)


@router.get("/api/v1/registry")
def registry(service: ServiceDep) -> Response:
    """Return what a recipe may name, the limits, and the name of the caller's key."""
    settings, quota = service.settings, service.quota.limit(service.key)
    methods = {
        name: {"title": method.title, "row_kind": method.row_kind, "keys": [*method.model_fields]}
        for name, method in METHODS.items()
    }
    body = {
        "key": service.key,
        "methods": methods,
        "models": [*settings.models],
        "datasets": [*dict.fromkeys([*settings.datasets, *service.datasets.all(), *ALLOWED_TASKS])],
        "rewards": [*dict.fromkeys([*settings.rewards, *ALLOWED_GRADERS])],
        "environments": [*dict.fromkeys([*settings.environments, CALCULATOR])],
        "tools": [*settings.tools],
        "agents": [*settings.agents],
        "limits": settings.model_dump(include=_LIMITS) | {"quota": quota},
    }
    return Json(body)


@router.post(_JOBS, status_code=201, openapi_extra={"requestBody": _NEW_JOB | {"required": True}})
async def create_job(request: Request, service: ServiceDep) -> Response:
    submission = await asyncio.to_thread(_submission, service, await read_json(request))
    return Json(_serialize_job(await submit(request, submission)), 201)


@router.get(_JOBS)
async def list_jobs(
    service: ServiceDep,
    status: Annotated[list[Status] | None, Query()] = None,
    project: str | None = None,
    owner: str | None = None,
    offset: Offset = 0,
    limit: Limit = 50,
) -> Response:
    """List jobs, newest first."""
    filters = {"status": status and {*status}, "project": project, "owner": owner}
    jobs = service.store.find(filters, offset, limit, newest_first=True)
    return Json({"jobs": [*map(_serialize_job, jobs)], "total": service.store.count(filters)})


@router.get(_JOB)
async def get_job(job_id: str, service: ServiceDep) -> Response:
    return Json(_serialize_job(service.get(job_id)))


@router.delete(_JOB)
def delete_job(job_id: str, service: ServiceDep) -> Response:
    return Json(_serialize_job(service.delete(job_id)))


@router.post(_JOB + "/cancel")
def cancel_job(job_id: str, service: ServiceDep) -> Response:
    return Json(_serialize_job(service.cancel(job_id)))


@router.put(_JOB + "/readers/{reader:path}")
@router.delete(_JOB + "/readers/{reader:path}")
def share_job(job_id: str, reader: str, request: Request, service: ServiceDep) -> Response:
    """Let the key with this name read the job and use its model, or take that back."""
    return Json(_serialize_job(service.share_job(job_id, reader, request.method == "PUT")))


@router.get(_JOB + "/metrics")
def metrics(job_id: str, service: ServiceDep, after: Offset = 0) -> Response:
    """Return a line for each step after this one. A job that resumes does some steps again."""
    lines = service.metrics(service.get(job_id))
    return Json({"metrics": lines[bisect_right(lines, after, key=lambda line: line["step"]) :]})


@router.get(_JOB + "/logs")
def logs(job_id: str, service: ServiceDep, offset: int = 0) -> Response:
    """Return the log from that byte on, or below 0 its last bytes. After `done`, none follows."""
    job = service.get(job_id)
    text, end = service.logs(job, offset)
    is_done = job.is_over and not service.logs(job, end)[0]
    return Json({"text": text, "offset": end, "done": is_done})


@router.get(_JOB + "/samples")
def samples(
    job_id: str,
    service: ServiceDep,
    offset: Annotated[int | None, Query(ge=0)] = None,
    limit: Limit = 50,
    step: int | None = None,
) -> Response:
    """Return an RL job's episodes: from that byte on, those of that step, or else the last."""
    job = service.get(job_id)
    rows, end = service.samples(job, offset, limit, step)
    return Json({"samples": rows, "offset": end, "showcase": [*service.folder(job).run.showcase]})


@router.get(_JOB + "/model", name="model")
def model_archive(job_id: str, service: ServiceDep) -> Response:
    """Stream the finished model's files as a tar archive."""
    folder, rewritten = service.model_files(job := service.get(job_id))
    return tar_response(f"{job.id}.tar", folder, sizes_in(folder), rewritten)


def tar_response(
    name: str, folder: Path, sizes: dict[str, int], rewritten: dict[str, bytes]
) -> Response:
    """Stream the files that have `sizes`, some with other content than they have in the folder."""
    sizes = sizes | {path: len(content) for path, content in rewritten.items()}
    # tarfile's own streaming could not state the length, which shows a download's progress.
    headers, padding, end = {}, {}, bytes(2 * tarfile.BLOCKSIZE)
    for path, size in sizes.items():
        member = tarfile.TarInfo(path)
        member.size, member.mtime = size, int((folder / path).stat().st_mtime)
        headers[path], padding[path] = member.tobuf(), bytes(-size % tarfile.BLOCKSIZE)

    def chunks() -> Iterator[bytes]:
        for path in sizes:
            yield headers[path]
            with BytesIO(rewritten[path]) if path in rewritten else open(folder / path, "rb") as f:
                yield from iter(partial(f.read, 2**20), b"")
            yield padding[path]
        yield end

    length = sum(sizes.values()) + sum(map(len, [*headers.values(), *padding.values(), end]))
    download = f'attachment; filename="{name}"'
    http_headers = {"content-length": str(length), "content-disposition": download}
    return StreamingResponse(chunks(), headers=http_headers, media_type="application/x-tar")


@router.put(_DATASET + "/files/{path:path}")
async def upload(
    namespace: str, name: str, path: str, request: Request, service: ServiceDep
) -> Response:
    """Upload one file, which is the whole body."""
    length, limit = request.headers.get("content-length", ""), service.settings.max_upload
    if length.isdecimal() and int(length) > limit:  # The middleware leaves room for base64.
        raise HTTPError(413, f"The upload is larger than the limit of {limit:,} bytes.")
    uploads = await asyncio.to_thread(service.datasets.writable, dataset := f"{namespace}/{name}")
    size = await uploads.receive(dataset, path, request.stream())
    return Json({"dataset": dataset, "path": path, "size": size})


@router.get("/api/v1/datasets")
def list_datasets(service: ServiceDep) -> Response:
    """List the key's uploads, and then those that are shared with it."""
    found = service.datasets.all().items()
    return Json(
        {"datasets": [_serialize_dataset(service, name, dataset) for name, dataset in found]}
    )


@router.get(_DATASET)
def get_dataset(namespace: str, name: str, service: ServiceDep) -> Response:
    dataset = service.datasets.get(full := f"{namespace}/{name}")
    return Json(_serialize_dataset(service, full, dataset) | {"files": dataset.listing.sizes})


@router.delete(_DATASET)
def delete_dataset(namespace: str, name: str, service: ServiceDep) -> Response:
    """Delete a dataset. Jobs that use it keep their copy."""
    answer = get_dataset(namespace, name, service)
    service.datasets.remove(f"{namespace}/{name}")
    return answer


@router.put(_DATASET + "/readers/{reader:path}")
@router.delete(_DATASET + "/readers/{reader:path}")
def share_dataset(
    namespace: str, name: str, reader: str, request: Request, service: ServiceDep
) -> Response:
    """Let the key with this name read the dataset and train on it, or take that back."""
    service.check_reader(reader, is_shared := request.method == "PUT")
    service.datasets.share(f"{namespace}/{name}", reader, is_shared)
    return get_dataset(namespace, name, service)


def _serialize_dataset(service: Service, name: str, dataset: UploadedDataset) -> dict[str, Any]:
    files = dataset.listing.stamps
    return {
        "dataset": name,
        "size": dataset.listing.size,
        "only_file": next(iter(files)) if len(files) == 1 else None,
        "owner": dataset.owner,
        "readers": service.datasets.readers(dataset),
        "shared_as": dataset.owner and shared_name(dataset.owner, dataset.repository),
    }


def _serialize_job(job: JobRecord) -> dict[str, Any]:
    fields = {name: value for name, value in vars(job).items() if name not in _PRIVATE}
    return fields | {"needs": job.needs._asdict()}


def _submission(service: Service, body: Any) -> Submission:
    if not isinstance(body, dict):
        raise HTTPError(422, 'The body is an object, such as {"recipe": {...}}.')
    try:
        new_job = NewRecipeJob.model_validate(body)
    except ValidationError as error:
        raise HTTPError(422, " ".join(explain_errors(error, NewRecipeJob))) from None
    if new_job.output_model in service.settings.models:
        raise InputError(
            f"output_model: {new_job.output_model!r} is a registered model, which would answer "
            "chats in the result's place. Choose another name."
        )
    recipe = read_recipe(new_job.recipe) if isinstance(new_job.recipe, str) else new_job.recipe
    labels = {"project": new_job.project, "output_model": new_job.output_model}
    options = new_job.model_dump(include={"name", "merge", "time_limit"})
    return Submission(recipe, labels=labels, **options)


def read_recipe(text: str) -> dict[str, Any]:
    if len(text) > _MAX_YAML_LENGTH:
        raise InputError(
            f"recipe: YAML text has at most {_MAX_YAML_LENGTH:,} characters. Send JSON."
        )
    with suppress(yaml.YAMLError):  # The parser words it better.
        _check_tokens(text)
    if not isinstance(recipe := parse_yaml(text, "recipe"), dict):
        raise InputError("recipe: a recipe is a mapping with model, method and data sections.")
    return recipe


def _check_tokens(text: str) -> None:
    depth = 0
    for token in yaml.scan(text):
        if isinstance(token, yaml.AliasToken | yaml.TagToken):
            # A few aliases can stand for gigabytes, and a tag for what JSON does not have.
            raise InputError("recipe: a request cannot use YAML's aliases or tags. Write it out.")
        depth += isinstance(token, yaml.FlowSequenceStartToken | yaml.FlowMappingStartToken)
        depth -= isinstance(token, yaml.FlowSequenceEndToken | yaml.FlowMappingEndToken)
        if depth > MAX_DEPTH:  # Each open bracket slows the scanner on all that follows.
            raise InputError(f"recipe: it is nested more than {MAX_DEPTH} deep.")
