"""A user's environment class: one with `reset` and `step`, or one that was written for TRL."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from burnish.config.environment import DEFAULT_TURNS
from burnish.data import Prompt
from burnish.data.parsers.messages import as_tools
from burnish.data.rows import BadRow
from burnish.rewards.environments.dispatch import (
    Caller,
    InstanceThread,
    checking_result,
    is_async,
    reading,
    result_of,
)
from burnish.rewards.environments.observations import (
    Content,
    Observation,
    appended_opening,
    as_content,
    messages_of,
    read_observations,
    read_opening,
)
from burnish.rewards.environments.session import EnvSession, read_rewards
from burnish.rewards.environments.tools import FunctionSchema
from burnish.templates import Message
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.errors import InputError
from burnish.utils.user_code import UserCode

log = logging.getLogger(__name__)

_STEPPED_METHODS = {"reset": ("messages", "row", "seed"), "step": ("reply",)}


class EnvClass:
    """Opens the sessions of a class, or of a function that returns an instance."""

    def __init__(self, code: UserCode, args: Mapping[str, Any], may_score: bool) -> None:
        self.label, self.may_score = code.label, may_score
        self._make = partial(kind := code.function, **args)
        self.idle: list[tuple[Any, InstanceThread]] = []
        """Instances to use again. As TRL keeps them, their constructors may be costly."""
        self._schemas: dict[type, dict[str, FunctionSchema]] = {}
        self.is_on_loop = inspect.iscoroutinefunction(kind)
        """Whether all of an instance's calls run on the event loop."""
        try:
            inspect.signature(kind).bind(**args)
        except TypeError as error:
            raise InputError(f"environment.args: {self.label} cannot be made: {error}.") from None
        if inspect.isclass(kind) and self._is_stepped(kind):
            methods = (getattr(kind, name, None) for name in (*_STEPPED_METHODS, "close"))
            self.is_on_loop = any(map(inspect.iscoroutinefunction, methods))

    async def open(self, seed: int, problem: Prompt, caller: Caller) -> EnvSession:
        if self.idle:
            instance, caller.thread = self.idle.pop()
        else:
            instance = result_of(await caller(self._make, self.is_on_loop))
        # A factory function's object is first seen here.
        kind = _SteppedSession if self._is_stepped(instance) else _TrlSession
        session = kind(self, instance, caller)
        try:
            await session.reset(seed, problem)
        except BaseException:
            await session.close()
            raise
        return session

    def tool_schemas(self, instance: Any) -> dict[str, FunctionSchema]:
        """Describe the public methods. They are listed on the class, so that no property runs."""
        if (kind := type(instance)) not in self._schemas:
            hooks = ("reset", "get_reward", *["close"] * _cleans_up(instance))
            self._schemas[kind] = {
                name: FunctionSchema(getattr(instance, name), f"{self.label}.{name}")
                for name, _ in inspect.getmembers(kind, inspect.isfunction)
                if name not in hooks and not name.startswith("_")
            }
        return self._schemas[kind]

    def _is_stepped(self, owner: Any) -> bool:
        """Tell the two protocols apart. In TRL's, `step` would be a tool like any other."""
        reset, step = _parameters(owner, "reset"), _parameters(owner, "step")
        if reset is None:
            raise InputError(
                f"environment: {self.label} needs a method reset(self, messages, row, seed), or "
                "as in TRL reset(self, **row). A function that is a tool goes in environment.tools."
            )
        missing = [n for n, given in _STEPPED_METHODS.items() if not _takes(owner, n, given)]
        kinds = {parameter.kind for parameter in reset.values()}
        takes_columns = inspect.Parameter.VAR_KEYWORD in kinds and (
            inspect.Parameter.VAR_POSITIONAL not in kinds
        )
        is_named_so = [*reset][:2] == ["messages", "row"] or "reply" in (step or ())
        if is_named_so and missing:
            parameters = ", ".join(_STEPPED_METHODS[missing[0]])
            raise InputError(
                f"environment: {self.label} needs a method {missing[0]}(self, {parameters})."
            )
        return is_named_so or not (missing or takes_columns)


