"""Give the engine a batch's turns in rounds, so that no batch depends on a tool's timing.

Kernels that are not batch-invariant round a row's sums according to the rows beside it. A run then
repeats only if the same turns always meet. Tools still start as soon as their own reply has ended.
"""

import asyncio
from collections.abc import Callable

from burnish.rollouts.scheduler import Scheduler
from burnish.sampling import Job
from burnish.sampling.session import Groups


class Lockstep:
    """A round starts when every running episode has asked for its next reply.

    At most `concurrency` of the episodes run at a time. If some have waited `patience` seconds
    with nothing happening, `on_give_up` is called and all go on by themselves.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        episodes: int,
        concurrency: int,
        patience: float | None,
        on_give_up: Callable[[], None],
    ) -> None:
        self._scheduler, self._unfinished, self._concurrency = scheduler, episodes, concurrency
        self._patience, self._on_give_up = patience, on_give_up
        self._is_on = scheduler.in_lockstep
        self._held: dict[Job, int] = {}
        self._sampling: set[Job] = set()
        self._timer: asyncio.Handle | None = None

    async def sample(self, episode: int, job: Job) -> Groups:
        if not self._is_on:
            return await self._scheduler.sample(job)
        self._held[job] = episode
        self._advance()
        try:
            return await asyncio.wrap_future(job.future)
        finally:
            self._held.pop(job, None)
            self._sampling.discard(job)
            self._advance()

    def leave(self) -> None:
        """Wait no more for an episode that has ended."""
        self._unfinished -= 1
        self._advance()

    def _advance(self) -> None:
        """Decide once the loop is free, so that a call's several choices are in the same round."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        if self._sampling or not self._held:
            return
        if len({*self._held.values()}) >= min(self._unfinished, self._concurrency):
            self._release()
        elif self._patience:
            self._timer = asyncio.get_running_loop().call_later(self._patience, self._give_up)

    def _release(self) -> None:
        # An agent's own parallel calls are told apart by their seeds.
        jobs = sorted(self._held, key=lambda job: (self._held[job], job.requests[0].seeds))
        self._held, self._sampling = {}, {*jobs}
        self._scheduler.submit(jobs)

    def _give_up(self) -> None:
        self._is_on = False
        self._on_give_up()
        self._release()
