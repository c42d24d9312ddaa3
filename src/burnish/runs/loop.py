"""Run an algorithm's steps, with the records, evaluations and checkpoints that go between them."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from burnish.config.data import Split
from burnish.config.engine import EngineConfig
from burnish.evaluation.intervals import BY_ROW
from burnish.evaluation.showcase import SHOWCASE_SLOTS, showcase
from burnish.rollouts.rollout import NoSignal
from burnish.runs.callbacks import Callbacks, Event
from burnish.runs.checkpointer import Checkpointer
from burnish.runs.diagnostics import Diagnostics
from burnish.runs.early_stopping import EarlyStopping
from burnish.runs.manifest import ACCEPT_FLAG
from burnish.runs.plan.plan import Plan
from burnish.runs.progress import ProgressDisplay
from burnish.runs.result import headline
from burnish.runs.task_evaluator import evaluate_tasks, forget_evaluations_after
from burnish.runs.tracking.dispatch import Trackers
from burnish.storage import Checkpoint, RunDir, summary
from burnish.trainer import Sampler
from burnish.utils import interrupt
from burnish.utils.console import pluralize
from burnish.utils.errors import (
    InputError,
    Interrupted,
    NonFiniteError,
    ServiceUnavailable,
    TrainingError,
    WriteError,
)

log = logging.getLogger(__name__)

_SAVED = "on_checkpoint"
_NEW_RUN = "To go on with changes, give that checkpoint as model.name, with another output."
_MENDED = f"If you change the reward, environment or agent, add {ACCEPT_FLAG} to resume from there."


@dataclass(frozen=True)
class TrainState:
    step: int = 0
    """The number of steps that are done."""
    cursor: int = 0
    """The number of rows that have been taken from the data."""
    skipped_in_a_row: int = 0


class Loop:
    def __init__(
        self,
        plan: Plan,
        folder: RunDir,
        checkpoint: Checkpoint | None,
        *,
        display: ProgressDisplay,
        trackers: Trackers,
        callbacks: Callbacks,
    ) -> None:
        self._plan, self._algorithm, self._folder = plan, plan.algorithm, folder
        self._display, self._trackers, self._callbacks = display, trackers, callbacks
        self._settings, self._trainer = plan.recipe.train, plan.algorithm.trainer
        self._state = TrainState(**checkpoint.state["position"]) if checkpoint else TrainState()
        self._checkpointer = Checkpointer(plan.algorithm, folder, self._state.step, self._saved)
        self._saved_at = time.monotonic()
        self._early_stopping, self._is_stopped = EarlyStopping(plan.recipe.eval), False
        self._diagnostics = Diagnostics(plan.steps, folder.samples.path)
        self._updates_at_state = self._algorithm.updates_applied
        forget_evaluations_after(folder, self._state.step)

    def run(self) -> None:
        try:
            self._run()
        except Exception:
            with suppress(TrainingError):  # The first failure is the one to report.
                self._checkpointer.wait()
            raise
        finally:
            self._checkpointer.abandon()

    def _run(self) -> None:
        try:
            cause = self._train()
        except NoSignal as error:
            cause = str(error)
        if cause:
            log.info("Stopping early: %s", cause)
            self._folder.manifest[summary.STOPPED_EARLY] = cause
            if not summary.eval_metrics_of(list(self._folder.metrics)[-1]):
                with self._saving_on_failure():
                    self._amend(scores := self._evaluate(last=True))
                self._early_stopping.update({"step": self._state.step, **scores})
        self._save_checkpoint()
        self._finish()
        if self._plan.recipe.showcase.prompts:
            self._showcase()

    def _train(self) -> str | None:
        """Take the steps that are left, and return the cause if it stops before the last."""
        settings, evaluation = self._settings, self._plan.recipe.eval
        with self._saving_on_failure():
            self._notify("on_start")
            baseline = self._begin()
        while self._state.step < self._plan.steps:
            if self._early_stopping.should_stop:
                return f"{evaluation.best} has not improved in {evaluation.patience} evaluations."
            if self._is_stopped and self._state.step:
                return "a callback stopped it."
            with self._saving_on_failure():
                self._step(baseline)
                self._checkpointer.poll()
            step, streak = self._state.step, self._state.skipped_in_a_row
            if streak >= min(settings.max_skipped, self._plan.steps):
                raise NonFiniteError(f"{streak} steps in a row were not finite. {self._advice()}")
            due = step // settings.save_every > self._checkpointer.begun_step // settings.save_every
            due |= time.monotonic() - self._saved_at > 60 * (settings.save_minutes or math.inf)
            # Saving during a non-finite streak could push out the last good checkpoint.
            if (due and not streak) or step in (
                self._early_stopping.best_step,
                *settings.keep_steps,
            ):
                # The callback's trainer must still have the weights that its checkpoint has.
                self._save_checkpoint(step == self._plan.steps or self._callbacks.has(_SAVED))
        return None

    def _begin(self) -> dict[str, float]:
        """Evaluate the untrained model or, on resume, finish an evaluation that was cut short."""
        stopping = self._early_stopping
        if self._state.step == 0:
            baseline = self._evaluate(summary.BASELINE_PREFIX)
            stopping.check_metric([key.removeprefix(summary.BASELINE_PREFIX) for key in baseline])
            return baseline
        lines = list(self._folder.metrics)
        if lines and not summary.eval_metrics_of(lines[-1]):
            self._amend(scores := self._evaluate())
            lines[-1] |= scores
        changes = self._folder.manifest.get(summary.REWARD_CHANGES, ())
        # Scores under an earlier reward do not compare with those under this one.
        since = changes[-1]["step"] if changes and not stopping.follows_a_task else 0
        for line in (line for line in lines if line["step"] > since):
            stopping.update(line)
        return {}

    def _step(self, baseline: Mapping[str, float]) -> None:
        interrupt.check()
        state = self._state
        result = self._algorithm.step(state.step + 1, state.cursor)
        metrics = result.metrics | (dict(baseline) if state.step == 0 else {})
        streak = state.skipped_in_a_row + 1 if metrics["skipped"] else 0
        self._state = TrainState(state.step + 1, state.cursor + result.rows_used, streak)
        self._updates_at_state = self._algorithm.updates_applied
        self._display.step(metrics, self._plan.steps)
        self._diagnostics.update(metrics)
        try:
            metrics |= self._evaluate()
        finally:
            self._folder.samples.append(result.samples)
            self._folder.metrics.append([metrics])
            self._trackers.report(metrics, last=self._state.step == self._plan.steps)
        self._early_stopping.update(metrics)
        self._notify("on_step", metrics)

    def _evaluate(self, prefix: str = summary.EVAL_PREFIX, last: bool = False) -> dict[str, float]:
        """Return the held-out metrics, if they are due."""
        step, every = self._state.step, self._plan.eval_every
        if not (last or step in (0, self._plan.steps) or (every and step % every == 0)):
            return {}
        scores, by_row = self._score("eval", step)
        if self._plan.tasks:
            sampler = self._algorithm.idle_sampler() or self._local_sampler
            with self._advising(step):
                scores |= evaluate_tasks(self._plan, sampler, self._folder, step)
        if scores:
            named = [{summary.EVAL_PREFIX + k: v for k, v in d.items()} for d in (scores, by_row)]
            self._notify("on_evaluate", named[0], row_scores=named[1])
        return {prefix + key: value for key, value in scores.items()}

    def _score(self, split: Split, step: int) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the metrics, and for each mean the rows' own scores."""
        if split not in self._plan.data:
            return {}, {}
        label = "Held-out" if split == "eval" else "Test"
        log.info(
            "Evaluating on %s.", pluralize(len(self._plan.data[split]), f"{label.lower()} row")
        )
        with self._advising(step):
            scores = self._algorithm.evaluate(split, step)
        for name, text in headline(scores).items():
            log.info("%s %s at step %d: %s", label, name, step, text)
        by_row = {k.removesuffix(BY_ROW): scores.pop(k) for k in [*scores] if k.endswith(BY_ROW)}
        return scores, by_row

    def _finish(self) -> None:
        """Go back to the best weights, score the test rows, and write the result."""
        best = self._restore_best()
        scores, _ = self._score("test", best or self._state.step)
        tested = {summary.TEST_PREFIX + key: value for key, value in scores.items()}
        self._amend(({summary.BEST_STEP: best} if best else {}) | tested)
        with self._advising():
            self._folder.save_model(self._trainer.write_model)
        self._trackers.finished()
        self._notify("on_end", list(self._folder.metrics)[-1], self._folder.model)

    def _restore_best(self) -> int | None:
        best, checkpoints = self._early_stopping.best_step, self._folder.checkpoints
        if best is None or self._plan.recipe.eval.finish_with == "last":
            return None
        if best != self._state.step:
            path = checkpoints.path(best)
            if not checkpoints.is_intact(best):
                log.warning("%s was best, but is gone or damaged; keeping the last weights.", path)
                return self._state.step
            log.info("Finishing with the weights of step %d, which was best.", best)
            self._trainer.load_weights(path)
        return best

    def _showcase(self) -> None:
        sampler = self._algorithm.idle_sampler()
        # A server's context is sized for training's prompts, and may not hold these.
        with (
            sampler if sampler and not sampler.servers else self._local_sampler
        ).serving() as sample:
            replies = list(showcase(self._plan.recipe, self._plan.model, sample))
        self._folder.showcase.replace(replies)
        for reply in replies:
            log.info("\n".join(f"{key}: {text}" for key, text in reply.items() if text) + "\n")

    @cached_property
    def _local_sampler(self) -> Sampler:
        return self._trainer.sampler(EngineConfig(slots=SHOWCASE_SLOTS))

    def _amend(self, additions: Mapping[str, float]) -> None:
        if additions:
            self._folder.metrics.update_last(additions)
            self._trackers.report({"step": self._state.step, **additions}, last=True)

    def _notify(
        self,
        hook: str,
        metrics: Mapping[str, Any] | None = None,
        path: Path | None = None,
        **more: Any,
    ) -> None:
        def stop() -> None:
            self._is_stopped = True

        event = Event(
            step=self._state.step,
            steps=self._plan.steps,
            metrics=deepcopy(metrics or {}),
            path=path or self._folder.path,
            trainer=self._trainer,
            stop=stop,
            **more,
        )
        self._callbacks(hook, event)
        self._updates_at_state = self._algorithm.updates_applied  # A callback may train, too.

    def _save_checkpoint(self, wait: bool = True) -> None:
        step, mid_step = self._state.step, self._algorithm.updates_applied != self._updates_at_state
        self._checkpointer.wait()
        if step != self._checkpointer.begun_step and not mid_step:
            state = {"position": asdict(self._state)}
            with self._advising():
                self._checkpointer.begin(step, state, self._early_stopping.best_step, wait)
            self._saved_at = time.monotonic()

    def _saved(self, step: int) -> None:
        self._trackers.checkpointed()
        if self._callbacks.has(_SAVED):
            self._notify(_SAVED, path=self._folder.checkpoints.path(step))

    @property
    def _saved_step(self) -> int:
        """The newest checkpoint's step, once any that is being written is on disk."""
        self._checkpointer.wait()
        return self._checkpointer.saved_step

    @contextmanager
    def _advising(self, step: int | None = None) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            cause = error if step is None else f"At step {step}, {error}."
            raise NonFiniteError(f"{cause} {self._advice()}") from None

    def _advice(self) -> str:
        kept = f"{self._folder.checkpoints.path(self._saved_step)} is intact. "
        remedy = "Lower optimizer.lr, or use a precision with more range, such as bf16 or fp32."
        return f"{kept}{remedy} {_NEW_RUN}" if self._saved_step else remedy

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """An interrupt, a broken reward or a mistake in code leaves good weights, so keep them."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._save_checkpoint()
            raise TrainingError(
                "The device ran out of memory. Lower train.max_memory or train.micro_batch_tokens, "
                "or set train.gradient_checkpointing=true; the run resumes with such changes."
            ) from None
        except (NonFiniteError, NoSignal, WriteError):
            raise
        except Exception as error:
            self._save_checkpoint()
            if self._saved_step:
                error.add_note(f"Saved {self._folder.checkpoints.path(self._saved_step)}.")
                if self._algorithm.rollouts and isinstance(error, InputError | ServiceUnavailable):
                    error.add_note(_MENDED)
                elif not isinstance(error, Interrupted | ServiceUnavailable):
                    error.add_note(_NEW_RUN)
            if self._saved_step < self._state.step:
                error.add_note(
                    f"Some weights had already moved in step {self._state.step + 1}, so nothing "
                    f"after step {self._saved_step} could be saved."
                )
            raise
