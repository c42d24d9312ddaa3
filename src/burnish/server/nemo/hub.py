"""As much of the Hub's protocol as huggingface_hub needs to upload datasets and fetch models."""

import asyncio
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel
from starlette.responses import FileResponse, Response

from burnish.server.http import ApiSpec, Json, ServiceDep
from burnish.server.nemo.commits import read_commit
from burnish.server.nemo.schemas import Name
from burnish.server.outputs import DEFAULT_NAMESPACE, find_output, output_name
from burnish.server.service import Service
from burnish.server.uploads import Stamp, checked_path, hash_of, stamps_in
from burnish.utils.http_error import HTTPError

_ROOT = "/v1/hf"
_MAIN = "main"
_JOB_PREFIX, _JOB_DIGITS, _HASH_DIGITS = "job-", 24, 40
_HASH = re.compile(r"[0-9a-f]{40}")
_DATASET = "/api/datasets/{namespace}/{name}"
_BYTES = "application/octet-stream"
_LINES = {_BYTES: {"schema": {"type": "string", "format": "binary"}}}

router = APIRouter(prefix=_ROOT, tags=["hub"])
API = ApiSpec(
    router,
    (_ROOT,),
    lambda error: {"error": error.message},
    uploads=rf"{_ROOT}/api/datasets/[^/]+/[^/]+/commit/[^/]+",
)


class HubNotFound(HTTPError):
    """A 404 with the header by which the Hub's client chooses its exception."""

    def __init__(self, what: Literal["Repo", "Revision", "Entry"], message: str) -> None:
        super().__init__(404, message)
        self._what = what

    @property
    def headers(self) -> dict[str, str]:
        return {"x-error-code": f"{self._what}NotFound"}


@dataclass(frozen=True)
class Repository:
    """An uploaded dataset or a finished model, as the Hub would show it."""

    name: str
    commit: str
    folder: Path
    stamps: Mapping[str, Stamp]
    """A commit may change these at any time, so they are copied before they are walked."""
    rewritten: Mapping[str, bytes] = field(default_factory=dict)
    """These are sent in place of the files of the same paths."""

    def info(self) -> dict[str, Any]:
        files = [{"rfilename": path, "size": s[0]} for path, s in sorted(self.stamps.items())]
        return {"id": self.name, "sha": self.commit, "private": True, "siblings": files}

    def etag(self, path: str) -> str:
        if (stamp := self.stamps.get(path)) is None:
            raise HubNotFound("Entry", f"{self.name} has no file {path!r:.200}.")
        return hash_of([self.name, path, stamp])

    def tree(self, folder: str, recursive: bool) -> list[dict[str, Any]]:
        prefix, entries = f"{folder}/" if folder else "", {}
        stamps = dict(self.stamps)
        for file in sorted(file for file in stamps if file.startswith(prefix)):
            parts = file.removeprefix(prefix).split("/")
            for depth in range(1, len(parts) + 1 if recursive else 2):
                path = prefix + "/".join(parts[:depth])
                is_file = path == file
                entries[path] = {
                    "type": "file" if is_file else "directory",
                    "path": path,
                    "size": stamps[file][0] if is_file else 0,
                    "oid": hash_of([self.name, path, stamps[file] if is_file else self.commit]),
                }
        if folder and not entries:
            raise HubNotFound("Entry", f"{self.name} has no folder {folder!r:.200}.")
        return [*entries.values()]


def _find_dataset(service: Service, name: str, revision: str = _MAIN) -> Repository:
    if (found := service.datasets.find(name)) is None:
        raise HubNotFound("Repo", f"There is no dataset repository {name!r:.200}. Create it first.")
    listing = found.listing
    if revision not in (_MAIN, listing.commit):
        raise HubNotFound("Revision", f"{name} has only its newest commit, on the branch {_MAIN}.")
    return Repository(name, listing.commit, listing.folder, listing.stamps)


def _find_model(service: Service, name: str, revision: str = _MAIN) -> Repository:
    """Find a model's version. A commit's hash begins with the digits of the job's id."""
    version = _JOB_PREFIX + revision[:_JOB_DIGITS] if _HASH.fullmatch(revision) else revision
    job = find_output(service.store, name if revision == _MAIN else f"{name}@{version}")
    if job is None:
        if find_output(service.store, name):
            raise HubNotFound("Revision", f"No completed job made {name}@{revision:.200}.")
        raise HubNotFound("Repo", f"No completed job made a model {name!r:.200}.")
    folder, rewritten = service.model_files(job)
    stamps = stamps_in(folder)
    stamps |= {path: (len(content), *stamps[path]) for path, content in rewritten.items()}
    commit = job.id.removeprefix(_JOB_PREFIX).ljust(_HASH_DIGITS, "0")
    return Repository(output_name(job).repository, commit, folder, stamps, rewritten)


