"""Namespaces, projects and datasets: records that clients keep on the server."""

import secrets
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qs

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from burnish.server.database import now
from burnish.server.entities import Entity
from burnish.server.http import Json, ServiceDep
from burnish.server.nemo.datasets import HUB_SCHEME
from burnish.server.nemo.schemas import NAME, ByAgeOrName, Label, ListQuery, Metadata, Name
from burnish.server.outputs import DEFAULT_NAMESPACE
from burnish.utils.http_error import HTTPError
from burnish.utils.json_body import check_json

router = APIRouter()

_IDENTITY = {"id", "name", "namespace"}
_FilesUrl = Annotated[str, Field(pattern=f"^{HUB_SCHEME}{NAME}/{NAME}(/.*)?$", max_length=1000)]


class NewNamespace(Metadata):
    id: Name | None = None


class NewProject(Metadata):
    name: Name | None = None
    namespace: Name | None = None


class DatasetChanges(Metadata):
    files_url: _FilesUrl | None = None
    format: Label | None = None
    split: Label | None = None
    limit: int | None = None
    hf_endpoint: Label | None = None


class NewDataset(DatasetChanges, NewProject):
    files_url: _FilesUrl


class EntityListing(ListQuery):
    sort: ByAgeOrName = "created_at"
    filter_name: str | None = None
    filter_namespace: str | None = None
    filter_project: str | None = None
    search_id: str | None = None
    search_name: str | None = None
    search_namespace: str | None = None
    search_project: str | None = None
    search_description: str | None = None
    search_files_url: str | None = None


def _namespaced(namespace: str, name: str) -> tuple[str, str]:
    return namespace, name


def _top_level(name: str) -> tuple[str, str]:
    return "", name


def _ensure_default_namespace(service: ServiceDep) -> None:
    with suppress(HTTPError):
        service.entities.create("namespace", "", DEFAULT_NAMESPACE, {})


def _add_routes(kind: str, new: Any, changes: Any) -> None:
    """Add one kind's routes. `new` and `changes` are the models of their bodies."""
    is_namespace = kind == "namespace"
    one = "/{name}" if is_namespace else "/{namespace}/{name}"
    address: Any = Annotated[Any, Depends(_top_level if is_namespace else _namespaced)]
    dependencies = [Depends(_ensure_default_namespace)] if is_namespace else []
    routes = APIRouter(prefix=f"/{kind}s", dependencies=dependencies)

    @routes.post("", name=f"create_{kind}")
    def create(body: new, service: ServiceDep) -> Response:
        namespace = "" if is_namespace else body.namespace or DEFAULT_NAMESPACE
        name = (body.id if is_namespace else body.name) or f"{kind}-{secrets.token_hex(6)}"
        return Json(_serialize(service.entities.create(kind, namespace, name, _fields(body))))

    @routes.get("", name=f"list_{kind}s")
    def list_all(service: ServiceDep, query: Annotated[EntityListing, Query()]) -> Response:
        return query.paginate(map(_serialize, service.entities.all(kind)))

    @routes.get(one, name=f"get_{kind}")
    def get(at: address, service: ServiceDep) -> Response:
        return Json(_serialize(service.entities.get(kind, *at)))

    @routes.patch(one, name=f"update_{kind}")
    def update(at: address, body: changes, service: ServiceDep) -> Response:
        return Json(_serialize(service.entities.update(kind, at[0], at[1], _fields(body))))

    @routes.delete(one, name=f"delete_{kind}")
    def delete(at: address, service: ServiceDep) -> Response:
        """Delete the record alone. Files, jobs and the contents of a namespace stay."""
        if is_namespace and at == ("", DEFAULT_NAMESPACE):
            raise HTTPError(409, f"The namespace {DEFAULT_NAMESPACE!r} cannot be deleted.")
        entity_id = _serialize(service.entities.delete(kind, *at))["id"]
        message = f"The {kind} has been deleted."
        return Json({"id": entity_id, "message": message, "deleted_at": now()})

    router.include_router(routes)


_add_routes("project", NewProject, Metadata)
_add_routes("dataset", NewDataset, DatasetChanges)
_add_routes("namespace", NewNamespace, Metadata)


@router.post("/datastore/namespaces", status_code=201)
async def create_store_namespace(request: Request) -> Response:
    """Accept the form that NeMo's data store needs first. Here a repository can be in any."""
    form = parse_qs((await request.body()).decode(errors="replace"))
    if "namespace" not in form:
        raise HTTPError(422, "namespace: this form field is required.")
    return Json({"namespace": form["namespace"][0]}, 201)


@router.get("/datastore/namespaces/{name}")
@router.delete("/datastore/namespaces/{name}")
async def store_namespace(name: str) -> Response:
    """Answer as if it were there. It has no record to delete, and its repositories stay."""
    return Json({"namespace": name})


def _fields(body: BaseModel) -> dict[str, Any]:
    check_json(fields := body.model_dump(exclude=_IDENTITY, exclude_none=True))
    return fields


def _serialize(entity: Entity) -> dict[str, Any]:
    times = {"created_at": entity.created_at, "updated_at": entity.updated_at}
    if entity.kind == "namespace":
        return {"id": entity.name, "name": entity.name, **entity.body, **times}
    identity = {"id": entity.id, "namespace": entity.namespace, "name": entity.name}
    return identity | entity.body | times
