"""The routes that list, download and delete a key's training runs and checkpoints."""

import hmac
import secrets
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import FileResponse, Response

from burnish.server.entities import Entity
from burnish.server.http import Json, ServiceDep
from burnish.server.routes import Limit, Offset, tar_response
from burnish.server.service import Service
from burnish.server.tinker import schemas
from burnish.server.tinker.checkpoints import SCHEME, TYPES, path_of
from burnish.utils.http_error import HTTPError

DOWNLOADS = r"/api/v1/tinker_downloads/[\w-]+/[\w.-]+"
LINK_SECONDS = 3600
_ARCHIVE = "adapter.tar"
_CHECKPOINT = "/training_runs/{run}/checkpoints/{kind}/{name}"
_SIGNING_KEY = secrets.token_bytes()

router = APIRouter()


@router.get("/training_runs")
def list_runs(
    service: ServiceDep, limit: Limit = 20, offset: Offset = 0, project_id: str | None = None
) -> Response:
    if project_id is not None:
        raise HTTPError(400, "project_id: this server keeps no projects. List all of the runs.")
    runs, checkpoints = service.checkpoints.runs(), service.checkpoints.all()
    shown = [_run(service, run, checkpoints) for run in runs[offset:][:limit]]
    return Json({"training_runs": shown, "cursor": _cursor(offset, limit, runs)})


@router.get("/training_runs/{run}")
def get_run(run: str, service: ServiceDep) -> Response:
    return Json(_run(service, service.checkpoints.run(run), service.checkpoints.all()))


@router.get("/training_runs/{run}/checkpoints")
def checkpoints_of_run(run: str, service: ServiceDep) -> Response:
    name = service.checkpoints.run(run).name
    found = [_checkpoint(each) for each in service.checkpoints.all() if each.namespace == name]
    return Json({"checkpoints": found})


@router.get("/checkpoints")
def list_checkpoints(service: ServiceDep, limit: Limit = 100, offset: Offset = 0) -> Response:
    found = service.checkpoints.all()
    shown = [*map(_checkpoint, found[offset:][:limit])]
    return Json({"checkpoints": shown, "cursor": _cursor(offset, limit, found)})


@router.post("/weights_info")
def weights_info(body: schemas.OfPath, service: ServiceDep) -> Response:
    run = service.checkpoints.run(service.checkpoints.get(body.tinker_path).namespace).body
    trained = {name: value for name, value in run["lora"].items() if name.startswith("train_")}
    lora = {"is_lora": True, "lora_rank": run["lora"]["rank"]}
    return Json({"base_model": run["base_model"], **lora, **trained})


@router.delete(_CHECKPOINT)
def delete_checkpoint(run: str, kind: str, name: str, service: ServiceDep) -> Response:
    service.checkpoints.delete(service.checkpoints.get(f"{SCHEME}{run}/{kind}/{name}"))
    return Response(status_code=204)


@router.put(_CHECKPOINT + "/ttl")
def set_lifetime(
    run: str, kind: str, name: str, body: schemas.NewLifetime, service: ServiceDep
) -> Response:
    checkpoint = service.checkpoints.get(f"{SCHEME}{run}/{kind}/{name}")
    service.checkpoints.set_lifetime(checkpoint, body.ttl_seconds)
    return Response(status_code=204)


@router.get(_CHECKPOINT + "/external_weights_urls")
def download_links(
    run: str, kind: str, name: str, request: Request, service: ServiceDep
) -> Response:
    """Return links that need no key, to each file of the PEFT adapter and to an archive of all."""
    folder = service.checkpoints.folder(service.checkpoints.get(f"{SCHEME}{run}/{kind}/{name}"))
    expiry = int(time.time()) + LINK_SECONDS
    is_https = request.headers.get("x-forwarded-proto") == "https"
    site = request.base_url.replace(scheme="https") if is_https else request.base_url
    start = f"{site}api/v1/tinker_downloads/{_signed(f'{folder.name}-{expiry}')}"
    urls = {name: f"{start}/{name}" for name in _adapter_files(folder)}
    expires = datetime.fromtimestamp(expiry, UTC).isoformat()
    return Json({"urls": urls, "archive": f"{start}/{_ARCHIVE}", "expires": expires})


@router.get("/tinker_downloads/{token}/{name}", include_in_schema=False)
def download(token: str, name: str, service: ServiceDep) -> Response:
    grant = token.rpartition("-")[0]
    folder_name, _, expiry = grant.partition("-")
    is_signed = hmac.compare_digest(_signed(grant).encode(), token.encode())
    if not is_signed or int(expiry) < time.time():
        raise HTTPError(404, "This link has expired. Ask for a new one.")
    files = _adapter_files(folder := service.checkpoints.root / folder_name)
    if not files or name not in (*files, _ARCHIVE):
        raise HTTPError(404, "There is no such file. The checkpoint may have been deleted.")
    rewritten = service.redactor.rewritten_in(folder, {})
    if name == _ARCHIVE:
        return tar_response(_ARCHIVE, folder, files, rewritten)
    if name in rewritten:
        return Response(rewritten[name], media_type="application/octet-stream")
    return FileResponse(folder / name, media_type="application/octet-stream")


def _signed(grant: str) -> str:
    return f"{grant}-{hmac.new(_SIGNING_KEY, grant.encode(), 'sha256').hexdigest()}"


def _adapter_files(folder: Path) -> dict[str, int]:
    """Return the sizes of the files, without those that only training needs."""
    files = (path for path in sorted(folder.glob("*")) if path.is_file())
    return {p.name: p.stat().st_size for p in files if p.stem not in ("optimizer", "state")}


def _cursor(offset: int, limit: int, items: list[Entity]) -> dict[str, int]:
    return {"offset": offset, "limit": limit, "total_count": len(items)}


def _checkpoint(checkpoint: Entity) -> dict[str, Any]:
    return {
        "checkpoint_id": checkpoint.name,
        "checkpoint_type": TYPES[checkpoint.name.partition("/")[0]],
        "tinker_path": path_of(checkpoint),
        **{name: value for name, value in checkpoint.body.items() if name != "folder"},
    }


def _run(service: Service, run: Entity, checkpoints: list[Entity]) -> dict[str, Any]:
    own = [_checkpoint(each) for each in checkpoints if each.namespace == run.name]
    newest = {each["checkpoint_type"]: each for each in reversed(own)}
    return {
        "training_run_id": run.name,
        "base_model": run.body["base_model"],
        "model_owner": service.key or "",
        "is_lora": True,
        "lora_rank": run.body["lora"]["rank"],
        "last_request_time": own[0]["time"] if own else run.created_at,
        "last_checkpoint": newest.get("training"),
        "last_sampler_checkpoint": newest.get("sampler"),
        "user_metadata": run.body["user_metadata"],
    }
