"""JSON over HTTP, with errors that a `CallExecutor` understands and that hold no secrets."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from burnish.utils.calls.failures import CallError, CallTimeout
from burnish.utils.calls.retry import is_retryable_status
from burnish.utils.secrets import redact

_TOO_MANY_REQUESTS = 429
_OVER_QUOTA = (_TOO_MANY_REQUESTS, 503, 529)
_QUOTED_CHARACTERS = 200


def http_client(timeout: float, key: str | None = None, proxies: bool = True) -> httpx.Client:
    """Return a client that threads can share. Its callers limit how many requests are open."""
    headers = {"Authorization": f"Bearer {key}"} if key else None
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(timeout=timeout, limits=limits, headers=headers, trust_env=proxies)


def public_url(url: str) -> str:
    """Return the URL without the login and the query, where secrets are usually put."""
    scheme, _, rest = redact(url).partition("://")
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def post_json(client: httpx.Client, url: str, body: Any) -> Any:
    """Return the parsed reply, or raise a `CallError` whose text can follow `public_url(url)`."""
    return _request(client, "POST", url, body)


def get_json(client: httpx.Client, url: str) -> Any:
    return _request(client, "GET", url, None)


async def send(client: httpx.AsyncClient, method: str, url: str, body: Any = None) -> Any:
    """Return the parsed reply as `post_json` does, or None if it does not claim to be JSON."""
    with _as_call_errors(url, client.timeout):
        reply = await client.request(method, url, json=body)
    _check_status(reply, url)
    return _parsed(reply, url) if "json" in reply.headers.get("content-type", "") else None


def retry_after(reply: httpx.Response) -> float | None:
    """Return the seconds that the reply asks for. Azure and OpenAI also give milliseconds."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(reply.headers["retry-after-ms"]) / 1000)
    value = reply.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def rate_limit_delay(error: BaseException) -> float | None:
    """Return the seconds to wait if the error is a rate limit, or 0 if that names no time."""
    if isinstance(error, CallError):
        status, wait = error.status, error.wait
    else:  # The errors of openai, anthropic, httpx and requests, from a user's function.
        reply: Any = getattr(error, "response", None)
        status = getattr(reply, "status_code", None)
        wait = retry_after(reply) if status in _OVER_QUOTA else None
    return wait or (0.0 if status == _TOO_MANY_REQUESTS else None)


def _request(client: httpx.Client, method: str, url: str, body: Any) -> Any:
    with _as_call_errors(url, client.timeout):
        reply = client.request(method, url, json=body)
    _check_status(reply, url)
    return _parsed(reply, url)


@contextmanager
def _as_call_errors(url: str, timeout: httpx.Timeout) -> Iterator[None]:
    try:
        yield
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise CallError("is not a valid http or https URL", retry=False) from None
    except httpx.ReadTimeout:
        raise CallTimeout(timeout.read or 0) from None
    except httpx.HTTPError as error:
        cause = _without_secrets(str(error), url) or type(error).__name__
        raise CallError(f"could not be reached: {cause}") from None


def _check_status(reply: httpx.Response, url: str) -> None:
    if not reply.is_success:
        status, text = reply.status_code, _quoted(reply, url)
        retryable = is_retryable_status(status)
        wait = retry_after(reply) if retryable else None
        asked = f" and asked for a pause of {wait:.0f} s" if wait else ""
        reason = f"answered with status {status}{asked}: {text}".removesuffix(": ")
        raise CallError(reason, retryable, status, wait)


def _parsed(reply: httpx.Response, url: str) -> Any:
    try:
        return reply.json()
    except ValueError:
        text = _quoted(reply, url)
        raise CallError(f"answered with something other than JSON: {text!r}") from None


def _quoted(reply: httpx.Response, url: str) -> str:
    key = reply.request.headers.get("Authorization", "").partition(" ")[2]
    return _without_secrets(reply.text.replace(key, "***") if key else reply.text, url)


def _without_secrets(text: str, url: str) -> str:
    """Mask and shorten a server's text, since error pages quote the request."""
    parsed = httpx.URL(url)
    for secret in filter(None, [parsed.query.decode(), parsed.password]):
        text = text.replace(secret, "***")
    for value in (value for value in parsed.params.values() if len(value) >= 6):
        text = text.replace(value, "***")
    return " ".join(redact(text).split())[:_QUOTED_CHARACTERS].rstrip(".")
