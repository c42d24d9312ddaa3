"""The web application: every API's routes, behind one security middleware."""

import errno
import sqlite3
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from burnish.server import llama_stack, nemo, routes
from burnish.server.chat import routes as chat
from burnish.server.http import ApiSpec, error_response
from burnish.server.middleware import SecurityMiddleware
from burnish.server.nemo import hub
from burnish.server.service import Service
from burnish.server.tinker import routes as tinker
from burnish.server.ui import routes as ui
from burnish.utils.errors import InputError
from burnish.utils.http_error import HTTPError

APIS: list[ApiSpec] = [
    nemo.API,  # Routes are tried in order, and its clients poll most.
    routes.API,
    tinker.API,
    chat.API,
    ui.API,
    hub.API,
    llama_stack.API,
]

_EXPECTED = (HTTPError, InputError, RequestValidationError, HTTPException, ClientDisconnect)


def create_app(service: Service) -> FastAPI:
    # FastAPI's own pages would load their scripts from another site.
    app = FastAPI(title="Burnish", version=version("burnish"), docs_url=None, redoc_url=None)
    app.state.service = service
    for api in APIS:
        app.include_router(api.router)
    for kind in (*_EXPECTED, Exception):  # After the last, the server still logs the traceback.
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(SecurityMiddleware, settings=service.settings, apis=APIS)
    return app


async def _handle_error(request: Request, exception: Exception) -> Response:
    error = _as_http_error(exception)
    error.message = request.app.state.service.redactor.hide(error.message)
    response = error_response(APIS, request.scope["path"], error)
    if isinstance(exception, HTTPException):
        response.headers.update(exception.headers or {})
    return response


def _as_http_error(error: Exception) -> HTTPError:
    match error:
        case HTTPError():
            return error
        case InputError():
            return HTTPError(422, str(error))
        case RequestValidationError():
            # Their inputs are left out, since they may hold a secret, or bytes that JSON cannot.
            problems = [{key: p[key] for key in ("loc", "msg", "type")} for p in error.errors()]
            lines = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}." for p in problems)
            return HTTPError(422, " ".join(lines), problems)
        case HTTPException():
            return HTTPError(error.status_code, str(error.detail))
        case ClientDisconnect():
            return HTTPError(400, "The body was cut short.")
        case OSError(errno=errno.ENOSPC) | sqlite3.Error(sqlite_errorname="SQLITE_FULL"):
            return HTTPError(507, "The server's disk is full.")
    return HTTPError(500, "The server failed. Its log has the cause.")
