"""A user's reward function, called as the system that it was written for calls it."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from burnish.config.rewards import RewardConfig
from burnish.data import Prompt
from burnish.rewards.base import RewardContext, RewardInput
from burnish.rewards.batched import BatchedReward, CallDefaults
from burnish.rewards.inputs import TextDecoder
from burnish.rewards.outputs import ScorerOutput
from burnish.rewards.signatures import CONVENTIONS, Arguments, RewardArgs, detect_signature
from burnish.utils.errors import InputError
from burnish.utils.user_code import UserCode

_ASYNC_CONCURRENCY, _RETRIES = 8, 2


class FunctionReward(BatchedReward):
    def __init__(self, code: UserCode, settings: RewardConfig, decoder: TextDecoder) -> None:
        self.name, self.label, self.fingerprint = code.name, code.label, code.fingerprint
        self._code, self._args, self._decoder = code, settings.args, decoder
        self._signature = inspect.signature(code.function)
        parameters = self._signature.parameters.values()
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        style = settings.signature
        self._style = detect_signature(code.function) if style == "auto" else style
        self._convention = convention = CONVENTIONS[self._style]
        self._columns: dict[str, None] = {}
        if settings.changed("batch_size") and not convention.takes_lists:
            raise InputError(
                f"reward: {self.label} has the {self._style} signature, which takes one response "
                "at a time. Remove batch_size."
            )
        is_async = _is_async(code.function)
        self.description = f"{'async ' * is_async}function, {self._style} signature"
        concurrency = _ASYNC_CONCURRENCY if is_async else 1
        super().__init__(settings, CallDefaults(convention.batch_size, concurrency, _RETRIES))

    def check(self, problems: Sequence[Prompt]) -> None:
        # Every call gets every column, also when no row of its batch has some of them.
        self._columns |= dict.fromkeys(str(name) for problem in problems for name in problem.row)
        samples = [RewardInput(problems[0], (), "")]
        positional, keywords = self._arguments(samples, RewardContext(), self._new_output(samples))
        for name in self._args.keys() & keywords.keys():
            raise InputError(f"reward: {self.label} is already given {name!r}. Drop it from args.")
        wanted = self._signature.parameters.get("environments")
        if self._style == "trl" and wanted and wanted.name not in (keywords | self._args):
            self.needs_environments = wanted.default is wanted.empty
            keywords[wanted.name] = []
        try:
            self._signature.bind(*positional, **self._accepted(keywords))
        except TypeError as error:
            raise InputError(f"reward: {self.label} {self._mismatch(error, keywords)}") from None

    def close(self) -> None:
        super().close()
        self._code.close()

    def _make_call(
        self, samples: Sequence[RewardInput], context: RewardContext
    ) -> Callable[[], ScorerOutput | Awaitable[ScorerOutput]]:
        return partial(self._ask, samples, context)

    def _ask(
        self, samples: Sequence[RewardInput], context: RewardContext
    ) -> ScorerOutput | Awaitable[ScorerOutput]:
        output = self._new_output(samples)
        positional, keywords = self._arguments(samples, context, output)

        def read(result: Any) -> ScorerOutput:
            self._convention.read(output, result)
            return output

        async def read_later(result: Awaitable[Any]) -> ScorerOutput:
            return read(await result)

        result = self._code.function(*positional, **self._accepted(keywords))
        return read_later(result) if inspect.isawaitable(result) else read(result)

    def _arguments(
        self, samples: Sequence[RewardInput], context: RewardContext, output: ScorerOutput
    ) -> Arguments:
        args = RewardArgs(
            samples=samples,
            context=context,
            output=output,
            columns=self._columns,
            decoder=self._decoder,
            first_parameter=next(iter(self._signature.parameters), ""),
        )
        return self._convention.arguments(args)

    def _accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        names = self._signature.parameters
        return {k: v for k, v in keywords.items() if self._takes_any or k in names} | self._args

    def _mismatch(self, error: TypeError, keywords: dict[str, Any]) -> str:
        cause, _, name = str(error).partition(": ")
        if "unexpected keyword" in cause:
            return f"cannot be given its args: it {error}. It takes {self._signature}."
        advice = (
            f"It is called with the {self._style} signature, {self._convention.form}. "
            "If that is wrong, set signature; give other values in args."
        )
        if not cause.startswith("missing"):
            return f"cannot be called: {error}. {advice}"
        if self._style != "trl":
            return f"needs {name}. {advice}"
        return (
            f"needs {name}, which is not a column of the data. "
            f"It can have: {', '.join(keywords)}. {advice}"
        )


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
