"""Load a user's function or class, from `file.py:name` or as it is given from Python."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from burnish.utils.errors import InputError, did_you_mean
from burnish.utils.secrets import redact
from burnish.utils.user_code import fingerprints, imports
from burnish.utils.user_code.imports import is_library

MODULE_PREFIX = "burnish_user_"

LoadedFiles = dict[Path, tuple[ModuleType, str]]
"""Each file's module and fingerprint."""

_loaded_as: dict[str, str] = {}
"""The fingerprint that a callable had when it was loaded, by the one that it had after use."""

_MAX_FRAMES = 12


@dataclass(frozen=True)
class UserCode:
    function: Callable[..., Any]
    name: str
    label: str
    """How messages refer to it."""
    fingerprint: str
    """It changes when the code does, or anything of the user's that it relies on."""

    def close(self) -> None:
        """Record the callable's state after use, since filling a cache or the like is no edit."""
        if not is_file_spec(self.label):
            _loaded_as[fingerprints.of_callable(self.function)] = self.fingerprint


def function_name(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def is_file_spec(spec: str) -> bool:
    path, _, name = spec.rpartition(":")
    return path.endswith(".py") and bool(name)


def load(spec: str | Callable[..., Any], key: str, files: LoadedFiles | None = None) -> UserCode:
    """Load `file.py:name`, or wrap a callable given from Python. `key` is its recipe key.

    A file that is in `files` is not run again, so that its functions share its globals.
    """
    imports.forget_if_edited()
    if not isinstance(spec, str):
        name, fingerprint = function_name(spec), fingerprints.of_callable(spec)
        return UserCode(spec, name, name, _loaded_as.get(fingerprint, fingerprint))
    if not is_file_spec(spec):
        raise InputError(f"{key}: {spec!r} names no code. Write it as file.py:name.")
    file, _, name = spec.rpartition(":")
    files, path = {} if files is None else files, Path(file).expanduser().resolve()
    module, fingerprint = files[path] = files.get(path) or _run_file(path, file, key)
    found = {name: value for name, value in vars(module).items() if callable(value)}
    if name not in found:
        hint = did_you_mean(name, found) if found else "It defines none."
        raise InputError(f"{key}: {file} has no function {name!r}. {hint}")
    return UserCode(found[name], function_name(found[name]), spec, fingerprint)


@contextmanager
def temporary_imports() -> Iterator[None]:
    """Forget the files that the block loads, and their neighbors, when it ends."""
    known, search_path = set(sys.modules), set(sys.path)
    try:
        yield
    finally:
        loaded = [name for name in sys.modules.keys() - known if name.startswith(MODULE_PREFIX)]
        folders = {str(Path(str(sys.modules.pop(name).__file__)).parent) for name in loaded}
        sys.path[:] = [entry for entry in sys.path if entry not in folders - search_path]
        imports.forget()


def _run_file(path: Path, file: str, key: str) -> tuple[ModuleType, str]:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {file}. Paths start from {Path.cwd()}.")
    identity = bytes(path) + imports.read_source(str(path))
    module = ModuleType(MODULE_PREFIX + xxhash.xxh3_128_hexdigest(identity))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # The recipe's relative paths are still to be read, whichever folder the file moves to.
    with wrap_user_errors(key, file), chdir(Path.cwd()):
        imports.run_file(module, path)
    return module, fingerprints.of_file(module, path)


@contextmanager
def wrap_user_errors(key: str, label: str) -> Iterator[None]:
    """Say where in the user's code an exception arose, in place of a traceback through ours."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {label} {describe_exception(error)}") from error


def describe_exception(error: BaseException) -> str:
    """Return a phrase such as "raised KeyError at rewards.py, line 3: 'answer'"."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not is_library(frame.filename)]
    where = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
    return redact(f"raised {type(error).__name__}{where}: {error}".removesuffix(": "))


def format_traceback(error: BaseException) -> str:
    """Format the frames from the user's first one onwards, without the exception's message."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [*dropwhile(lambda frame: is_library(frame.filename), frames)] or frames
    lines = traceback.format_list(user_frames[:_MAX_FRAMES])
    return redact("".join(["Traceback (most recent call last):\n", *lines]))
