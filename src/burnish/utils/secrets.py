"""Keep secrets from environment variables and URLs out of everything that is written."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote

from burnish.utils.errors import BurnishError, InputError

SECRETS_VARIABLE = "BURNISH_SECRET_VARIABLES"
"""The environment variable that lists the variables to mask, so that child processes inherit it."""

_PLACEHOLDER = re.compile(r"\$\{env\.(\w+)\}")
_CREDENTIAL_NAME = re.compile(
    r"(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)"
    r"|(KEYS|SECRETS|PASSWORDS|PASSPHRASE|_PWD|AUTH|AUTHORIZATION|BEARER|COOKIES?|CREDS)$"
    r"|(^|_)(PAT|PASS|JWT|DSN|WEBHOOK)$",
    re.IGNORECASE,
)
# A long run of letters and digits, unless it is a Git commit.
_RANDOM = re.compile(
    r"(?<![^\W_])(?![0-9a-f]{40}\b)(?=[^\W_]*[a-z])(?=[^\W_]*\d)[^\W_]{20,}", re.I | re.ASCII
)
# These settings name a model, a file, a column, a run or a grader, unless they hold a URL.
_NAMING_KEY = re.compile(
    r"output|recipe|model\.(name|revision|tokenizer|lora\.targets)|method\.(teacher|critic\.model)"
    r"|data\.(train|eval|test)(\.(path|split|subset|revision))?|data(\.\w+)?\.columns\.\w+"
    r"|reward(\.(source|name|model))?"
    r"|environment(\.(name|tools))?|agent(\.run)?|eval\.(tasks|best)|tracking\.(name|project|dataset)"
    # These are a Customizer job's.
    r"|name|namespace|project|output_model|(config|dataset)(\.(name|namespace|files_url))?"
    r"|hyperparameters\.[\w.]*(_type|optimizer|teacher|target_modules|environment\.name)"
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_URL_TOKEN = re.compile(r"([?&][\w-]*(?:token|key|secret|signature|sig)=)(?!\$\{)[^&\s]+", re.I)
# A sample's URL is usually made up, and often in JSON or code, so less is taken for a secret.
_SAMPLE_URL_SECRET = re.compile(
    r"(://)[\w.%~+-]*:[^\s/@\"<>\\]+(?=@)"
    r"|([?&][\w-]*(?:token|key|secret|signature|sig)=)(?=[\w%.~+/-]*\d)[\w%.~+/=-]{12,}",
    re.IGNORECASE | re.ASCII,
)
_WORD_OR_NUMBER = re.compile(r"[A-Za-z]{1,15}|\d+")
# Scripts export such settings as LABEL_KEY=answer, EOS_TOKEN=<|im_end|> and MAX_TOKEN_LEN=131072.
_SETTING = re.compile(
    r"(?!\w*(API|ACCESS|AUTH|SECRET|PASS))\w*(KEY|TOKEN)\w*=([a-z_]{1,15}|\d{1,7}|<.+>)"
)
# Replacing every "1" or "true" would garble the text and hide nothing.
_SHORTEST_SECRET, _SHORTEST_PART = 6, 8


def redact(value: Any) -> Any:
    """Put `${env.NAME}` back wherever a secret variable's value stands, and mask URL logins."""
    credentials = _credentials()
    in_names, elsewhere = _masker(credentials), _masker(credentials | _listed_values())

    def hide(text: str, key: str) -> str:
        return _mask_urls(in_names(text) if _is_name(text, key) else elsewhere(text))

    return _map_strings(value, hide)


def redact_samples(value: Any) -> Any:
    """Mask the secrets in a model's or a dataset's text, and keep what only resembles one."""
    secrets = {k: v for k, v in _credentials().items() if not _SETTING.fullmatch(f"{k}={v}")}
    mask = _masker(secrets | _listed_values(), whole_words=True)
    return _map_strings(value, lambda text, _: _SAMPLE_URL_SECRET.sub(r"\1\2***", mask(text)))


