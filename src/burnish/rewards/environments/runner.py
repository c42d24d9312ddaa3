"""Run a user's environment class, one instance for each episode, and check what it returns."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from burnish.config.environment import EnvironmentConfig
from burnish.data import Prompt
from burnish.data.parsers.messages import as_message, as_messages, as_tools
from burnish.data.rows import BadRow
from burnish.rewards.environments.calculator import Calculator
from burnish.rewards.environments.dispatch import Dispatcher, MainThread, Runner, result_of
from burnish.rewards.environments.episode import EnvEpisode, EnvStep
from burnish.templates import Message
from burnish.utils import user_code
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

_BUNDLED = {"calculator": Calculator}
_METHODS = {"reset": ("messages", "row", "seed"), "step": ("reply",)}


class EnvRunner:
    """Opens the episodes of an environment, of which many may run at once."""

    def __init__(self, settings: EnvironmentConfig) -> None:
        self.settings, self._code = settings, _load(settings.name)
        self.label = self._code.label
        self.fingerprint = "built-in" if settings.name in (*_BUNDLED,) else self._code.fingerprint
        self._make = partial(kind := self._code.function, **settings.args)
        self._dispatcher = Dispatcher(settings.concurrency, settings.timeout)
        methods = [kind, *(getattr(kind, name, None) for name in (*_METHODS, "close"))]
        self._is_async = any(map(inspect.iscoroutinefunction, methods))
        self.uses_main_thread = self._dispatcher.can_use_main_thread and not self._is_async
        self._check_class()

    async def open(self, seed: int, problem: Prompt, on_main_thread: MainThread) -> EnvEpisode:
        """Start an episode. A group shares its seed, to start alike."""
        run = self._dispatcher.runner(self._is_async, on_main_thread)
        episode = _SteppedEpisode(result_of(await run(self._make)), run, self.label)
        try:
            self._check_methods(episode.instance)  # A factory function's object is first seen here.
            await episode.reset(seed, problem, self.settings.may_score)
        except Exception:
            await episode.close()
            raise
        return episode

    def close(self) -> None:
        self._dispatcher.close()
        self._code.close()

    def _check_class(self) -> None:
        kind, label = self._code.function, self._code.label
        try:
            inspect.signature(kind).bind(**self.settings.args)
        except TypeError as error:
            raise InputError(f"environment.args: {label} cannot be made: {error}.") from None
        if inspect.isclass(kind):
            self._check_methods(kind)

    def _check_methods(self, owner: Any) -> None:
        for name, parameters in _METHODS.items():
            if not _has_method(owner, name, parameters):
                raise InputError(
                    f"environment: {self._code.label} needs a method "
                    f"{name}(self, {', '.join(parameters)})."
                )


def _has_method(owner: Any, name: str, parameters: Sequence[str]) -> bool:
    """Return whether a class or an instance has a method that takes these arguments."""
    if not callable(method := getattr(owner, name, None)):
        return False
    is_unbound = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name))
    try:
        inspect.signature(method, follow_wrapped=False).bind(*["self"] * is_unbound, *parameters)
    except TypeError:
        return False
    except ValueError:  # Native code need not tell its signature.
        pass
    return True


def _load(name: str | Callable[..., Any]) -> user_code.UserCode:
    if isinstance(name, str) and ".py" not in name and name not in _BUNDLED:
        raise InputError(
            f"environment: there is no environment {name!r}. {did_you_mean(name, _BUNDLED)} "
            "Write your own as file.py:Class."
        )
    spec = _BUNDLED.get(name, name) if isinstance(name, str) else name
    return user_code.load(spec, "environment")


class _SteppedEpisode(EnvEpisode):
    def __init__(self, instance: Any, run: Runner, label: str) -> None:
        self.instance, self._run, self._label = instance, run, label

    async def reset(self, seed: int, problem: Prompt, may_score: bool) -> None:
        self._may_score, self.images = may_score, problem.images
        arguments = _messages_of(problem), copy.deepcopy(dict(problem.row)), seed
        result = result_of(await self._run(lambda: self.instance.reset(*arguments)))
        tools = await self._run(partial(getattr, self.instance, "tools", None))
        with _as_unusable():
            if isinstance(tools, CallFailure):
                raise BadRow(f"its tools {tools.reason}")
            if isinstance(result, str):
                result = [{"role": "user", "content": result}]
            opening = _messages_of(problem) if result is None else result
            self.messages = as_messages(opening, "reset's result")
            if self.messages[-1]["role"] == "assistant":
                raise BadRow("reset's messages end with the assistant's turn")
            self.tools = as_tools(tools or problem.tools, "its tools")

    async def step(self, reply: Message) -> EnvStep:
        result = result_of(await self._run(lambda: self.instance.step(copy.deepcopy(reply))))
        with _as_unusable():
            step = _parse_step(result, reply)
        return step if self._may_score else step._replace(rewards={})

    async def finish(self) -> dict[str, float]:
        """An episode that is cut off before its first step has earned nothing."""
        return {"environment": 0.0} if self._may_score else {}

    async def close(self) -> None:
        if hasattr(self.instance, "close"):
            result = await self._run(lambda: self.instance.close())
            if isinstance(result, CallFailure):
                log.warning("environment: closing, %s %s.", self._label, result.reason)


@contextmanager
def _as_unusable() -> Iterator[None]:
    try:
        yield
    except BadRow as fault:
        raise CallError(f"returned something unusable: {fault}") from None


def _messages_of(problem: Prompt) -> list[Message]:
    prompt = copy.deepcopy(problem.prompt)
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _parse_step(result: Any, reply: Message) -> EnvStep:
    try:
        observation, reward, done = result
        reward = float(reward or 0)
    except (TypeError, ValueError):
        raise BadRow(f"step must return (observation, reward, done), not {result!r:.60}") from None
    if not math.isfinite(reward):
        raise BadRow(f"the reward is {reward}")
    if done:
        return EnvStep([], (), {"environment": reward}, True)
    items = observation if isinstance(observation, list | tuple) else [observation]
    if observation is None or not items:
        raise BadRow("step gave no observation, though the episode is not done")
    return EnvStep(_observation_messages(items, reply), (), {"environment": reward}, False)


def _observation_messages(items: Sequence[Any], reply: Message) -> list[Message]:
    """Return messages. A plain item answers the reply's next call, or else is a user turn."""
    calls, messages = iter(reply.get("tool_calls", ())), []
    for item in items:
        if not (isinstance(item, dict) and "role" in item):
            speaker = {"role": "user"}
            if call := next(calls, None):
                name = call["function"]["name"]
                speaker = {"role": "tool", "name": name, "tool_call_id": call["id"]}
            item = speaker | {"content": item}
        messages.append(as_message(item, "step's observation"))
    return messages
