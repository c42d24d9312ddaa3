"""The base of the rewards that call a function or a server for each batch of samples."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import httpx

from burnish.config.rewards import RewardConfig
from burnish.rewards.base import Reward, RewardContext, RewardInput, Score
from burnish.rewards.early import EarlyCall, EarlyCalls
from burnish.rewards.outputs import InvalidOutput, ScorerOutput
from burnish.utils.calls import CallError, CallExecutor, CallFailure
from burnish.utils.calls.failures import CallTimeout
from burnish.utils.calls.http import http_client, rate_limit_delay

_SECONDS_FOR_ONE, _SECONDS_FOR_A_BATCH = 60.0, 600.0
_STATUSES_OF_BAD_INPUT = (400, 413, 422, 500)

Batch = list[int]
"""The positions of the samples that go into one call."""


@dataclass(frozen=True)
class CallDefaults:
    """The values of a reward's auto settings."""

    batch_size: int | None
    """None is all the responses at once."""
    concurrency: int
    retries: int
    timeout: float | None = None


class BatchedReward(Reward):
    """A reward whose calls have a time-out, retries and a limit on concurrency."""

    def __init__(self, settings: RewardConfig, defaults: CallDefaults) -> None:
        super().__init__(settings)
        size, timeout = settings.batch_size, settings.timeout
        self._batch_size = defaults.batch_size if size == "auto" else size
        usual = _SECONDS_FOR_ONE if self._batch_size == 1 else _SECONDS_FOR_A_BATCH
        self._timeout = (defaults.timeout or usual) if timeout == "auto" else timeout
        self._timeout_for_one = min(
            self._timeout, _SECONDS_FOR_ONE if timeout == "auto" else timeout
        )
        self._executor = CallExecutor(
            defaults.concurrency if settings.concurrency == "auto" else settings.concurrency,
            self._timeout,
            defaults.retries if settings.retries == "auto" else settings.retries,
        )
        self._early = EarlyCalls(self._executor)

    @abstractmethod
    def _make_call(
        self, samples: Sequence[RewardInput], context: RewardContext
    ) -> Callable[[], ScorerOutput | Awaitable[ScorerOutput]]:
        """Return a batch's call. It may run again, on any thread, so it leaves `context` alone."""

    def start(self, sample: RewardInput, context: RewardContext) -> EarlyCall | None:
        """With a concurrency of 1, a call is promised the main thread."""
        if self._batch_size != 1 or self._executor.concurrency == 1:
            return None
        return self._early.start(self._make_call([sample], context))

    def __call__(self, samples: Sequence[RewardInput], context: RewardContext) -> list[Score]:
        with self._early.finishing([sample.early.get(self) for sample in samples]):
            return self._score(samples, context)

    def _score(self, samples: Sequence[RewardInput], context: RewardContext) -> list[Score]:
        """Score the samples, and narrow a batch that fails down to the responses at fault.

        The others are then scored with the rest of their group, since a function may compare the
        responses to a prompt.
        """
        scores: list[Score] = [None] * len(samples)

        def score(
            batches: Sequence[Batch], log: RewardContext = context, timeout: float | None = None
        ) -> list[Batch]:
            """Score the batches, and return those that one of their responses may have failed."""
            calls = [
                samples[batch[0]].early.get(self)
                or self._make_call([samples[i] for i in batch], context)
                for batch in batches
            ]
            failed = []
            for batch, output in zip(batches, self._executor.map(calls, timeout), strict=True):
                if isinstance(output, ScorerOutput):
                    _record(output, batch, len(samples), log)
                elif len(batch) > 1 and _may_depend_on_input(output):
                    failed.append(batch)
                for position, index in enumerate(batch):
                    scores[index] = (
                        output if isinstance(output, CallFailure) else output.scores[position]
                    )
            return failed

        size, indices = self._batch_size or len(samples) or 1, list(range(len(samples)))
        failed = score([indices[start : start + size] for start in indices[::size]])
        groups = [group for batch in failed for group in _by_prompt(batch, samples)]
        # Each group that hangs would take a whole batch's time, where one response takes less.
        untried = [g for g in groups if g not in failed and not _timed_out(scores[g[0]])]
        failed = [group for group in groups if group not in untried] + score(untried)
        together = scores.copy()
        singles = [[index] for group in failed for index in group]
        score(singles, RewardContext(), self._timeout_for_one)
        healthy = [[i for i in group if not isinstance(scores[i], CallFailure)] for group in failed]
        for group in (group for group, rest in zip(failed, healthy, strict=True) if not rest):
            for index in group:  # They may have failed only for being alone.
                scores[index] = together[index]
        score([group for group in healthy if group])
        return scores

    def close(self) -> None:
        self._early.close()
        self._executor.close()

    def _new_output(self, samples: Sequence[RewardInput]) -> ScorerOutput:
        return ScorerOutput(len(samples), f"reward_{self.name}")


class HttpReward(BatchedReward):
    """A batched reward that calls a server. It connects on first use, also after `close`."""

    _client: httpx.Client | None = None

    def close(self) -> None:
        super().close()
        client, self._client = self._client, None
        if client is not None:
            client.close()

    def _connect(self, key: str | None = None) -> httpx.Client:
        self._client = self._client or http_client(self._timeout, key)
        return self._client


def _by_prompt(batch: Batch, samples: Sequence[RewardInput]) -> list[Batch]:
    return [list(group) for _, group in groupby(batch, lambda i: id(samples[i].problem))]


def _timed_out(score: Score) -> bool:
    return isinstance(score, CallFailure) and isinstance(score.error, CallTimeout)


def _may_depend_on_input(failure: CallFailure) -> bool:
    error = failure.error
    if rate_limit_delay(error) is not None:
        return False
    if isinstance(error, InvalidOutput | CallTimeout) or not isinstance(error, CallError):
        return True
    return error.status in _STATUSES_OF_BAD_INPUT


def _record(output: ScorerOutput, batch: Batch, total: int, context: RewardContext) -> None:
    for name, numbers in output.metrics.items():
        context.metrics[name] += numbers
    for name, values in output.extras.items():
        column = context.extras.setdefault(name, [])
        column += [None] * (total - len(column))
        for index, value in zip(batch, values, strict=False):
            column[index] = value
