"""Hand each step its rollout, which was sampled `engine.lag` steps earlier.

Rewards stay on the caller's thread. With servers, training overlaps with the newest rollout.
"""

import logging
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from burnish.rollouts.rollout import NoSignal, Rollout, RolloutGenerator
from burnish.rollouts.stored import read_rollouts, write_rollouts
from burnish.storage.checkpoints import PENDING_FOLDER
from burnish.trainer import Sampler, Trainer
from burnish.utils.errors import BurnishError, NonFiniteError
from burnish.utils.timer import Timer

log = logging.getLogger(__name__)

_ROLLOUTS_FILE, _WEIGHTS_FOLDER = "rollouts.json", "weights"


class RolloutQueue:
    def __init__(
        self, generator: RolloutGenerator, trainer: Trainer, sampler: Sampler, steps: int
    ) -> None:
        self._generator, self._trainer, self._sampler = generator, trainer, sampler
        self._steps, self._lag = steps, generator.recipe.engine.lag
        self._queue: deque[Rollout] = deque()
        self._interrupted: tuple[BurnishError, int] | None = None
        """Why the newest rollout was not finished, and the version of the weights that it needs."""
        self._stored_weights: tuple[Path, int] | None = None
        """After a resume, those weights and their version."""
        self._no_signal: NoSignal | None = None
        """It ends the sampling at once, and the run when the queue is empty."""

    @contextmanager
    def take(self, step: int, cursor: int, timer: Timer) -> Iterator[Rollout]:
        """Sample the rollouts that are due, and yield this step's for the block to learn from."""
        self.raise_if_interrupted()
        servers, version = self._sampler.servers, self._trainer.weight_version
        if self._stored_weights and servers and servers.keeps_copy:
            _finish(self._generate(step, cursor, timer, self._stored_weights))
        self._stored_weights = None
        last, in_flight = min(step + self._lag, self._steps), None
        with ExitStack() as stack:
            while (due := step + len(self._queue)) <= last and not (self._no_signal or in_flight):
                job = stack.enter_context(closing(self._generate(step, cursor, timer)))
                if servers and not servers.spec.sleeps and step < due == last:
                    next(in_flight := job, None)
                else:
                    _finish(job)
            if self._no_signal and not self._queue:
                raise self._no_signal
            yield self._queue[0]
            try:
                _finish(in_flight or ())
            except BurnishError as error:
                # The weights have moved, so the step must be recorded before this is raised.
                self._interrupted = error, version
        self._queue.popleft()

    def raise_if_interrupted(self) -> None:
        if self._interrupted:
            raise self._interrupted[0]

    def save(self, checkpoint: Path) -> dict[str, Any]:
        if not (self._queue or self._interrupted):
            return {}
        (folder := checkpoint / PENDING_FOLDER).mkdir()
        write_rollouts(folder / _ROLLOUTS_FILE, self._queue)
        servers, version = self._sampler.servers, None
        # Without a copy of its weights, a resumed run samples that rollout with the checkpoint's.
        if self._interrupted and servers and servers.keeps_copy:
            servers.weight_sync.keep_last(folder / _WEIGHTS_FOLDER)
            version = self._interrupted[1]
        return {"pending": {"weight_version": version}}

    def load(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        if pending := state.get("pending"):
            folder = checkpoint / PENDING_FOLDER
            self._queue.extend(read_rollouts(folder / _ROLLOUTS_FILE, self._generator, self._steps))
            if (version := pending["weight_version"]) is not None:
                self._stored_weights = folder / _WEIGHTS_FOLDER, version

    def _generate(
        self, step: int, cursor: int, timer: Timer, weights: tuple[Path, int] | None = None
    ) -> Generator[None]:
        """Add the next rollout to the queue. It pauses once, when the rollout has been started.

        The queue's first rollout is for `step`, and starts at `cursor`.
        """
        step, cursor = step + len(self._queue), cursor + sum(queued.rows for queued in self._queue)
        generator, scheduler = self._generator, self._generator.trajectories.scheduler
        version = weights[1] if weights else self._trainer.weight_version
        rollout = generator.new_rollout(step, cursor, version, self._steps)
        try:
            with (
                timer.timing("sampling"),
                self._sampler.serving(generator.params, weights) as session,
                scheduler.serving(session),
            ):
                started = scheduler.start(generator.generate(rollout))
                yield
                scheduler.result(started, timer)
        except NoSignal as error:
            self._no_signal = error
            return
        except NonFiniteError as error:
            log.warning("Step %d: %s.", step, error)
        self._queue.append(rollout)


def _finish(job: Any) -> None:
    deque(job, maxlen=0)
