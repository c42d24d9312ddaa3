"""Read the JSON body of a request."""

import json
import math
from typing import Any

from burnish.utils.http_error import HTTPError

MAX_DEPTH = 32
_MAX_FIELDS = 1000  # Each unknown one costs a search for what was meant, and may be stored.


def parse_json(body: bytes) -> Any:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPError(400, f"The body is not valid JSON: {error}.") from None
    check_json(value)
    return value


def check_json(value: Any, depth: int = 0) -> None:
    """Refuse what Python's parsers let through, but could not be stored or sent back."""
    if depth > MAX_DEPTH:
        raise HTTPError(400, f"The body is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise HTTPError(400, "The body has a key that is not text.")
    if isinstance(value, dict) and len(value) > _MAX_FIELDS:
        raise HTTPError(400, f"The body has an object with more than {_MAX_FIELDS:,} keys.")
    if isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_json(item, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise HTTPError(400, "The body holds NaN or an infinity, which JSON does not have.")
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise HTTPError(400, "The body holds half of a UTF-16 surrogate pair.") from None
