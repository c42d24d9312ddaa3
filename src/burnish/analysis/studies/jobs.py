"""The jobs of a study, each of which runs in its own process."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.analysis import weights
from burnish.analysis.studies.arms import ArmPlan, finished_run, input_fingerprints
from burnish.analysis.studies.cache import CachedResult
from burnish.analysis.studies.job_scheduler import StudyJob
from burnish.config import Recipe
from burnish.config.model import ModelConfig
from burnish.config.study import DiffConfig
from burnish.config.tasks import TaskConfig
from burnish.evaluation.api import evaluate
from burnish.models.files.location import MODEL_MARKERS, locate
from burnish.models.runtime import release_memory
from burnish.runs.api import train
from burnish.runs.manifest import describe
from burnish.runs.plan.plan import Plan, open_plan
from burnish.storage import RunDir
from burnish.storage.atomic import atomic_write_text
from burnish.storage.summary import find_run
from burnish.utils import interrupt
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.errors import InputError
from burnish.utils.interrupt import stop_on_signals
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSpec:
    """How every model is evaluated."""

    tasks: list[TaskConfig]
    device: str
    precision: str

    @property
    def gpus(self) -> int:
        return int(self.device == "cuda")

    def score(self, model: str, run: Path, seed: int, arm: ArmPlan, to: CachedResult) -> None:
        with to.writing(), stop_on_signals(quietly=True):
            result = evaluate(
                model,
                self.tasks,
                seed=seed,
                device=self.device,
                precision=self.precision,
                output=to.folder,
                run=run,
                trust_remote_code=arm.recipe.model.trust_remote_code,
            )
            interrupt.check()
            for name, task in arm.tasks.items():
                if result.tasks[name].scoring != task.scoring:
                    raise InputError(
                        f"task {name}: its rows or rewards changed while the study ran. Run the "
                        "same command again, which scores every run alike."
                    )


@dataclass(frozen=True)
class MeasuredStep:
    """A step at which a run is measured."""

    step: int
    final: bool
    evaluation: CachedResult
    diff: CachedResult

    @property
    def is_done(self) -> bool:
        return self.evaluation.is_current and self.diff.is_current

    def model(self, run: Path) -> Path:
        return RunDir(run).model if self.final else RunDir(run).checkpoints.path(self.step)


@dataclass(frozen=True)
class TrainJob(StudyJob):
    arm: ArmPlan
    recipe: Recipe

    @property
    def folder(self) -> Path:
        return Path(self.recipe.output)

    def train(self, callbacks: Sequence[Any] = ()) -> None:
        """Train the run. A new run is first checked to have the inputs that the study planned."""
        if (run := find_run(folder := self.folder.absolute())) and run.has_progress:
            train(self.recipe, callbacks=callbacks)
            return
        with stop_on_signals(quietly=True):
            with open_plan(self.recipe, {}) as plan:
                inputs, sampled = input_fingerprints(describe(plan)), _sampled_fingerprints(plan)
            interrupt.check()
        _check_inputs(inputs, {k: v for k, v in self.arm.inputs.items() if v not in sampled})
        train(self.recipe, callbacks=callbacks)
        if run := find_run(folder):  # The edit may have come between the check and the run.
            _check_inputs(input_fingerprints(run.manifest), inputs)


@dataclass(frozen=True)
class RunJob(TrainJob):
    steps: list[MeasuredStep]
    eval_spec: EvalSpec
    diff: DiffConfig

    @property
    def is_done(self) -> bool:
        return bool(finished_run(self.folder)) and all(point.is_done for point in self.reached())

    def reached(self) -> list[MeasuredStep]:
        """Return the steps to measure. A run that stops early has a result, but not every step."""
        run = finished_run(self.folder)
        last = sum(1 for _ in run.metrics) if run else self.steps[-1].step
        return [point for point in self.steps if point.final or point.step <= last]

    def lost_steps(self) -> Iterator[int]:
        """Yield the steps that are still to be measured, but whose weights are gone."""
        if run := find_run(self.folder):
            saved, finished = max(run.checkpoints.steps(), default=0), finished_run(self.folder)
            for point in self.reached():
                passed = finished or (point.step < saved and not point.final)
                if passed and not point.is_done and not point.model(self.folder).is_dir():
                    yield point.step

    def perform(self) -> None:
        if not finished_run(self.folder):
            with chdir(Path.cwd()):  # A reward may leave another working folder.
                self.train()
        if self.recipe.train.keep_checkpoints != "all":
            checkpoints = RunDir(self.folder).checkpoints
            for step in checkpoints.steps():
                checkpoints.drop_optimizer(step)
        for point in self.reached():
            self._measure(point)

    def _measure(self, point: MeasuredStep) -> None:
        # With the run's own seed, the luck of sampling shows in the variance across seeds.
        seed, trust = self.recipe.train.seed, self.recipe.model.trust_remote_code
        model = point.model(self.folder)
        if not point.evaluation.is_current:
            release_memory()
            self.eval_spec.score(str(model), self.folder, seed, self.arm, point.evaluation)
        if not point.diff.is_current:
            release_memory()
            with ConsoleLogHandler():
                log.info("Comparing the weights of step %d with the start.", point.step)
            options = self.diff.model_dump()
            options |= {"seed": seed, "device": self.eval_spec.device} if self.diff.kl else {}
            base = _pinned(self.recipe.model)
            found = weights.diff(base, model, masters=True, trust_remote_code=trust, **options)
            _store(found.as_dict(), point.diff)


@dataclass(frozen=True)
class CachedJob(StudyJob):
    """A job that is done once `compute` has written its one result."""

    result: CachedResult
    compute: Callable[[CachedResult], None]

    @property
    def is_done(self) -> bool:
        return self.result.is_current

    def perform(self) -> None:
        self.compute(self.result)


def measure_overlap(base: ModelConfig, tuned: list[Path], eta: float, to: CachedResult) -> None:
    trust = base.trust_remote_code
    found = weights.diff(_pinned(base), tuned, eta=eta, masters=True, trust_remote_code=trust)
    assert found.overlap is not None
    _store(found.overlap.as_dict(), to)


def _check_inputs(found: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    for name in (name for name in wanted if found.get(name) != wanted[name]):
        raise InputError(
            f"{name} has changed since the study began, so this run would not be like the others. "
            "Undo the change and run the same command, or choose another output."
        )


def _sampled_fingerprints(plan: Plan) -> set[str]:
    """Return what a run of Burnish 0.1 would have recorded of these models."""
    models = plan.model, *plan.algorithm.frozen_models.values()
    return {model.sampled_fingerprint() for model in models}


def _pinned(model: ModelConfig) -> str:
    """Return the model's name or, if that stands for another revision, its cached folder."""
    if not model.revision:
        return model.name
    pinned = locate(model.name, model.revision, MODEL_MARKERS, "model.name")
    latest = locate(model.name, None, MODEL_MARKERS, "model.name")
    return model.name if pinned.commit == latest.commit else str(pinned.marker.parent)


def _store(content: Mapping[str, Any], to: CachedResult) -> None:
    with to.writing():
        atomic_write_text(to.path, json.dumps(redact(content)) + "\n")