class RepoName(BaseModel):
    name: Name
    organization: Name | None = None
    type: str = "model"

    def dataset(self) -> str:
        if self.type != "dataset":
            raise HTTPError(403, 'Only datasets can be uploaded here. Pass repo_type="dataset".')
        return f"{self.organization or DEFAULT_NAMESPACE}/{self.name}"


class AnnouncedFile(BaseModel):
    path: str
    size: int


class Preupload(BaseModel):
    files: list[AnnouncedFile]


@router.post("/api/repos/create")
def create_repository(named: RepoName, request: Request, service: ServiceDep) -> Response:
    """Create a dataset. The client reads the URL even from a conflict."""
    body = {"url": _url(request, dataset := named.dataset())}
    if service.datasets.writable(dataset).create(dataset):
        return Json(body)
    conflict = HTTPError(409, f"The dataset repository {dataset} exists already.")
    return Json(body | {"error": conflict.message}, conflict.status, conflict.headers)


@router.delete("/api/repos/delete")
def delete_repository(named: RepoName, service: ServiceDep) -> Response:
    """Delete a dataset. Jobs that use it keep their copy."""
    service.datasets.remove(_find_dataset(service, named.dataset()).name)
    return Json({})


@router.post("/api/validate-yaml")
async def validate_card() -> Response:
    """Pass any README. The client asks before it uploads one, but this server reads none."""
    return Json({"errors": [], "warnings": []})


def _writable(
    namespace: str, name: str, revision: str, service: ServiceDep, create_pr: bool = False
) -> str:
    if create_pr or revision != _MAIN:
        raise HTTPError(400, f"This server has no pull requests, and no branch but {_MAIN}.")
    service.datasets.writable(dataset := f"{namespace}/{name}")
    return _find_dataset(service, dataset).name


Writable = Annotated[str, Depends(_writable)]


@router.post(_DATASET + "/preupload/{revision}")
def preupload(dataset: Writable, announced: Preupload, service: ServiceDep) -> Response:
    """Call every file `regular`, so that it comes inside the commit and not through LFS or Xet."""
    total, limit = sum(file.size for file in announced.files), service.settings.max_upload
    if total > limit:
        raise HTTPError(413, f"These files hold {total:,} bytes, and the limit is {limit:,}.")
    modes = [
        {"path": checked_path(file.path), "uploadMode": "regular", "shouldIgnore": False}
        for file in announced.files
    ]
    return Json({"files": modes})


@router.post(_DATASET + "/commit/{revision}", openapi_extra={"requestBody": {"content": _LINES}})
async def commit(dataset: Writable, request: Request, service: ServiceDep) -> Response:
    """Apply a commit, which is lines of JSON, whole or not at all."""
    uploads = service.datasets.uploads
    async with uploads.spool(request.stream()) as path:
        with path.open("rb") as body:
            changes, parent = await asyncio.to_thread(read_commit, body, path.parent)
        oid = await asyncio.to_thread(uploads.commit, dataset, changes, parent)
    return Json({"commitOid": oid, "commitUrl": f"{_url(request, dataset)}/commit/{oid}"})


def _add_read_routes(
    kind: Literal["dataset", "model"], find: Callable[[Service, str, str], Repository]
) -> None:
    about = f"/api/{kind}s/{{namespace}}/{{name}}"
    files = "/{namespace}/{name}/resolve/{revision}/{path:path}"
    files = f"/datasets{files}" if kind == "dataset" else files

    def at_revision(namespace: str, name: str, request: Request, service: ServiceDep) -> Repository:
        return find(service, f"{namespace}/{name}", request.path_params.get("revision", _MAIN))

    Found = Annotated[Repository, Depends(at_revision)]

    @router.get(about, name=f"describe_{kind}")
    @router.get(about + "/revision/{revision}", include_in_schema=False)
    def describe(repository: Found) -> Response:
        return Json(repository.info())

    @router.get(about + "/tree/{revision}", include_in_schema=False)
    @router.get(about + "/tree/{revision}/{path:path}", name=f"list_{kind}_files")
    def tree(repository: Found, revision: str, path: str = "", recursive: bool = False) -> Response:
        return Json(repository.tree(path.strip("/"), recursive))

    @router.head(files, include_in_schema=False)
    @router.get(files, name=f"download_{kind}_file")
    def download(repository: Found, revision: str, path: str) -> Response:
        headers = {"etag": f'"{repository.etag(path)}"', "x-repo-commit": repository.commit}
        # An uploaded page is never shown as one of this site's.
        headers |= {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
        if path in repository.rewritten:
            return Response(repository.rewritten[path], 200, headers, _BYTES)
        return FileResponse(repository.folder / path, 200, headers, _BYTES)


_add_read_routes("dataset", _find_dataset)
_add_read_routes("model", _find_model)


def _url(request: Request, dataset: str) -> str:
    return f"{str(request.base_url).rstrip('/')}{_ROOT}/datasets/{dataset}"
