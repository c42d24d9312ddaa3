"""Errors in OpenAI's shape."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from burnish.utils.errors import did_you_mean
from burnish.utils.http_error import HTTPError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# pydantic puts a content part's type into its path.
_PART_TYPE = re.compile(r"(?<=\])\.(text|image_url)(?=\.)")


class ChatError(HTTPError):
    """An error with what OpenAI's format adds: the field at fault, and a code."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


def field_error(
    steps: Sequence[int | str], problem: Mapping[str, Any], known: Iterable[str] = ()
) -> ChatError:
    """Word one of pydantic's errors. `steps` lead to the field, and `known` are the body's own."""
    if not steps or problem["type"] == "json_invalid":
        return ChatError("The body must be a JSON object, sent as Content-Type: application/json.")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    param = _PART_TYPE.sub("", path.removeprefix("."))
    if problem["type"] != "extra_forbidden":
        return ChatError(f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param)
    advice = did_you_mean(param, known) if len(steps) == 1 else "Remove it."
    return ChatError(f"{param} is not supported. {advice}", param, "unsupported_parameter")


def error_body(error: ChatError) -> dict[str, Any]:
    default = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": error.message, "param": error.param, "code": error.code}
    return {"error": fields | {"type": _ERROR_TYPES.get(error.status, default)}}
