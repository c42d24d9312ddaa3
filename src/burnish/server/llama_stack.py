"""Llama Stack's post-training routes."""

import asyncio
import math
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from burnish.importers import llama_stack
from burnish.server.http import ApiSpec, Json, ServiceDep, read_json, submit
from burnish.server.job_files import result_metrics
from burnish.server.jobs import JobRecord, Submission
from burnish.server.nemo.create_job import with_registered_models
from burnish.server.nemo.datasets import find_splits, training_rows
from burnish.server.nemo.schemas import Label
from burnish.server.outputs import output_name
from burnish.server.service import Service
from burnish.utils.http_error import HTTPError

_PREFIXES = ("/v1/post-training", "/v1alpha/post-training")
_STATUSES = {"queued": "scheduled", "running": "in_progress", "cancelling": "in_progress"}
_MAX_EXPONENT = 700

_routes = APIRouter()


class JobName(BaseModel):
    job_uuid: Label


class _Training(BaseModel):
    """The sections are checked as they are translated. Others may hold a token, so are not kept."""

    job_uuid: Annotated[str, Field(max_length=255)]  # NVIDIA's tutorials leave it empty.
    training_config: dict[str, Any]
    algorithm_config: dict[str, Any] | None = None


class FineTuning(_Training):
    model: Label


class PreferenceOptimization(_Training):
    finetuned_model: Label


@_routes.post("/supervised-fine-tune")
async def supervised_fine_tune(body: FineTuning, request: Request, service: ServiceDep) -> Response:
    return await _create(body, request, service)


@_routes.post("/preference-optimize")
async def preference_optimize(
    body: PreferenceOptimization, request: Request, service: ServiceDep
) -> Response:
    return await _create(body, request, service)


@_routes.get("/jobs")
def list_training_jobs(service: ServiceDep) -> Response:
    return Json({"data": [{"job_uuid": name} for name in service.store.names()]})


@_routes.get("/job/status")
@_routes.get("/jobs/{job_uuid}/status")
async def get_training_status(job_uuid: str, service: ServiceDep) -> Response:
    job = service.get(job_uuid)
    status = {
        "job_uuid": job_uuid,
        "status": _STATUSES.get(job.status, job.status),
        "scheduled_at": job.created_at,
        "started_at": job.started_at,
        "completed_at": job.finished_at,
        "resources_allocated": job.needs._asdict(),
        "checkpoints": _checkpoints(service, job),
    }
    return Json(status | _extra_fields(job))


@_routes.get("/job/artifacts")
@_routes.get("/jobs/{job_uuid}/artifacts")
async def get_training_artifacts(job_uuid: str, service: ServiceDep) -> Response:
    return Json({"job_uuid": job_uuid, "checkpoints": _checkpoints(service, service.get(job_uuid))})


@_routes.post("/jobs/{job_uuid}/cancel")
def cancel_training_job(job_uuid: str, service: ServiceDep) -> Response:
    service.cancel(job_uuid)
    return Json(None)


@_routes.post("/job/cancel")
def cancel_named_job(named: JobName, service: ServiceDep) -> Response:
    return cancel_training_job(named.job_uuid, service)


async def _create(body: _Training, request: Request, service: Service) -> Response:
    submission = await asyncio.to_thread(_submission, service, body, await read_json(request))
    job = await submit(request, submission)
    return Json({"job_uuid": job.alias or job.id, **_extra_fields(job)})


def _submission(service: Service, body: _Training, raw: Mapping[str, Any]) -> Submission:
    if isinstance(body, FineTuning) and "finetuned_model" in raw:
        raise HTTPError(400, "finetuned_model: it belongs to preference-optimize. Remove it.")
    recipe, warnings = with_registered_models(service, llama_stack.convert_job(raw, "job"))
    data = recipe["data"]
    splits = find_splits(service, data["train"])
    data["train"] = training_rows(splits)
    warnings += splits.warnings
    if "eval" in data:
        held_out = find_splits(service, data["eval"])
        data["eval"] = held_out.validation or held_out.train
        warnings += held_out.warnings
    elif splits.validation:
        warnings.append("dataset_id: its validation files are used only as validation_dataset_id.")
    return Submission(
        recipe,
        name=body.job_uuid or None,
        api="llama-stack",
        body=body.model_dump(exclude_none=True),
        warnings=[*dict.fromkeys(warnings)],
        labels={"dataset": splits.location},
        alias=body.job_uuid or None,
    )


def _extra_fields(job: JobRecord) -> dict[str, Any]:
    """Return what Llama Stack's protocol has no place for, but its client keeps."""
    return {"id": job.id, "warnings": job.warnings, "error": job.error}


def _checkpoints(service: Service, job: JobRecord) -> list[dict[str, Any]]:
    """List the finished model alone, since checkpoints on the way serve only to resume."""
    if job.status != "completed":
        return []
    epoch, train_loss, validation_loss = result_metrics(service.metrics(job), job.steps_per_epoch)
    metrics = None
    if train_loss is not None and validation_loss is not None:
        metrics = {
            "epoch": epoch,
            "train_loss": train_loss,
            "validation_loss": validation_loss,
            "perplexity": math.exp(min(validation_loss, _MAX_EXPONENT)),
        }
    checkpoint = {
        "identifier": str(name := output_name(job)),
        "path": f"hf://{name}",
        "created_at": job.finished_at,
        "epoch": epoch,
        "post_training_job_id": job.alias or job.id,
        "training_metrics": metrics,
    }
    return [checkpoint]


def _error(error: HTTPError) -> Response:
    status = 400 if error.status == 422 else error.status
    return Json({"error": {"detail": error.message}}, status)


_router = APIRouter(tags=["llama-stack"])
for _prefix in _PREFIXES:
    _router.include_router(_routes, prefix=_prefix)

API = ApiSpec(_router, _PREFIXES, _error)
