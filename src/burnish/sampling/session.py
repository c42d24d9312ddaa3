"""An engine whose weights are in place, and which takes requests at any time."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from burnish.sampling.protocol import Request, Response, Sample, SamplingParams
from burnish.utils import interrupt
from burnish.utils.calls.threads import POLL_SECONDS

Groups = list[list[Response]]
"""The responses to each request."""


@dataclass(frozen=True, eq=False)
class Job:
    """Requests that are answered together. Cancelling its future abandons them."""

    requests: Sequence[Request]
    params: SamplingParams
    affinity: int | None = None
    """Jobs with the same number go to one replica or rank, which has cached what they share."""
    episodes: int = 0
    """For a turn of an episode, the number of episodes whose later turns will need the cache."""
    future: Future[Groups] = field(default_factory=Future)

    @property
    def longest(self) -> int:
        return max(len(request.prompt) for request in self.requests) + self.params.max_new_tokens

    def finish(self, result: Groups | BaseException) -> None:
        with suppress(InvalidStateError):  # Another thread may cancel it at any moment.
            if isinstance(result, BaseException):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class Session:
    """Any thread may submit jobs. The thread that opened it calls `step` until they are done."""

    def __init__(self) -> None:
        self._submitted: deque[Sequence[Job]] = deque()

    @property
    def needs_lockstep(self) -> bool:
        """Whether episodes give the same bits again if, and only if, their turns keep one order."""
        return False

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs. No step sees only some of them."""
        self._submitted.append(jobs)

    def step(self) -> bool:
        """Do some of the work, and return whether this thread had any."""
        return False

    def __call__(self, requests: Sequence[Request], params: SamplingParams) -> Groups:
        self.submit([job := Job(requests, params)])
        try:
            while not job.future.done():
                if not self.step():
                    wait([job.future], POLL_SECONDS)
                    interrupt.check()
        finally:
            job.future.cancel()
        return job.future.result()

    def _take_submitted(self) -> Iterator[Job]:
        while self._submitted:
            yield from (job for job in self._submitted.popleft() if not job.future.done())


class BlockingSession(Session):
    """Answers one job at a time with a function."""

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self._sample = sample

    def step(self) -> bool:
        jobs = list(self._take_submitted())
        for job in jobs:
            job.finish(self._sample(job.requests, job.params))
        return bool(jobs)


class Engine(Protocol):
    def serving(
        self, weight_version: int, keep_cache: bool = False
    ) -> AbstractContextManager[Session]:
        """Return a context that samples from the policy's weights as they are on entry."""

    def clear(self) -> None:
        """Free a KV cache that was kept."""
