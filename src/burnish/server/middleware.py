"""What every request must pass before a route sees it: its Host, Origin, key or user, and size."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burnish.server.http import ApiSpec, error_response
from burnish.server.peers import is_same_user
from burnish.server.settings import ServerSettings, is_loopback
from burnish.utils.http_error import HTTPError

_AUTHORITY = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?")
_BASE64_GROWTH = 4 / 3
_TINKER_PREFIX = "tml-"  # Its SDK sends no key that lacks this.


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings, apis: list[ApiSpec]) -> None:
        self._app, self._settings, self._apis = app, settings, apis
        self._uploads = _any_of(api.uploads for api in apis)
        self._public = _any_of(api.public for api in apis)
        self._digests = {name: _digest(key) for name, key in settings.keys.items()}
        self._allowed = {_host_of(name) or name for name in settings.allowed_hosts}
        names = {settings.host.lower(), socket.gethostname().lower()}
        self._local_names = set() if settings.is_loopback else names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, path = Headers(scope=scope), scope["path"]
        limit, too_large = self._limit(path)
        try:
            self._check_site(headers)
            if not self._public.fullmatch(path):
                scope["owner"] = await self._caller(scope, headers)
            if (length := headers.get("content-length", "")).isdecimal() and int(length) > limit:
                raise HTTPError(413, too_large)
        except HTTPError as error:
            await error_response(self._apis, path, error)(scope, receive, send)
        else:
            await self._app(scope, _limited(receive, limit, too_large), send)

    def _check_site(self, headers: Headers) -> None:
        """Refuse another site's page. It shows in Origin or, if its name points here, in Host."""
        authority = headers.get("host", "").lower()
        if not self._is_ours(_host_of(authority)):
            raise HTTPError(
                403,
                f"This server does not answer to the Host {authority!r:.200}. "
                "Its operator can add a name with --allowed-host.",
            )
        if (origin := headers.get("origin")) is not None:
            theirs = origin.lower().partition("://")[2]
            if theirs != authority and theirs not in self._allowed:
                raise HTTPError(403, f"A page from {origin!r:.200} may not use this server.")

    def _is_ours(self, host: str) -> bool:
        if is_loopback(host) or host in self._allowed or host in self._local_names:
            return True
        # Unlike a name, an address cannot be made to point here.
        return not self._settings.is_loopback and _is_address(host)

    async def _caller(self, scope: Scope, headers: Headers) -> str | None:
        """Return the name of the request's key, or None for the user of a server without keys."""
        if self._digests:
            return self._owner(headers)
        if not await is_same_user(scope["client"], scope["server"]):
            raise HTTPError(
                403,
                "This server has no API keys, so only the user who started it can use it. "
                "Its operator can let others in with --keys.",
            )
        return None

    def _owner(self, headers: Headers) -> str:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        spellings = [key.strip()]
        if not scheme and (key := headers.get("x-api-key", "")):
            scheme, spellings = "bearer", [key, key.removeprefix(_TINKER_PREFIX)]
        # Digests have one length, and all are compared, so the time tells nothing of any key.
        owners = [
            name
            for given in map(_digest, spellings)
            for name, each in self._digests.items()
            if hmac.compare_digest(given, each)
        ]
        if scheme.lower() != "bearer" or not owners:
            what = "This API key is not known" if key else "This server needs an API key"
            raise HTTPError(401, f"{what}. Send one as `Authorization: Bearer KEY`.")
        return owners[0]

    def _limit(self, path: str) -> tuple[int, str]:
        body, upload = self._settings.max_body, self._settings.max_upload
        if self._uploads.fullmatch(path):
            limit = int(upload * _BASE64_GROWTH) + min(body, upload)
            return limit, f"The upload is larger than the limit of {upload:,} bytes."
        return body, f"The body is larger than the limit of {body:,} bytes."


def _limited(receive: Receive, limit: int, too_large: str) -> Receive:
    """Enforce the limit on a body that comes in chunks, and so states no length."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:  # FastAPI turns any other exception from here into a 400.
            raise HTTPException(413, too_large)
        return message

    return counting


def _any_of(patterns: Iterable[str | None]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns if pattern) or "(?!)")


def _host_of(authority: str) -> str:
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found["six"] or found["name"]) if found else ""


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
