"""What the routes of every API share."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from burnish.server.jobs import JobRecord, Submission
from burnish.server.service import Service
from burnish.utils.http_error import HTTPError
from burnish.utils.json_body import check_json, parse_json

_MAX_KEY_LENGTH = 255


class Json(JSONResponse):
    """A response that skips FastAPI's encoder, which is most of a list's cost."""

    def render(self, content: Any) -> bytes:
        try:
            return to_json(content, inf_nan_mode="null")
        except ValueError:  # Half a surrogate pair in a user's text can only be sent escaped.
            return json.dumps(content, allow_nan=False).encode()


def _detail(error: HTTPError) -> dict[str, Any]:
    return {"detail": error.message}


@dataclass(frozen=True)
class ApiSpec:
    router: APIRouter
    prefixes: tuple[str, ...] = ()
    """Errors on paths that begin with one of these take this API's shape."""
    error: Callable[[HTTPError], Any] = _detail
    """It returns the body of an error, or a whole response."""
    uploads: str | None = None
    """This pattern matches the whole paths whose bodies may be as large as an upload."""
    public: str | None = None
    """This pattern matches the whole paths that need no key."""


def error_response(apis: list[ApiSpec], path: str, error: HTTPError) -> Response:
    shape = next((api.error for api in apis if path.startswith(api.prefixes)), _detail)
    body = shape(error)
    response = body if isinstance(body, Response) else Json(body, error.status)
    response.headers.update(error.headers)
    return response


async def _service(request: Request) -> Service:  # A plain function would cost a thread.
    return request.app.state.service.for_key(request.scope.get("owner"))


ServiceDep = Annotated[Service, Depends(_service)]
"""A route gets the service as the request's API key sees it."""


async def submit(request: Request, submission: Submission) -> JobRecord:
    """Submit a job as the caller. A request that is sent again with its key gets the same job."""
    key = request.headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise HTTPError(400, f"An Idempotency-Key has from 1 to {_MAX_KEY_LENGTH} characters.")
    check_json(vars(submission))
    service = await _service(request)
    submission = replace(submission, owner=service.key, idempotency_key=key)
    return await service.submit(submission, request.is_disconnected)


async def read_json(request: Request) -> Any:
    return parse_json(await request.body())
