"""NeMo Customizer's API, with the parts of its entity store and data store that jobs need."""

from typing import Any

from fastapi import APIRouter

from burnish.server.http import ApiSpec
from burnish.server.nemo import configs, entities, jobs, models
from burnish.utils.http_error import HTTPError

_SECTIONS = ("customization", "datasets", "datastore", "namespaces", "projects")


def _error(error: HTTPError) -> dict[str, Any]:
    return {"detail": error.problems or error.message}


_router = APIRouter(prefix="/v1", tags=["nemo"])
for _part in (jobs, configs, entities, models):
    _router.include_router(_part.router)

API = ApiSpec(_router, tuple(f"/v1/{section}" for section in _SECTIONS), _error)
