"""Evaluate one model on some tasks, in a folder that keeps the work for later calls."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from burnish.config.engine import EngineConfig
from burnish.config.tasks import TaskConfig
from burnish.evaluation.engine import LazyEngine, check_servable
from burnish.evaluation.eval_model import EvalModel, held_out_of, recipe_of
from burnish.evaluation.held_out_rows import HeldOutRows
from burnish.evaluation.results import SUMMARY_FILE, Evaluation, read_evaluation
from burnish.evaluation.task_runner import TaskRunner
from burnish.evaluation.tasks import EvalContext, EvalTask, build_task
from burnish.models.runtime import without_progress_bars
from burnish.rewards import WeightedRewards
from burnish.storage.atomic import remove_partial_writes
from burnish.storage.lock import lock_dir
from burnish.utils.console import pluralize
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalRunner:
    tasks: Sequence[TaskConfig]
    seed: int
    engine: EngineConfig

    def evaluate(
        self, model: EvalModel, folder: Path, held_out: HeldOutRows | None = None
    ) -> Evaluation:
        given, folder = folder, folder.absolute()  # A reward may change the working folder.
        with without_progress_bars(), chdir(Path.cwd()), ExitStack() as stack:
            tasks = self._build_tasks(model, held_out or self._held_out(model), stack)
            stack.enter_context(lock_dir(folder, "another process is at work"))
            remove_partial_writes(folder)
            result = Evaluation(
                model=redact(model.name),
                step=model.step,
                seed=self.seed,
                precision=model.precision,
                engine=self.engine.name,
                weights=model.weights,
                tasks={},
                folder=folder,
            )
            earlier = _earlier(result)
            engine = LazyEngine(model, self.engine, tasks, folder, stack)
            for task in tasks:
                name, count = task.config.name, pluralize(len(task.problems), "problem")
                log.info("Evaluating %s on %s: %s.", model.name, name, count)
                key = repr([task.fingerprint, (self.seed, *engine.identity)]).encode()
                subfolder = f"{task.config.slug[:80]}-{xxhash.xxh3_64_hexdigest(key)}"
                runner = TaskRunner(task, engine.session(task), engine.slots(task), self.seed)
                scores = runner.run(folder / subfolder)
                result.tasks[name] = replace(scores, folder=given / subfolder)
            replace(result, tasks=earlier.tasks | result.tasks).save()
        return replace(result, folder=given)

    def compare(self, model: EvalModel, other: EvalModel, folder: Path | None) -> Evaluation:
        held_out = self._held_out(model, other)
        first = self.evaluate(model, folder or model.folder, held_out)
        # Another run's folder must not get a held_out score that is of this run's rows.
        foreign = other.step is not None and not other.is_of_run
        has_foreign_rows = foreign and any(task.is_held_out for task in self.tasks)
        apart = folder or has_foreign_rows or other.folder == model.folder
        second = self.evaluate(other, first.folder / "against" if apart else other.folder, held_out)
        compared = replace(first, against=second)
        compared.differences()  # It refuses results that cannot be paired.
        return compared

    def _held_out(self, *models: EvalModel) -> HeldOutRows | None:
        """Return the run's held-out rows, less those that any of these models was trained on."""
        run = models[0].run
        if run is None or not any(task.is_held_out for task in self.tasks):
            return None
        rows = held_out_of(run, models[0])
        for model in models:
            if model.source_run and model.source_run.path != run.path:
                rows = rows.without(held_out_of(model.source_run, model).training_keys)
        return rows

    def _build_tasks(
        self, model: EvalModel, held_out: HeldOutRows | None, stack: ExitStack
    ) -> list[EvalTask]:
        context = EvalContext(model.source, model.context, model.hardware.device.type)
        if model.run and held_out:
            recipe = recipe_of(model.run)
            recorded = WeightedRewards.recorded_fingerprints(model.run.manifest)
            context = replace(context, run=recipe, held_out=lambda: held_out, recorded=recorded)
        tasks = [build_task(config, context, stack) for config in self.tasks]
        if self.engine.changed("lockstep") and not any(t.generator.multi_turn for t in tasks):
            raise InputError(
                "engine.lockstep: only an environment or an agent has turns. Remove it."
            )
        for task in (task for task in tasks if task.generator.multi_turn):
            task.generator.scheduler.lockstep = self.engine.lockstep
        if self.engine.is_server:
            check_servable(model, self.engine, tasks)
        return tasks


def _earlier(new: Evaluation) -> Evaluation:
    """Return the folder's evaluation if it was made in the same way, so that its tasks stay."""
    if not (new.folder / SUMMARY_FILE).exists():
        return new
    old, same = read_evaluation(new.folder), ("weights", "seed", "precision", "engine")
    return old if all(getattr(old, key) == getattr(new, key) for key in same) else new
