"""What functions and remote scorers share: calls for batches of responses, within limits."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from burnish.calling import Caller, Failure
from burnish.recipe.rewards import RewardSettings
from burnish.rewards.protocol import Attempt, Context, Score
from burnish.rewards.replies import Reply

_SECONDS_FOR_ONE, _SECONDS_FOR_A_BATCH = 60.0, 600.0


@dataclass(frozen=True)
class Defaults:
    """What a reward's auto settings come to."""

    batch_size: int | None
    """None is all the responses at once."""
    concurrency: int
    retries: int
    timeout: float | None = None


class CalledReward(ABC):
    name: str

    def __init__(
        self, settings: RewardSettings, defaults: Defaults, check: Callable[[], None]
    ) -> None:
        size, timeout = settings.batch_size, settings.timeout
        self._batch_size = defaults.batch_size if size == "auto" else size
        usual = _SECONDS_FOR_ONE if self._batch_size == 1 else _SECONDS_FOR_A_BATCH
        self._timeout = (defaults.timeout or usual) if timeout == "auto" else timeout
        self._caller = Caller(
            defaults.concurrency if settings.concurrency == "auto" else settings.concurrency,
            self._timeout,
            defaults.retries if settings.retries == "auto" else settings.retries,
            check,
        )

    @abstractmethod
    def _calls(
        self, batches: Sequence[Sequence[Attempt]], context: Context
    ) -> Sequence[Callable[[], Reply | Awaitable[Reply]]]:
        """One for each batch. They may run again, on any thread, so they leave `context` alone."""

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        size, indices = self._batch_size or len(attempts) or 1, list(range(len(attempts)))
        batches = [indices[start : start + size] for start in indices[::size]]
        scores: list[Score] = [None] * len(attempts)
        while batches:
            calls = self._calls([[attempts[i] for i in batch] for batch in batches], context)
            replies, again = self._caller.map(calls), []
            for batch, reply in zip(batches, replies, strict=True):
                if isinstance(reply, Reply):
                    _record(reply, batch, len(attempts), context)
                else:
                    again += _by_prompt(batch, attempts) if reply.is_exception else []
                for position, index in enumerate(batch):
                    scores[index] = reply if isinstance(reply, Failure) else reply.scores[position]
            batches = again
        return scores

    def close(self) -> None:
        self._caller.close()

    def _new_reply(self, attempts: Sequence[Attempt]) -> Reply:
        return Reply(len(attempts), f"reward_{self.name}")


def _by_prompt(batch: list[int], attempts: Sequence[Attempt]) -> list[list[int]]:
    """Smaller batches, so that one response that raises does not cost the whole step.

    A group stays whole, since a function may compare the responses within it.
    """
    groups = [list(group) for _, group in groupby(batch, lambda i: id(attempts[i].problem))]
    return groups if len(groups) > 1 else []


def _record(reply: Reply, batch: list[int], total: int, context: Context) -> None:
    for name, numbers in reply.metrics.items():
        context.metrics[name] += numbers
    for name, values in reply.extras.items():
        column = context.extras.setdefault(name, [])
        column += [None] * (total - len(column))
        for index, value in zip(batch, values, strict=False):
            column[index] = value
