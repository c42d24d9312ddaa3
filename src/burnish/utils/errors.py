"""Failures that Burnish can explain. Each carries the command line's exit status."""

import errno
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

_MAX_NAMES, _MAX_NAME_LENGTH = 40, 80
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BurnishError(Exception):
    """A failure whose message is the whole story, so it is shown without a traceback."""

    exit_status = 1


class InputError(BurnishError):
    """The recipe, data, model or reward is wrong. The message names the place and the fix."""

    exit_status = 2


class TrainingError(BurnishError):
    """The run cannot go on. Its checkpoints are intact."""


class Interrupted(BurnishError):
    """A signal stopped the run. Training the same recipe again resumes it."""

    exit_status = 75


class ServiceUnavailable(TrainingError):
    """A scorer, a server or an environment keeps failing. Once it works, the run can resume."""


class RankFailure(TrainingError):
    """One of a run's processes has died or failed, so the others cannot go on, nor save."""


class RankLost(RankFailure):
    """A process, its device or its link is gone. Unlike an error, that need not happen again."""


class NonFiniteError(TrainingError):
    """The model produced an infinity or a NaN."""


class WriteError(TrainingError):
    """The run folder could not be written to."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or lists them all if none is near."""
    known = sorted(choices)
    swapped = [choice for choice in known if sorted(choice) == sorted(word)]
    if nearest := get_close_matches(word, swapped, n=1) or get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {join_names(known)}."


def join_names(names: Iterable[object]) -> str:
    """Join names for a message, which stays short however many and long they are."""
    texts = [str(name) for name in names]
    shown = [
        text if len(text) <= _MAX_NAME_LENGTH else text[:_MAX_NAME_LENGTH] + "..."
        for text in texts[:_MAX_NAMES]
    ]
    rest = len(texts) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def first_line(error: BaseException) -> str:
    """Return another library's message, cut to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_extra(package: str, extra: str, key: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{key}: this needs {package}. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Name the extra's own requirements, since no package index serves Burnish itself."""
    from importlib.metadata import requires  # It is slow to import, and rarely needed.

    entries = (entry.partition(";") for entry in requires("burnish") or ())
    wanted = [name.strip() for name, _, when in entries if re.search(f"['\"]{extra}['\"]", when)]
    if find_spec("pip") is None:  # The environments that uv makes have none.
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])


def check_format(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise InputError(f"{path} was written by a newer Burnish. Upgrade to open it.")


@contextmanager
def rewrite_error(change: Callable[[str], str]) -> Iterator[None]:
    """Reword a block's `InputError`, since the block cannot know what the user calls its input."""
    try:
        yield
    except InputError as error:
        raise InputError(change(str(error))) from None


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read one of the user's files into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write into a `WriteError` that says what to do."""
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:
        # safetensors and tokenizers report a full disk in types of their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        cause = getattr(error, "strerror", None) or first_line(error)
        is_full = any(os.strerror(number) in cause for number in _OUT_OF_SPACE)
        remedy = "Free some disk space" if is_full else "Make sure that it can be written"
        raise WriteError(
            f"Could not write {path}: {cause}. Earlier checkpoints are intact. {remedy}, then run "
            "the same command again."
        ) from error