def unredact(stored: Any, changed: Collection[str] = ()) -> Any:
    """Undo `redact` for the variables that are set, but keep URL logins masked.

    The result is for comparing. The values of the `changed` variables are marked, so they differ.
    """

    def value_of(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        return os.environ.get(name, placeholder[0]) + ("~earlier" if name in changed else "")

    return _map_strings(stored, lambda text, _: _mask_urls(_PLACEHOLDER.sub(value_of, text)))


def masked_variables(stored: Any) -> list[str]:
    """Return the names of the variables that `redact` put back."""
    return sorted({*_PLACEHOLDER.findall(repr(stored))})


def refuse_credentials(stored: Any) -> None:
    """Raise if a file, which someone else may have written, would read a credential or a login."""
    for name in re.findall(r"\$\{env\.(\w+)", repr(stored)):
        value = os.environ.get(name, "")
        if _is_credential(name, value) or _mask_urls(value) != value:
            raise InputError(f"{name} may hold a credential, so it is not filled in.")


def env_var_checksums(stored: Any) -> dict[str, str]:
    """Return two bytes for each masked value: enough to notice a change, not to confirm a guess.

    Credentials have none, since they may be renewed during a run.
    """
    values = {name: os.environ[name] for name in masked_variables(stored) if name in os.environ}
    return {
        name: hashlib.blake2b(os.fsencode(_mask_urls(value)), digest_size=2).hexdigest()
        for name, value in values.items()
        if not _is_credential(name, value)
    }


@contextmanager
def redact_errors() -> Iterator[None]:
    """Mask the secrets in any `BurnishError` that leaves the block."""
    try:
        yield
    except BurnishError as error:
        error.args = (redact(str(error)),)
        if notes := getattr(error, "__notes__", None):
            error.__notes__ = redact(notes)
        raise


def mark_secret(variables: Collection[str], text: str, key: str) -> None:
    """Make `redact` mask these variables, unless the `text` that they gave `key` is only a name."""
    if variables and not _is_name(text, key):
        os.environ[SECRETS_VARIABLE] = ",".join(sorted({*_listed(), *variables}))


def bearer_key(section: str, variable: str | None, default: str | None = None) -> str | None:
    """Return the key in the variable that `api_key_env` names, or else any that is in `default`."""
    key = os.environ.get(variable or default or "", "").strip()
    if variable and not key:
        raise InputError(f"{section}: api_key_env names {variable}, which is not set. Set it.")
    if not (key.isascii() and key.isprintable()):  # httpx would quote it in its complaint.
        raise InputError(f"{section}: {variable or default} holds more than a key. Set it anew.")
    if variable:
        mark_secret([variable], key, "api_key_env")
    return key or None


def _listed() -> set[str]:
    return set(re.findall(r"\w+", os.environ.get(SECRETS_VARIABLE, "")))


def _listed_values() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in _listed()}


def _credentials() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if _is_credential(name, text)}


def _is_name(text: str, key: str) -> bool:
    is_url = "://" in text.removeprefix("hf://") or "?" in text
    return bool(_NAMING_KEY.fullmatch(key)) and not is_url


def is_path(value: str) -> bool:
    parts = value.split(os.pathsep) if value.startswith(os.sep) else [value]
    return any(os.path.exists(os.path.expanduser(part)) for part in parts)


@cache
def _is_credential(name: str, value: str) -> bool:
    if name == SECRETS_VARIABLE:  # Its own name says "secret".
        return False
    return bool(_CREDENTIAL_NAME.search(name) or (_RANDOM.search(value) and not is_path(value)))


def _masker(secrets: Mapping[str, str], whole_words: bool = False) -> Callable[[str], str]:
    """Return a function that masks the values, also where they are escaped or taken from a list."""
    masks: dict[str, str] = {}
    for name, value in sorted(secrets.items(), reverse=True):
        if len(value) < _SHORTEST_SECRET:
            continue
        parts = _RANDOM.findall(value)
        if _CREDENTIAL_NAME.search(name):
            parts += re.split(r"[\s,;]+", value)
        forms = [*parts, quote(os.fsencode(value), safe=""), repr(value)[1:-1]]
        masks = {form: "***" for form in forms if len(form) >= _SHORTEST_PART} | masks
        masks[value] = f"${{env.{name}}}"
    longest_first = (
        rf"(?<![A-Za-z\d])(?<!\d\.){form}(?![A-Za-z\d])"
        if whole_words and _WORD_OR_NUMBER.fullmatch(form)
        else re.escape(form)
        for form in sorted(masks, key=len, reverse=True)
    )
    pattern = re.compile("|".join([_PLACEHOLDER.pattern, *longest_first]))
    return lambda text: pattern.sub(lambda found: masks.get(found[0], found[0]), text)


def _mask_urls(text: str) -> str:
    return _URL_TOKEN.sub(r"\1***", _URL_PASSWORD.sub("***", text))


def _map_strings(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    if isinstance(value, str):
        return change(value, key)
    if isinstance(value, dict):
        return {k: _map_strings(v, change, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_strings(item, change, key) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