class _ClassSession(EnvSession):
    def __init__(self, owner: EnvClass, instance: Any, caller: Caller) -> None:
        super().__init__()
        self._owner, self.instance, self._caller = owner, instance, caller

    async def _run(self, name: str, read: Callable[[Any], Any], /, *args: Any, **keys: Any) -> Any:
        method = getattr(self.instance, name)
        call = reading(partial(method, *args, **keys), read)
        return result_of(await self._caller(call, self._owner.is_on_loop or is_async(method)))

    async def close(self) -> None:
        try:
            if hasattr(self.instance, "close"):
                await self._run("close", lambda result: None)
        except CallError as error:
            log.warning("environment: closing, %s %s.", self._owner.label, error)


class _SteppedSession(_ClassSession):
    max_turns = DEFAULT_TURNS

    async def reset(self, seed: int, problem: Prompt) -> None:
        given = copy.deepcopy((messages_of(problem), dict(problem.row)))
        self.opening = await self._run("reset", lambda r: read_opening(r, problem), *given, seed)
        get_tools = partial(getattr, self.instance, "tools", None)
        tools = await self._caller(get_tools, self._owner.is_on_loop)
        with checking_result():
            if isinstance(tools, CallFailure):
                raise BadRow(f"its tools {tools.reason}")
            self.step_tools = as_tools(tools or problem.tools, "its tools") or []

    async def step(self, reply: Message) -> list[Observation]:
        read = partial(_read_step, reply)
        observations, rewards, self.done = await self._run("step", read, copy.deepcopy(reply))
        self.add_rewards(rewards)
        return observations

    async def finish(self) -> None:
        if self._owner.may_score:
            self.default_to_zero()


class _TrlSession(_ClassSession):
    _has_finished = False

    async def reset(self, seed: int, problem: Prompt) -> None:
        schemas = self._owner.tool_schemas(self.instance).items()
        self.tools = [schema.tool(getattr(self.instance, n), self._caller) for n, schema in schemas]
        parameters = _parameters(self.instance, "reset") or {}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        row = {str(k): v for k, v in problem.row.items() if takes_all or k in parameters}

        def read(result: Any) -> Any:
            return appended_opening(problem, Content("") if result is None else as_content(result))

        self.opening = await self._run("reset", read, **copy.deepcopy(row))

    @property
    def gives_rewards(self) -> bool:
        return hasattr(type(self.instance), "get_reward")

    async def finish(self) -> None:
        if self.gives_rewards:
            self.add_rewards(await self._run("get_reward", read_rewards))
        self._has_finished = True

    async def close(self) -> None:
        if _cleans_up(self.instance):
            await super().close()
        elif self._has_finished and not self._caller.has_timed_out:
            self._has_finished = False
            self._owner.idle.append((self.instance, self._caller.thread))


def _read_step(reply: Message, result: Any) -> tuple[list[Observation], dict[str, float], bool]:
    try:
        observation, reward, done = result
        reward = reward if isinstance(reward, Mapping) else float(reward or 0) or None
    except (TypeError, ValueError):
        raise BadRow(f"step must return (observation, reward, done), not {result!r:.60}") from None
    return [] if done else read_observations(observation, reply), read_rewards(reward), bool(done)


def _cleans_up(instance: Any) -> bool:
    """Return whether `close` is no tool: TRL refuses a public method without a docstring."""
    return _takes(instance, "close", ()) and not inspect.getdoc(instance.close)


def _signature(owner: Any, name: str, follow_wrapped: bool) -> inspect.Signature | None:
    """Return the signature of a class's or an instance's method, without `self`."""
    if not callable(method := getattr(owner, name, None)):
        return None
    is_unbound = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name))
    try:
        signature = inspect.signature(method, follow_wrapped=follow_wrapped)
    except ValueError:  # Native code need not tell its signature.
        return inspect.signature(lambda *args, **kwargs: None)
    parameters = [*signature.parameters.values()]
    has_self = is_unbound and parameters and parameters[0].kind is not parameters[0].VAR_POSITIONAL
    return signature.replace(parameters=parameters[1:]) if has_self else signature


def _parameters(owner: Any, name: str) -> Mapping[str, inspect.Parameter] | None:
    signature = _signature(owner, name, follow_wrapped=True)
    return None if signature is None else signature.parameters


def _takes(owner: Any, name: str, arguments: Sequence[str]) -> bool:
    signature = _signature(owner, name, follow_wrapped=False)
    try:
        return signature is not None and signature.bind(*arguments) is not None
    except TypeError:
        return False
