"""Users' reward functions, called as TRL calls them."""

import asyncio
import copy
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import xxhash

from burnish.data import Problem
from burnish.errors import InputError, did_you_mean
from burnish.recipe.fields import function_name
from burnish.rewards.protocol import Attempt, Context

_SIGNATURE = "def reward(prompts, completions, **columns) -> list[float | None]"


class FunctionReward:
    def __init__(self, function: Callable[..., Any], label: str, fingerprint: str) -> None:
        self.name, self.fingerprint = function_name(function), fingerprint
        self._function, self._label = function, label
        self._parameters = inspect.signature(function).parameters
        # One loop for all calls, since async clients stay bound to the loop they first ran on.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._columns: dict[str, None] = {}

    def check(self, problems: Sequence[Problem]) -> None:
        # Every call gets every column, also when no row of its batch has some of them.
        self._columns |= dict.fromkeys(str(name) for problem in problems for name in problem.row)
        offered = self._arguments([Attempt(problems[0], (), "")], Context())
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not variadic and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f"reward: {self._label} needs {name!r}, which is not a column of the data. "
                    f"It can have: {', '.join(offered)}. The form is: {_SIGNATURE}"
                )

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[float | None]:
        arguments = self._arguments(attempts, context)
        if all(p.kind != p.VAR_KEYWORD for p in self._parameters.values()):
            arguments = {name: arguments[name] for name in self._parameters if name in arguments}
        with _users_code(self._label):
            scores = self._function(**arguments)
            if inspect.isawaitable(scores):
                self._loop = self._loop or asyncio.new_event_loop()
                with ThreadPoolExecutor(1) as thread:  # A notebook's thread already runs a loop.
                    scores = thread.submit(self._loop.run_until_complete, scores).result()
        return self._as_numbers(scores, len(attempts))

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None

    def _arguments(self, attempts: Sequence[Attempt], context: Context) -> dict[str, Any]:
        problems = [attempt.problem for attempt in attempts]
        columns = {name: [p.row.get(name) for p in problems] for name in self._columns}
        if any(problem.answer is not None for problem in problems):
            columns.setdefault("answer", [problem.answer for problem in problems])
        columns.pop("prompt", None)
        # Copies, so that a function that edits its arguments cannot alter later epochs.
        return copy.deepcopy(columns | {"prompts": [problem.prompt for problem in problems]}) | {
            "completions": [_completion(attempt) for attempt in attempts],
            "completion_ids": [list(attempt.tokens) for attempt in attempts],
            "trainer_state": SimpleNamespace(
                global_step=context.steps_done, max_steps=context.steps
            ),
            "log_metric": lambda name, value: context.metrics[name].append(float(value)),
            "log_extra": lambda name, values: context.extras.update({name: list(values)}),
        }

    def _as_numbers(self, scores: Any, count: int) -> list[float | None]:
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != count:
            got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:80]
            raise InputError(
                f"reward: {self._label} must return a list with one score for each of its "
                f"{count} completions, but returned {got}."
            )
        return [None if score is None else self._as_number(score) for score in scores]

    def _as_number(self, score: Any) -> float:
        try:
            if not isinstance(score, str | bytes | Mapping):
                return float(score)
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(
            f"reward: {self._label} returned {score!r:.80} as a score. Return numbers or None."
        )


def _completion(attempt: Attempt) -> Any:
    if isinstance(attempt.problem.prompt, str):
        return attempt.text
    return [{"role": "assistant", "content": attempt.text}]


def from_callable(function: Callable[..., Any]) -> FunctionReward:
    inner = getattr(function, "func", function)
    try:
        code = inspect.getsource(inner if inspect.isroutine(inner) else type(inner))
    except (OSError, TypeError):  # Typed at a prompt, so there is no text to compare.
        code = ""
    return FunctionReward(
        function, function_name(function), xxhash.xxh3_128_hexdigest(code.encode())
    )


def from_file(name: str, function: str) -> FunctionReward:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"reward: there is no file {name}. Paths start from {Path.cwd()}.")
    code = path.read_bytes()
    fingerprint = xxhash.xxh3_128_hexdigest(code)
    module = ModuleType(f"burnish_reward_{fingerprint}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For the file's neighbours.
    with _users_code(name):
        # The very bytes that were fingerprinted run, never a stale cached copy.
        exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    found = {key: value for key, value in vars(module).items() if callable(value)}
    if function not in found:
        hint = did_you_mean(function, found) if found else f"Add one: {_SIGNATURE}"
        raise InputError(f"reward: {name} has no function {function!r}. {hint}")
    return FunctionReward(found[function], f"{name}:{function}", fingerprint)


@contextmanager
def _users_code(label: str) -> Iterator[None]:
    """Say where in the user's code an exception arose, in place of a traceback through ours."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not _is_library(frame.filename)]
        where = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise InputError(
            f"reward: {label} raised {type(error).__name__}{where}: {error}"
        ) from error


def _is_library(file: str) -> bool:
    return file == __file__ or file.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib"))
