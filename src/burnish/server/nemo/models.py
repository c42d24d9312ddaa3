"""The registered models and the finished ones, in a form for both NeMo's and OpenAI's SDK."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from burnish.server.http import Json, ServiceDep
from burnish.server.jobs import JobRecord
from burnish.server.nemo.configs import registered_name
from burnish.server.nemo.schemas import MAX_PAGE_SIZE, ByAgeOrName, Item, ListQuery, PageSize
from burnish.server.outputs import ModelName, find_output, output_name
from burnish.utils.http_error import HTTPError

router = APIRouter(prefix="/models")


class ModelListing(ListQuery):
    page_size: PageSize = MAX_PAGE_SIZE  # OpenAI's SDK asks for no second page.
    sort: ByAgeOrName = "created_at"
    filter_namespace: str | None = None
    filter_project: str | None = None
    filter_base_model: str | None = None
    filter_base_model_name: str | None = Field(None, alias="filter[base_model][name]")
    filter_peft: bool | None = None
    filter_peft_lora: bool | None = Field(None, alias="filter[peft][lora]")
    search_name: str | None = None
    search_namespace: str | None = None
    search_project: str | None = None
    search_base_model: str | None = None
    search_description: str | None = None

    def matches(self, item: Item, field: str, wanted: Any) -> bool:
        if field.startswith("peft"):
            return bool(wanted == ("peft" in item))
        return super().matches(item, field.removesuffix("_name"), wanted)


@router.get("")
def list_models(service: ServiceDep, listing: Annotated[ModelListing, Query()]) -> Response:
    jobs = service.store.completed()
    newest = {output_name(job): job.id for job in jobs if service.store.owns(job.owner)}
    outputs = (_output(job, is_newest=newest.get(output_name(job)) == job.id) for job in jobs)
    return listing.paginate([*map(_registered, service.settings.models), *outputs])


@router.get("/{name:path}")
def get_model(name: str, service: ServiceDep) -> Response:
    """Return a model by any name that chat takes."""
    if name in service.settings.models:
        return Json(_registered(name))
    with suppress(HTTPError):
        job = service.get_completed(name)
        newest = find_output(service.store, str(output_name(job)))
        return Json(_output(job, is_newest=newest is not None and newest.id == job.id))
    if (found := registered_name(service, name)) in service.settings.models:
        return Json(_registered(found))
    raise HTTPError(404, f"There is no model {name!r:.200}. A job has one once it has completed.")


@router.api_route("", methods=["POST"], include_in_schema=False)
@router.api_route("/{name:path}", methods=["PATCH", "DELETE"], include_in_schema=False)
async def refuse_to_change_outputs() -> Response:
    raise HTTPError(
        403,
        "Models come from jobs and from the server's operator. To delete one, delete its job, "
        "with DELETE /api/v1/jobs/ID.",
    )


def _registered(registered: str) -> dict[str, Any]:
    return _entry(registered, ModelName.parse(registered), created=0)


def _output(job: JobRecord, is_newest: bool) -> dict[str, Any]:
    """Describe a job's model. A name that several jobs chose belongs to the key's newest."""
    name = output_name(job) if is_newest else output_name(job)._replace(version=job.id)
    created = job.finished_at or job.updated_at
    artifact = {"status": "upload_completed", "backend_engine": "hugging_face"}
    return {
        **_entry(str(name), name, int(datetime.fromisoformat(created).timestamp())),
        "base_model": job.labels["base_model"],
        "project": job.labels.get("project"),
        "description": job.body.get("description"),
        "custom_fields": {"job_id": job.id},
        "artifact": artifact | {"files_url": f"hf://{name}"},
        "created_at": created,
        "updated_at": created,
        **({"peft": {"finetuning_type": "lora"}} if job.is_adapter else {}),
    }


def _entry(model_id: str, name: ModelName, created: int) -> dict[str, Any]:
    for_openai = {"id": model_id, "object": "model", "created": created, "owned_by": name.namespace}
    return for_openai | {"namespace": name.namespace, "name": name.versioned_name}
