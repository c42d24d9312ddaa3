"""The error with which a server refuses a request."""

from collections.abc import Mapping, Sequence
from typing import Any

_RETRY_SECONDS = 5


class HTTPError(Exception):
    """Each API gives it the shape that its clients expect."""

    def __init__(
        self, status: int, message: str, problems: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        """`problems` are a body's wrong fields, each with `loc`, `msg` and `type`."""
        super().__init__(message)
        self.status, self.message, self.problems = status, message, list(problems)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        if self.status == 409:  # Generated SDKs take a conflict for a passing one.
            return {"x-should-retry": "false"}
        return {"retry-after": str(_RETRY_SECONDS)} if self.status in (429, 503) else {}
