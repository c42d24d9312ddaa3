"""The page's files, which hold nothing of the server's and so need no key, and its own routes."""

import json
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request
from pydantic import BaseModel
from starlette.responses import Response

from burnish.analysis import episodes
from burnish.analysis.episodes.index import EpisodeQuery
from burnish.analysis.episodes.view import episode_view, showcase_sample
from burnish.server.allowlist import MODEL_KEYS
from burnish.server.datasets import shared_name
from burnish.server.http import ApiSpec, Json, ServiceDep, read_json
from burnish.server.jobs import JobRecord, Submission
from burnish.server.routes import Limit, Offset, model_archive, read_recipe
from burnish.server.ui.summary import summarize
from burnish.utils.http_error import HTTPError
from burnish.utils.json_body import check_json

TICKET_SECONDS = 60.0
_MAX_TICKETS = 1000

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FOLDERS = Path(__file__).with_name("assets"), episodes.ASSETS
_FILES = {p.name: p for folder in _FOLDERS for p in folder.iterdir() if p.suffix in _TYPES}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # So no string can ever be parsed as markup.
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class Tickets:
    """One-time tickets, since a browser's download cannot send an API key."""

    def __init__(self) -> None:
        self._issued: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def issue(self, job_id: str) -> str:
        if len(self._issued) >= _MAX_TICKETS:
            self._issued.popitem(last=False)
        self._issued[ticket := secrets.token_urlsafe()] = job_id, time.monotonic()
        return ticket

    def redeem(self, ticket: str) -> str:
        issued = self._issued.pop(ticket, None)
        if issued is None or time.monotonic() - issued[1] > TICKET_SECONDS:
            raise HTTPError(404, "This link has been used or has expired. Press Download again.")
        return issued[0]


@asynccontextmanager
async def _with_tickets(app: FastAPI) -> AsyncIterator[None]:
    app.state.tickets = Tickets()
    yield


router = APIRouter(include_in_schema=False, lifespan=_with_tickets)
API = ApiSpec(router, public=r"/|/page/[\w.]+|/page/downloads/[\w-]+")


@router.get("/")
def index() -> Response:
    return asset("index.html")


@router.get("/page/{name}")
def asset(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise HTTPError(404, "The page has no such file.")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


class RecipeText(BaseModel):
    text: str


@router.post("/page/recipes/parse")
def parse_recipe(given: RecipeText) -> Response:
    """Parse a recipe's text for the form, as a submission's would be parsed."""
    check_json(recipe := read_recipe(given.text))
    return Json(_with_exact_integers(recipe))


@router.post("/page/recipes/preview")
async def preview_recipe(request: Request, service: ServiceDep) -> Response:
    """Check a recipe and its data as a submission's would be, and show what would be trained."""
    if not isinstance(recipe := await read_json(request), dict):
        raise HTTPError(422, "The body is a recipe, as an object.")
    plan = await service.preview(Submission(recipe, owner=service.key))
    for sequence in chain.from_iterable(plan.samples):
        # A tool's error may say where the operator's code is.
        is_episode = sequence["label"].startswith("episode")
        for piece in sequence["pieces"] if is_episode else ():
            piece["text"] = service.redactor.hide(piece["text"])
    return Json({"data": plan.data, "warnings": plan.warnings, "samples": plan.samples})


@router.get("/page/jobs/{job_id}/summary")
def summarize_job(job_id: str, service: ServiceDep) -> Response:
    return Json(summarize(service, service.get(job_id)))


class EpisodePage(EpisodeQuery):
    offset: Offset = 0
    limit: Limit = 8


@router.get("/page/jobs/{job_id}/episodes")
def find_episodes(
    job_id: str, page: Annotated[EpisodePage, Query()], service: ServiceDep
) -> Response:
    with service.episodes(job := service.get(job_id)) as index:
        lines = index.find(page)
        shown = lines[page.offset :][: page.limit]
        found = {
            "episodes": [*index.views(shown, partial(service.hide_failures, job))],
            "matching": len(lines),
            "total": len(index.entries),
            "outcomes": index.outcome_counts(),
            "rewards": index.reward_names,
        }
    showcase = map(showcase_sample, service.folder(job).run.showcase)
    return Json(found | {"showcase": [*map(episode_view, showcase)]})


@router.get("/page/jobs/{job_id}/copy")
def copy_job(job_id: str, service: ServiceDep) -> Response:
    """Give a job's recipe in the caller's names, and list the uploads that have since changed."""
    job = service.get(job_id)
    sharer = None if job.owner == service.key else job.owner
    changed = [
        name
        for repository, snapshot in job.snapshots.items()
        if (dataset := service.datasets.find(name := _pinned(repository, job, sharer)))
        and not service.snapshots.is_current(snapshot, dataset)
    ]
    recipe = _with_exact_integers(_pinned(job.recipe, job, sharer))
    return Json({"recipe": recipe, "merge": job.merge, "changed": changed})


def _with_exact_integers(recipe: Any) -> Any:
    """Send as text each integer, such as a long seed, that JavaScript would round."""

    def integer(digits: str) -> int | str:
        return int(digits) if abs(int(digits)) < 2**53 else digits

    return json.loads(json.dumps(recipe), parse_int=integer)


def _pinned(value: Any, job: JobRecord, sharer: str | None, key: str = "") -> Any:
    """Name results by their jobs and another key's uploads as shared, so that none is mistaken."""
    if isinstance(value, dict):
        return {k: _pinned(v, job, sharer, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list):
        return [_pinned(item, job, sharer, key) for item in value]
    if not isinstance(value, str):
        return value
    if key in MODEL_KEYS:
        return job.bases.get(value, value)
    is_upload = "/".join(value.split("/")[:2]) in job.snapshots
    return shared_name(sharer, value) if sharer and is_upload else value


@router.post("/page/jobs/{job_id}/ticket")
async def issue_ticket(job_id: str, request: Request, service: ServiceDep) -> Response:
    service.model_folder(job := service.get(job_id))  # The page can show a refusal only now.
    return Json({"url": f"page/downloads/{request.app.state.tickets.issue(job.id)}"})


@router.get("/page/downloads/{ticket}")
async def redeem_ticket(ticket: str, request: Request, service: ServiceDep) -> Response:
    return model_archive(request.app.state.tickets.redeem(ticket), service)
