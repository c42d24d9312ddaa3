"""Run a user's function or command for one episode, and read its result."""

import ast
import asyncio
import inspect
import json
import math
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.request import getproxies

import psutil
import xxhash

from burnish.utils import user_code
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.calls.threads import on_new_thread
from burnish.utils.checksums import hash_file
from burnish.utils.errors import InputError
from burnish.utils.process_tree import kill_process_tree
from burnish.utils.secrets import redact

ProgramSpec = str | Callable[..., Any] | Sequence[str]
"""A function, or the words of a command."""

_TAIL_BYTES, _SHOWN_LINES = 2**20, 20
_SCRIPT_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar"}


@dataclass(frozen=True)
class Outcome:
    """At most one of the first three is set."""

    rewards: dict[str, float] | None = None
    answer: str | None = None
    failure: str | None = None
    details: str = ""
    """The failure's traceback, or the end of a command's standard error."""


class Program:
    def __init__(self, spec: ProgramSpec) -> None:
        _bypass_proxies()
        if isinstance(spec, str) or callable(spec):
            code = user_code.load(spec, "agent")
            _check_signature(code)
            self.label, self.fingerprint, self.close = code.label, code.fingerprint, code.close
            self._run = partial(_call_function, code.function)
        else:
            if not shutil.which(spec[0]):
                raise InputError(
                    f"agent.command: there is no program {spec[0]!r}. Give one word in each item, "
                    "like [node, agent.js]."
                )
            self.label, self.fingerprint = redact(" ".join(spec)), _hash_scripts(spec)
            self._run, self.close = partial(_run_command, spec), lambda: None

    async def run(self, row: dict[str, Any], base_url: str, api_key: str) -> Outcome:
        try:
            return await self._run(row, base_url, api_key)
        except CallError as error:
            return Outcome(failure=str(error))
        except BaseException as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            return Outcome(None, None, CallFailure(error).reason, user_code.format_traceback(error))


async def _call_function(function: Callable[..., Any], *arguments: Any) -> Outcome:
    """All async episodes share one loop, since a client stays bound to its first."""
    if inspect.iscoroutinefunction(function):
        result = function(*arguments)
    else:
        result = await asyncio.wrap_future(on_new_thread(partial(function, *arguments)))
    if isinstance(result, CallFailure):
        raise result.error
    return _outcome(await result if inspect.isawaitable(result) else result)


async def _run_command(
    command: Sequence[str], row: dict[str, Any], base_url: str, api_key: str
) -> Outcome:
    """Its streams are files, since a child that it leaves behind would hold a pipe open."""
    variables = {"OPENAI_BASE_URL": base_url, "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1")}
    variables |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), api_key)
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write(f"{json.dumps(row, default=str)}\n".encode())
        stdin.seek(0)
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            status = await process.wait()
        finally:
            await asyncio.to_thread(_kill_what_is_left, process.pid)
        printed, complaints = _last_lines(stdout), _last_lines(stderr)
    if status:
        how = f"ended with status {status}" if status > 0 else f"got {signal.Signals(-status).name}"
        failure = ": ".join([how, *(line.strip()[:300] for line in complaints[-1:])])
        return Outcome(failure=redact(failure), details=redact("\n".join(complaints)))
    return _outcome(_parse(printed[-1].strip()) if printed else None)


def _kill_what_is_left(leader: int) -> None:
    with suppress(psutil.Error):
        kill_process_tree(psutil.Process(leader))
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _last_lines(stream: IO[bytes]) -> list[str]:
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
    lines = stream.read().decode(errors="replace").split("\n")
    return [line for line in lines if line.strip()][-_SHOWN_LINES:]


def _parse(line: str) -> Any:
    """Read a result as JSON, or as Python's `print` writes it. Any other line is an answer."""
    for read in (json.loads, float, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(result := read(line), Real | dict | str | None):
                return result
    return line


def _outcome(result: Any) -> Outcome:
    if result is None or isinstance(result, str):
        return Outcome(answer=result and str(result))
    named = result if isinstance(result, Mapping) else {"agent": result}
    numbers = {str(name): _number(value) for name, value in named.items() if value is not None}
    if not numbers or None in numbers.values():
        raise CallError(
            f"gave {result!r:.80}, which is not a finite number, a dict of such, or text"
        )
    return Outcome({name: number or 0.0 for name, number in numbers.items()})


def _number(value: Any) -> float | None:
    if isinstance(value, Real) or hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value) if math.isfinite(value) else None
    return None


def _check_signature(code: user_code.UserCode) -> None:
    try:
        inspect.signature(code.function).bind("row", "base_url", "api_key")
    except TypeError:
        raise InputError(
            f"agent: {code.label} must take (row, base_url, api_key), but takes "
            f"{inspect.signature(code.function)}."
        ) from None


def _hash_scripts(command: Sequence[str]) -> str:
    """Other files on the command line may be data that the agent itself changes."""
    digest = xxhash.xxh3_128()
    for path in map(Path, command):
        if path.suffix in _SCRIPT_SUFFIXES and os.path.isfile(path):
            hash_file(digest, path)
    return digest.hexdigest()


def _bypass_proxies() -> None:
    """SDKs would send a loopback request, with its row, to the proxy in HTTP_PROXY."""
    proxies = getproxies()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*" and "127.0.0.1" not in exempt.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},127.0.0.1".lstrip(",")
