"""Run steps to the end, with the records, evaluations and checkpoints that go between them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from burnish.errors import BurnishError, Interrupted, NonFiniteError, TrainingError, WriteError
from burnish.evaluation.intervals import Estimate
from burnish.model.saving import save_policy
from burnish.runs import Checkpoint, RunFolder
from burnish.training.display import Display
from burnish.training.online import OnlineTrainer
from burnish.training.plan import Plan
from burnish.training.result import BASELINE_PREFIX, EVAL_PREFIX

log = logging.getLogger(__name__)

_IDLE_STEPS_BEFORE_WARNING = 5
_NEW_RUN = "To go on with changes, give that checkpoint as model.name, with another output."


@dataclass(frozen=True)
class Position:
    step: int = 0
    """Steps done."""
    cursor: int = 0
    """Rows taken from the data."""
    skipped_in_a_row: int = 0


class Loop:
    def __init__(
        self,
        plan: Plan,
        trainer: OnlineTrainer,
        folder: RunFolder,
        display: Display,
        check: Callable[[], None],
        checkpoint: Checkpoint | None,
    ) -> None:
        self._plan, self._trainer, self._folder = plan, trainer, folder
        self._display, self._check, self._settings = display, check, plan.recipe.train
        self._at = Position(**checkpoint.state["position"]) if checkpoint else Position()
        self._saved_step = self._at.step
        self._idle_steps = 0
        if checkpoint:
            trainer.learner.load(checkpoint.path, checkpoint.state["learner"])

    def run(self) -> None:
        baseline, every = self._saving_on_failure(self._begin), self._settings.save_every
        while self._at.step < self._plan.steps:
            self._saving_on_failure(lambda: self._step(baseline))
            self._stop_if_diverged()
            # Saving during a non-finite streak could push out the last good checkpoint.
            due = self._at.step // every > self._saved_step // every
            if due and not self._at.skipped_in_a_row:
                self._save_checkpoint()
        self._save_checkpoint()
        self._folder.save_model(self._save_policy)

    def _begin(self) -> dict[str, float]:
        """Evaluate the untrained model; or, on resume, finish an evaluation that was cut short."""
        if self._at.step == 0:
            return self._evaluate(BASELINE_PREFIX)
        last = list(self._folder.metrics)[-1:]
        if last and f"{EVAL_PREFIX}problems" not in last[0] and (scores := self._evaluate()):
            self._folder.metrics.amend_last(scores)
        return {}

    def _step(self, baseline: Mapping[str, float]) -> None:
        self._check()
        at = self._at
        result = self._trainer.step(at.step + 1, at.cursor)
        metrics = result.metrics | (dict(baseline) if at.step == 0 else {})
        streak = at.skipped_in_a_row + 1 if metrics["skipped"] else 0
        self._at = Position(at.step + 1, at.cursor + result.rows_used, streak)
        self._display.step(metrics, self._plan.steps)
        self._warn_about(metrics)
        try:
            metrics |= self._evaluate()
        finally:
            self._folder.samples.append(result.samples)
            self._folder.metrics.append([metrics])

    def _evaluate(self, prefix: str = EVAL_PREFIX) -> dict[str, float]:
        """The held-out metrics, if they are due."""
        step, every = self._at.step, self._plan.recipe.eval.every
        due = step in (0, self._plan.steps) or (every and step % every == 0)
        if not due or "eval" not in self._plan.data:
            return {}
        log.info("Evaluating on %d held-out prompts.", len(self._plan.data["eval"].problems))
        try:
            scores = self._trainer.evaluate(step)
        except NonFiniteError as error:
            raise NonFiniteError(f"At step {step}, {error}. {self._advice()}") from None
        name = "accuracy" if "accuracy" in scores else "reward"
        if estimate := Estimate.from_metrics(scores, name):
            log.info(
                "Held-out %s at step %d: %s", name, step, estimate.describe(name == "accuracy")
            )
        return {prefix + key: value for key, value in scores.items()}

    def _warn_about(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        if metrics["skipped"]:
            log.warning("Step %d was not finite, so its update was skipped.", step)
        if unscored := metrics.get("unscored"):
            log.warning("Step %d: %d responses got no score, and were left out.", step, unscored)
        self._idle_steps = self._idle_steps + 1 if metrics["grad_norm"] == 0 else 0
        if self._idle_steps == min(_IDLE_STEPS_BEFORE_WARNING, self._plan.steps):
            log.warning(
                "For %d steps no group has had signal: all responses to a prompt got the same "
                "reward, so there is nothing to learn from. See %s.",
                self._idle_steps,
                self._folder.samples.path,
            )

    def _stop_if_diverged(self) -> None:
        streak = self._at.skipped_in_a_row
        if streak >= min(self._settings.max_skipped, self._plan.steps):
            raise NonFiniteError(f"{streak} steps in a row were not finite. {self._advice()}")

    def _advice(self) -> str:
        kept = f"{self._folder.checkpoints.path(self._saved_step)} is intact. "
        remedy = "Lower optimizer.lr, or use a precision with more range, such as bf16 or fp32."
        return f"{kept}{remedy} {_NEW_RUN}" if self._saved_step else remedy

    def _saving_on_failure(self, work: Callable[[], Any]) -> Any:
        """An interrupt, a broken reward or a lack of signal leaves good weights, so keep them."""
        learner = self._trainer.learner
        version = learner.weight_version
        try:
            return work()
        except torch.OutOfMemoryError:
            if learner.weight_version == version:
                self._save_checkpoint()
            raise TrainingError(
                "The device ran out of memory. Lower train.micro_batch_tokens or engine.slots, "
                "or set train.gradient_checkpointing=true; the run resumes with such changes."
            ) from None
        except (NonFiniteError, WriteError):
            raise
        except BurnishError as error:
            self._save_checkpoint()
            if self._saved_step:
                error.add_note(f"Saved {self._folder.checkpoints.path(self._saved_step)}.")
                if not isinstance(error, Interrupted):
                    error.add_note(_NEW_RUN)
            raise

    def _save_checkpoint(self) -> None:
        if self._at.step == self._saved_step:
            return

        def write(folder: Path) -> dict[str, Any]:
            self._save_policy(folder)
            return {"position": asdict(self._at), "learner": self._trainer.learner.save(folder)}

        keep = self._settings.keep_checkpoints
        self._folder.save_checkpoint(self._at.step, write, None if keep == "all" else keep)
        self._saved_step = self._at.step

    def _save_policy(self, folder: Path) -> None:
        with self._trainer.learner.exact_weights() as policy:
            trained = (p.detach() for p in policy.parameters() if p.requires_grad)
            if not all(weight.sum(dtype=torch.float32).isfinite() for weight in trained):
                raise NonFiniteError(f"The weights are no longer finite. {self._advice()}")
            save_policy(policy, self._plan.source, folder)
