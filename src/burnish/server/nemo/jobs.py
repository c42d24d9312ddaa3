"""The routes of customization jobs."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from burnish.server.http import Json, ServiceDep, read_json, submit
from burnish.server.jobs import Status
from burnish.server.nemo.configs import FinetuningType, TrainingType, registered_name
from burnish.server.nemo.create_job import NewJob, build_submission
from burnish.server.nemo.datasets import locate
from burnish.server.nemo.schemas import ByAge, ListQuery
from burnish.server.nemo.serializers import container_logs, serialize_job, status_details
from burnish.server.service import Service
from burnish.utils.http_error import HTTPError

router = APIRouter(prefix="/customization/jobs")

_LOG_BYTES = 2**20


class JobListing(ListQuery):
    sort: ByAge = "created_at"
    filter_status: Literal[Status, "created", "pending", "ready", "unknown"] | None = None
    filter_namespace: str | None = None
    filter_project: str | None = None
    filter_dataset: str | None = None
    filter_base_model: str | None = None
    filter_training_type: TrainingType | None = None
    filter_finetuning_type: FinetuningType | None = None
    filter_epochs: int | None = None
    filter_batch_size: int | None = None
    filter_log_every_n_steps: int | None = None


@router.post("")
async def create_customization_job(job: NewJob, request: Request, service: ServiceDep) -> Response:
    try:
        return await _create(job, request, service, held_out=True)
    except HTTPError as error:  # Only a plan can tell that the rows are too few to spare any.
        if not error.message.startswith("data.eval_ratio:"):
            raise
    return await _create(job, request, service, held_out=False)


async def _create(job: NewJob, request: Request, service: Service, held_out: bool) -> Response:
    body = await read_json(request)
    submission = await asyncio.to_thread(build_submission, service, job, body, held_out)
    if "wandb-api-key" in request.headers:
        submission.warnings.append("wandb-api-key: This server reports to no outside tracker.")
    return Json(serialize_job(await submit(request, submission)))


@router.get("")
async def list_customization_jobs(
    listing: Annotated[JobListing, Query()], service: ServiceDep
) -> Response:
    filters = listing.given("filter")
    if filters.get("status") == "pending":
        filters["status"] = "queued"
    if "dataset" in filters:
        filters["dataset"] = locate(service, filters["dataset"])[0]
    if "base_model" in filters:
        filters["base_model"] = registered_name(service, filters["base_model"])
    jobs = service.store.find(filters, listing.offset, listing.page_size, listing.is_descending)
    return listing.reply([*map(serialize_job, jobs)], service.store.count(filters))


@router.get("/{job_id}")
async def get_customization_job(job_id: str, service: ServiceDep) -> Response:
    job = service.get(job_id)
    return Json(serialize_job(job, service.metrics(job)))


@router.get("/{job_id}/status")
async def get_customization_status(job_id: str, service: ServiceDep) -> Response:
    job = service.get(job_id)
    return Json(status_details(job, service.metrics(job)))


@router.post("/{job_id}/cancel")
def cancel_customization_job(job_id: str, service: ServiceDep) -> Response:
    return Json(serialize_job(service.cancel(job_id)))


@router.get("/{job_id}/container-logs")
def get_container_logs(job_id: str, service: ServiceDep) -> Response:
    """Return the last mebibyte of the log."""
    job = service.get(job_id)
    return Json(container_logs(job, service.logs(job, -_LOG_BYTES)[0]))
