"""What environments and agents share: running a batch's episodes, and counting their failures."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import ClassVar

from burnish.config.agent import AgentConfig
from burnish.config.environment import EnvironmentConfig
from burnish.data import Encoder, Prompt
from burnish.rewards import RewardContext
from burnish.rollouts.lockstep import Lockstep
from burnish.rollouts.recorder import EpisodeLimits, EpisodeRecorder
from burnish.rollouts.scheduler import Scheduler, gather
from burnish.rollouts.trajectory import SeededPrompts, Trajectory
from burnish.sampling import Job, Request, Response, SamplingParams
from burnish.utils.errors import InputError, ServiceUnavailable
from burnish.utils.seeds import derive_seed

log = logging.getLogger(__name__)

_BAD_ROLLOUTS_TO_STOP = 3


class EpisodeRunner(ABC):
    section: ClassVar[str]
    """The recipe's key."""
    patience: ClassVar[float | None] = None
    """In lockstep, the seconds that episodes wait for one that may be waiting for them."""
    settings: EnvironmentConfig | AgentConfig
    label: str
    fingerprint: str
    concurrency: int | None = None
    """The most episodes that run at a time."""

    def __init__(self, encoder: Encoder, limits: EpisodeLimits, scheduler: Scheduler) -> None:
        if encoder.template is None:
            raise InputError(
                f"{self.section}: turns need a chat template. Set model.chat_template."
            )
        self.encoder, self.limits, self.scheduler = encoder, limits, scheduler
        self._running = self._bad_rollouts = 0
        self._working: set[str] = set()

    @abstractmethod
    async def play(
        self, recorder: EpisodeRecorder, group_seed: int, after_scoring: AsyncExitStack
    ) -> Trajectory:
        """Run one episode. `after_scoring` closes what the rewards still need."""

    @abstractmethod
    def close(self) -> None: ...

    def check(self, problems: Iterable[Prompt]) -> None:  # noqa: B027
        """Refuse rows from which no episode can start."""

    async def opening(self, problem: Prompt) -> tuple[int, ...]:
        """Return what the model first reads, as far as that is known beforehand."""
        return problem.tokens

    async def run(
        self,
        prompts: SeededPrompts,
        n: int,
        params: SamplingParams,
        after_scoring: AsyncExitStack,
        ended: Callable[[Trajectory], Trajectory],
        affinity: int = 0,
    ) -> list[Trajectory]:
        """Play `n` episodes of each prompt. Each goes through `ended` as soon as it is over."""
        count = len(prompts) * n
        patience = self.patience if self.scheduler.lockstep == "auto" else None
        concurrency = self.concurrency or count
        lockstep = Lockstep(self.scheduler, count, concurrency, patience, self._leave_lockstep)

        # Instances are used again in the order in which they close, which must not vary.
        closing = [await after_scoring.enter_async_context(AsyncExitStack()) for _ in range(count)]

        async def sample(index: int, request: Request, params: SamplingParams) -> Response:
            live = min(self._running, self.concurrency or self._running)
            job = Job([request], params, affinity=affinity + index // n, episodes=live)
            ((response,),) = await lockstep.sample(index, job)
            return response

        async def play(index: int) -> Trajectory:
            seed, problem = prompts[index // n]
            recorder = EpisodeRecorder(
                self.encoder,
                problem,
                derive_seed(seed, index % n),
                params,
                self.limits,
                partial(sample, index),
            )
            try:
                return ended(await self.play(recorder, seed, closing[index]))
            finally:
                lockstep.leave()

        # The cache's size must not depend on which episodes have ended by now.
        self._running += count
        try:
            trajectories = await gather(map(play, range(count)))
        finally:
            self._running -= count
        return self.completed(trajectories)

    def completed(self, batch: list[Trajectory]) -> list[Trajectory]:
        """Return the trajectories, with whatever depends on the others."""
        return batch

    def account(self, trajectories: Sequence[Trajectory], context: RewardContext) -> None:
        """Count a rollout's failures and warn of them, and stop if they are the rule.

        An episode that is cut off in its first reply says nothing about the steps after it.
        """
        openings = [None if t.turns else t.failure for t in trajectories]
        steps = [t.failure for t in trajectories if t.turns and not _is_cut_off_at_once(t)]
        for stage, results in (("opening", openings), ("steps", steps)):
            if None in results:
                self._working.add(stage)
            elif results and not context.steps_done and stage not in self._working:
                raise InputError(self.explain(str(results[0])))
        failures = [failure for failure in (*openings, *steps) if failure]
        context.counts[f"{self.section}_failures"] += len(failures)
        if 2 * len(failures) > len(openings) or 2 * steps.count(None) < len(steps):
            self._bad_rollouts += 1
        elif steps:
            self._bad_rollouts = 0
        if not failures:
            return
        cause = self.explain(failures[0])
        if self._bad_rollouts >= _BAD_ROLLOUTS_TO_STOP:
            raise ServiceUnavailable(
                f"{cause} Most episodes of {self._bad_rollouts} rollouts failed."
            )
        log.warning("%s %d of %d episodes are left out.", cause, len(failures), len(openings))

    def explain(self, failure: str) -> str:
        return f"{self.section}: {self.label} {failure.rstrip('.')}."

    def _leave_lockstep(self) -> None:
        self.scheduler.lockstep = False
        log.warning(
            "%s: an episode has kept the others waiting for %g s. From now on none waits, so this "
            "run may not repeat bit for bit. With engine.lockstep=true they always wait.",
            *(self.section, self.patience),
        )


def failed(recorder: EpisodeRecorder, reason: str) -> Trajectory:
    return replace(recorder.trajectory("failure"), failure=reason)


def _is_cut_off_at_once(trajectory: Trajectory) -> bool:
    first, *later = trajectory.turns
    return first.stop_reason == "length" and not (later or trajectory.failure)
