"""Hand each step the groups that have finished first, within `engine.max_staleness`.

Only what is started is limited. A step waits for a group that could not be learned from in time
otherwise, so no long episode is dropped.
"""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.rewards import RewardContext
from burnish.rollouts.rollout import Rollout, RolloutGenerator
from burnish.rollouts.trajectory import Group
from burnish.trainer import Sampler, Trainer
from burnish.utils.errors import BurnishError, NonFiniteError
from burnish.utils.timer import Timer

log = logging.getLogger(__name__)

# Servers get new weights only between requests, so a long reply is asked for in parts.
_TOKENS_PER_REQUEST = 256


@dataclass(eq=False)
class _StartedGroup:
    cursor: int
    last_step: int
    """The last step that may learn from it."""
    result: Group | Exception | None = None
    scored: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncRolloutQueue:
    def __init__(
        self, generator: RolloutGenerator, trainer: Trainer, sampler: Sampler, steps: int
    ) -> None:
        self._generator, self._trainer, self._sampler = generator, trainer, sampler
        self._steps, self._staleness = steps, generator.recipe.engine.max_staleness
        self._scheduler = generator.trajectories.scheduler
        self._scheduler.tokens_per_request = _TOKENS_PER_REQUEST if sampler.servers else None
        self._started: list[_StartedGroup] = []  # The oldest is first.
        self._to_restart: list[int] = []
        self._next_cursor = 0
        self._has_finished = asyncio.Event()
        self._state: dict[str, Any] = {}  # This is as the last whole step left it.
        self._interrupted: BurnishError | None = None

    @contextmanager
    def take(self, step: int, cursor: int, timer: Timer) -> Iterator[Rollout]:
        """Yield this step's rollout. On servers, the later groups go on during the block."""
        self.raise_if_interrupted()
        generator, scheduler, servers = self._generator, self._scheduler, self._sampler.servers
        rollout = generator.new_rollout(step, cursor, self._trainer.weight_version, self._steps)
        with ExitStack() as serving:
            with timer.timing("sampling"):
                session = serving.enter_context(self._sampler.serving(generator.params))
                serving.enter_context(scheduler.serving(session))
                try:
                    scheduler.result(
                        scheduler.start(generator.generate(rollout, self._take)), timer
                    )
                except NonFiniteError as error:
                    log.warning("Step %d: %s.", step, error)
                if not servers or servers.spec.sleeps:
                    serving.close()
            yield rollout
            cursors = [*(group.cursor for group in self._started), *self._to_restart]
            self._state = {"started": {"cursors": cursors, "next_cursor": self._next_cursor}}
            try:
                with timer.timing("sampling"):
                    serving.close()
            except BurnishError as error:
                # The weights have moved, so the step must be recorded before this is raised.
                self._interrupted = error

    def raise_if_interrupted(self) -> None:
        if self._interrupted:
            raise self._interrupted

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """A live episode cannot be saved, so a resumed run starts those rows again."""
        return self._state

    def load(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        self._state = {"started": (started := state["started"])}
        self._to_restart, self._next_cursor = [*started["cursors"]], started["next_cursor"]

    async def _take(self, rollout: Rollout, taken: int, count: int) -> list[Group]:
        """Return `count` scored groups, after starting all that the next steps can use in time."""
        later = self._later_steps(rollout)
        while len(self._started) < count + len(later):
            self._start(rollout.step)
        while not (chosen := self._choose(count, later)):
            self._has_finished.clear()
            await self._has_finished.wait()
        self._started = [group for group in self._started if group not in chosen]
        try:
            groups = [_result(group) for group in chosen]
            return await self._generator.trajectories.score_groups(groups, rollout.context)
        finally:
            for group in chosen:
                group.scored.set()

    def _later_steps(self, rollout: Rollout) -> list[int]:
        """Return the steps within reach, each once for every group that it takes."""
        wanted, steps = self._generator.groups_wanted, list[int]()
        cursor = rollout.cursor + wanted(rollout.cursor)
        for step in range(rollout.step + 1, min(rollout.step + self._staleness, self._steps) + 1):
            steps += [step] * wanted(cursor + len(steps))
        return steps

    def _choose(self, count: int, later: Sequence[int]) -> list[_StartedGroup]:
        """Return the oldest finished groups, if the later steps can take the rest in time."""
        finished = [group for group in self._started if group.result is not None]
        for group in finished:
            if isinstance(group.result, Exception) and not isinstance(group.result, NonFiniteError):
                raise group.result
        chosen = finished[:count]
        rest = (group for group in self._started if group not in chosen)
        in_time = all(step <= group.last_step for step, group in zip(later, rest, strict=False))
        return chosen if len(chosen) == count and in_time else []

    def _start(self, step: int) -> None:
        if self._to_restart:
            cursor = self._to_restart.pop(0)
        else:
            cursor, self._next_cursor = self._next_cursor, self._next_cursor + 1
        self._started.append(group := _StartedGroup(cursor, step + self._staleness))
        self._scheduler.start(self._play(group, step))

    async def _play(self, group: _StartedGroup, step: int) -> None:
        generator = self._generator
        prompts, n = [generator.seeded_prompt(step, group.cursor)], generator.method.group_size
        context = RewardContext(step - 1, self._steps)
        async with AsyncExitStack() as after_scoring:
            try:
                group.result = await generator.trajectories.generate(
                    prompts, n, generator.params, context, after_scoring, affinity=group.cursor
                )
            except Exception as error:
                group.result = error
            self._has_finished.set()
            await group.scored.wait()


def _result(group: _StartedGroup) -> Group:
    if isinstance(group.result, Exception):
        raise group.result
    assert group.result is not None
    return group.result
