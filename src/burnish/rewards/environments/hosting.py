"""Run a user's environment class, one instance for each episode, and check what it returns."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from burnish import user_code
from burnish.calling import Caller, CallError, Failure
from burnish.data import Problem
from burnish.data.messages import as_message, as_messages, as_tools
from burnish.data.records import BadRow
from burnish.errors import InputError, Outage, did_you_mean
from burnish.recipe.interaction import Interaction
from burnish.rewards.environments.calculator import Calculator
from burnish.templates import Message

log = logging.getLogger(__name__)

T = TypeVar("T")

_BUNDLED = {"calculator": Calculator}
_METHODS = {"reset": ("messages", "row", "seed"), "step": ("reply",)}
_BAD_ROLLOUTS_TO_STOP = 3


class Opening(NamedTuple):
    instance: Any
    messages: list[Message]
    tools: list[dict[str, Any]] | None


class Reaction(NamedTuple):
    messages: list[Message]
    reward: float
    done: bool


class Environment:
    def __init__(self, settings: Interaction, check: Callable[[], None] = lambda: None) -> None:
        self.settings, self._code = settings, _load(settings.name)
        self.fingerprint = "built-in" if settings.name in (*_BUNDLED,) else self._code.fingerprint
        self._make = partial(self._code.function, **settings.args)
        # A step may have had its effect before it failed, so it is never tried again.
        self._caller = Caller(settings.concurrency, settings.timeout, retries=0, check=check)
        self._bad_rollouts, self._has_worked = 0, False
        self._check_class()

    def reset(self, starts: Sequence[tuple[int, Problem]]) -> list[Opening | Failure]:
        """Each problem comes with the seed of its group, so that a group starts alike."""
        made = self._caller.map([self._make] * len(starts))
        calls = [partial(_reset, *pair) for pair in zip(made, starts, strict=True)]
        results = zip(made, starts, self._caller.map(calls), strict=True)
        return [
            _checked(_opening, result, instance, problem)
            for instance, (_, problem), result in results
        ]

    def step(self, turns: Sequence[tuple[Any, Message]]) -> list[Reaction | Failure]:
        calls = [partial(instance.step, copy.deepcopy(reply)) for instance, reply in turns]
        results = zip(turns, self._caller.map(calls), strict=True)
        return [_checked(_reaction, result, reply) for (_, reply), result in results]

    def release(self, instances: Sequence[Any]) -> None:
        closing = [instance.close for instance in instances if hasattr(instance, "close")]
        if failures := [r for r in self._caller.map(closing) if isinstance(r, Failure)]:
            log.warning("environment: closing, %s %s.", self._code.label, failures[0].reason)

    def account(self, failures: Sequence[Failure], episodes: int) -> None:
        """Warn of a rollout's failures, and stop if they are the rule."""
        self._has_worked |= len(failures) < episodes
        self._bad_rollouts = self._bad_rollouts + 1 if 2 * len(failures) > episodes else 0
        if not failures:
            return
        cause = f"environment: {self._code.label} {failures[0].reason.rstrip('.')}."
        if not self._has_worked:
            raise InputError(cause)
        if self._bad_rollouts >= _BAD_ROLLOUTS_TO_STOP:
            raise Outage(f"{cause} Most episodes of {self._bad_rollouts} rollouts failed.")
        log.warning("%s %d of %d episodes are left out.", cause, len(failures), episodes)

    def close(self) -> None:
        self._caller.close()

    def _check_class(self) -> None:
        kind, label = self._code.function, self._code.label
        try:
            inspect.signature(kind).bind(**self.settings.args)
        except TypeError as error:
            raise InputError(f"environment.args: {label} cannot be made: {error}.") from None
        for name, parameters in _METHODS.items() if inspect.isclass(kind) else ():
            if not callable(getattr(kind, name, None)):
                raise InputError(
                    f"environment: {label} needs a method {name}(self, {', '.join(parameters)})."
                )


def _load(name: str | Callable[..., Any]) -> user_code.UserCode:
    if isinstance(name, str) and ".py" not in name and name not in _BUNDLED:
        raise InputError(
            f"environment: there is no environment {name!r}. {did_you_mean(name, _BUNDLED)} "
            "Write your own as file.py:Class."
        )
    return user_code.load(
        _BUNDLED.get(name, name) if isinstance(name, str) else name, "environment"
    )


def _reset(instance: Any, start: tuple[int, Problem]) -> Any:
    seed, problem = start
    if isinstance(instance, Failure):
        return instance
    return instance.reset(_messages_of(problem), copy.deepcopy(dict(problem.row)), seed)


def _messages_of(problem: Problem) -> list[Message]:
    prompt = problem.prompt
    return (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else copy.deepcopy(prompt)
    )


def _checked(read: Callable[..., T], result: Any, *context: Any) -> T | Failure:
    if isinstance(result, Failure):
        return result
    try:
        return read(result, *context)
    except BadRow as fault:
        return Failure(CallError(f"returned something unusable: {fault}"))


def _opening(result: Any, instance: Any, problem: Problem) -> Opening:
    if isinstance(result, str):
        result = [{"role": "user", "content": result}]
    messages = as_messages(_messages_of(problem) if result is None else result, "reset's result")
    if messages[-1]["role"] == "assistant":
        raise BadRow("reset's messages end with the assistant's turn")
    tools = getattr(instance, "tools", None) or problem.row.get("tools")
    return Opening(instance, messages, as_tools(tools, "its tools"))


def _reaction(result: Any, reply: Message) -> Reaction:
    try:
        observation, reward, done = result
        reward = float(reward or 0)
    except (TypeError, ValueError):
        raise BadRow(f"step must return (observation, reward, done), not {result!r:.60}") from None
    if not math.isfinite(reward):
        raise BadRow(f"the reward is {reward}")
    if done:
        return Reaction([], reward, True)
    items = observation if isinstance(observation, list | tuple) else [observation]
    if observation is None or not items:
        raise BadRow("step gave no observation, though the episode is not done")
    return Reaction(_observed(items, reply), reward, False)


def _observed(items: Sequence[Any], reply: Message) -> list[Message]:
    """Anything but a message answers the reply's next call; if there is none, the user says it."""
    calls, messages = iter(reply.get("tool_calls", ())), []
    for item in items:
        if not (isinstance(item, dict) and "role" in item):
            speaker = {"role": "user"}
            if call := next(calls, None):
                speaker = {
                    "role": "tool",
                    "name": call["function"]["name"],
                    "tool_call_id": call["id"],
                }
            item = speaker | {"content": item}
        messages.append(as_message(item, "step's observation"))
    return messages
