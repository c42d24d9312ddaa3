"""Environment variables go into a recipe, and secrets stay out of everything written."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from burnish.errors import BurnishError, InputError
from burnish.recipe.data import ROLES, is_mix

_REFERENCE = re.compile(r"\$\{env\.(?P<name>\w+)(?::(?P<operator>[=+])(?P<word>[^}]*))?\}")
_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_URL_TOKEN = re.compile(r"([?&][\w-]*(?:token|key|secret|signature|sig)=)(?!\$\{)[^&\s]+", re.I)
# Replacing every "1" or "true" would garble the text and hide nothing.
_SHORTEST_SECRET = 6


def substitute(settings: Any) -> Any:
    """Expand `${env.X}`, `${env.X:=default}` and `${env.X:+value}` in every string."""
    return _map_strings(settings, _expand)


def redact(value: Any) -> Any:
    """Put `${env.NAME}` back wherever a secret variable's value stands, and mask URL logins."""
    secrets = [
        (secret, name)
        for name, secret in os.environ.items()
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET
    ]
    secrets.sort(key=lambda pair: (-len(pair[0]), pair[1]))

    def hide(text: str, key: str) -> str:
        for secret, name in secrets:
            text = text.replace(secret, f"${{env.{name}}}")
        return _URL_TOKEN.sub(r"\1***", _URL_PASSWORD.sub("***", text))

    return _map_strings(value, hide)


@contextmanager
def without_secrets() -> Iterator[None]:
    try:
        yield
    except BurnishError as error:
        error.args = (redact(str(error)),)
        raise


def _expand(text: str, key: str) -> str | None:
    def value_of(reference: re.Match[str]) -> str:
        name, operator, word = reference.group("name", "operator", "word")
        value = os.environ.get(name)
        if operator == "=":
            return value or word
        if operator == "+":
            return word if value else ""
        if value is None:
            raise InputError(
                f"{key}: the environment variable {name} is not set. "
                f"Set it, or give a default with ${{env.{name}:=default}}."
            )
        return value

    if "${env." in _REFERENCE.sub("", text):
        raise InputError(f"{key}: write ${{env.X}}, ${{env.X:=default}} or ${{env.X:+value}}.")
    expanded = _REFERENCE.sub(value_of, text)
    return None if text and not expanded else expanded


def _map_strings(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    if isinstance(value, str):
        return change(value, key)
    if isinstance(value, dict):
        return {k: _map_strings(v, change, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    # Rows given from Python are data, and data is never expanded.
    if isinstance(value, list) and (key.removeprefix("data.") not in ROLES or is_mix(value)):
        return [_map_strings(item, change, key) for item in value]
    return value
