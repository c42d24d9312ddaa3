"""Write a run's checkpoints in the background, one at a time."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from burnish.algorithms.common.base import Algorithm
from burnish.storage import RunDir
from burnish.storage.atomic import discard
from burnish.trainer.checkpoint import Checksums, write_checkpoint
from burnish.utils.background import run_in_background
from burnish.utils.errors import WriteError

# A small checkpoint is on disk within this time, and then a crash in the next step cannot cost it.
_GRACE_SECONDS = 0.25


class Checkpointer:
    """A checkpoint counts once every rank's files are on disk and its folder is in place.

    Only then are older ones pruned. That happens in the background too, so it does not wait for
    the end of a step. `on_saved` is called later, on the thread that calls `poll` or `wait`.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        folder: RunDir,
        step: int,
        on_saved: Callable[[int], None],
    ) -> None:
        self._algorithm, self._folder, self._on_saved = algorithm, folder, on_saved
        self.begun_step = self.saved_step = step
        self._pending: Future[None] | None = None
        self._committing, self._is_abandoned = Lock(), False

    def begin(self, step: int, state: Mapping[str, Any], best: int | None, will_wait: bool) -> None:
        """Take the models' present values, after waiting for the checkpoint before."""
        self.wait()
        try:
            stored, parts = self._folder.begin_checkpoint(
                step, lambda draft: self._write(draft, will_wait)
            )
        except Exception:
            self._discard(step)
            raise
        self.begun_step, whole = step, {**state, **stored}
        self._pending = run_in_background(lambda: self._commit(step, whole, parts, best))
        wait([self._pending], None if will_wait else _GRACE_SECONDS)
        self.poll()

    def poll(self) -> None:
        """If a write has ended, report it or raise its error."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if pending := self._pending:
            wait([pending])
            self._pending = None
            pending.result()
            self.saved_step = self.begun_step
            self._on_saved(self.saved_step)

    def abandon(self) -> None:
        """Leave any write uncommitted, since the run is about to give up its folder's lock."""
        with self._committing:
            self._is_abandoned = True

    def _write(
        self, draft: Path, will_wait: bool
    ) -> tuple[dict[str, Any], dict[Path, Future[Checksums]]]:
        state, parts = self._algorithm.save(draft), {}
        for index, (key, trainer) in enumerate(self._algorithm.trainers.items()):
            place = Path(key if index else "")
            (draft / place).mkdir(exist_ok=True)
            state[key], parts[place] = write_checkpoint(trainer.worker, draft / place, will_wait)
        return state, parts

    def _commit(
        self,
        step: int,
        state: Mapping[str, Any],
        parts: Mapping[Path, Future[Checksums]],
        best: int | None,
    ) -> None:
        settings = self._algorithm.run.recipe.train
        keep = None if settings.keep_checkpoints == "all" else settings.keep_checkpoints
        with self._committing:
            if self._is_abandoned:
                return
            try:
                checksums = {
                    str(place / name): checksum
                    for place, part in parts.items()
                    for name, checksum in part.result().items()
                }
                self._folder.commit_checkpoint(step, state, checksums)
            except Exception:
                self._discard(step)
                raise
            self._folder.checkpoints.prune(keep, best, settings.keep_steps)

    def _discard(self, step: int) -> None:
        with suppress(WriteError):  # The folder itself may be gone.
            discard(self._folder.checkpoints.path(step))
