"""The `code` reward."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from math import inf

from burnish.config.rewards import RewardConfig
from burnish.data import Prompt
from burnish.data.rows import BadRow
from burnish.rewards.base import Reward, RewardContext, RewardInput, Score
from burnish.rewards.code import sandbox
from burnish.rewards.code.extraction import find_code, helpers_of
from burnish.rewards.code.sandbox import PASSED, Sandbox, Tests
from burnish.rewards.code.suite import Suite, read_suite
from burnish.rewards.early import EarlyCall, EarlyCalls
from burnish.utils.calls import CallExecutor, CallFailure
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

_RETRIES = 1


class CodeReward(Reward):
    """Scores 1 if the Python code in a response passes all of its row's tests."""

    name = label = "code"
    is_grader = is_binary = True

    def __init__(self, settings: RewardConfig) -> None:
        super().__init__(settings)
        if obstacle := sandbox.unavailable_reason():
            if not settings.allow_unsandboxed:
                raise sandbox.required_error("code runs what a model wrote")
            log.warning("Generated code can reach your files and network: %s.", obstacle)
        self._isolated = obstacle is None
        self.description = "Python, " + ("in bubblewrap" if self._isolated else "with no sandbox")
        cores = sandbox.usable_cores() if settings.concurrency == "auto" else settings.concurrency
        self._executor = CallExecutor(cores, inf, _RETRIES)
        self._early = EarlyCalls(self._executor)
        self._early_runner: Sandbox | None = None

    def check(self, problems: Sequence[Prompt]) -> None:
        for problem in problems:
            _suite(problem)

    def start(self, sample: RewardInput, context: RewardContext) -> EarlyCall:
        self._early_runner = self._early_runner or Sandbox(self.settings, self._isolated)
        return self._early.start(_call(self._early_runner, sample))

    def __call__(self, samples: Sequence[RewardInput], context: RewardContext) -> list[Score]:
        early = [sample.early.get(self) for sample in samples]
        with (
            closing(Sandbox(self.settings, self._isolated)) as runner,
            self._early.finishing(early),
        ):
            calls = [call or _call(runner, s) for call, s in zip(early, samples, strict=True)]
            results = self._executor.map(calls)
        self._log_results(context, [None if isinstance(r, CallFailure) else r for r in results])
        return [r if isinstance(r, CallFailure) else float(r == PASSED) for r in results]

    def close(self) -> None:
        self._early.close()
        runner, self._early_runner = self._early_runner, None
        if runner:
            runner.close()


def _call(runner: Sandbox, sample: RewardInput) -> Callable[[], str]:
    suite = _suite(sample.problem)
    return partial(_result, runner, suite, find_code(sample.reply.content, suite))


def _suite(problem: Prompt) -> Suite:
    try:
        return read_suite(problem)
    except BadRow as cause:
        raise InputError(f"{problem.place}: for the code reward, {cause}.") from None


def _result(runner: Sandbox, suite: Suite, code: Sequence[str]) -> str:
    """Return `PASSED`, or why the code failed."""
    if not code:
        return "no valid Python"
    if suite.tests:
        return runner.run(code, Tests(suite.tests, helpers_of(suite), suite.entry_point)).ending
    for case in suite.cases:
        run = runner.run(code, stdin=case.stdin, expected_bytes=4 * len(case.stdout))
        if run.ending != PASSED:
            return run.ending
        if _lines(run.output) != _lines(case.stdout):
            return "wrong output"
    return PASSED


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
