"""Train a sweep's runs with the study's scheduler, rank them, and copy the winner."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from math import comb
from pathlib import Path

from burnish.analysis.reports.api import report
from burnish.analysis.studies.arms import ArmPlan, finished_run, plan_arm
from burnish.analysis.studies.collect import stored_settings, task_scores
from burnish.analysis.studies.job_scheduler import JobRequirements, StudyScheduler
from burnish.analysis.studies.jobs import TrainJob
from burnish.analysis.studies.plan import choose_resources
from burnish.analysis.studies.statistics import RunScore, over_seeds, paired_difference
from burnish.analysis.studies.study_dir import StudyDir
from burnish.analysis.sweeps.grid import Grid
from burnish.analysis.sweeps.result import (
    REPORT_FILE,
    RESULT_FILE,
    RankedArm,
    SweepResult,
    stored_threads,
)
from burnish.config.overrides import with_settings
from burnish.config.serialization import dump_yaml
from burnish.evaluation.intervals import Estimate
from burnish.models.runtime import release_memory, without_progress_bars
from burnish.runs.callbacks import Event
from burnish.runs.early_stopping import EarlyStopping
from burnish.runs.task_evaluator import evaluation_folder
from burnish.storage import RunDir
from burnish.storage.atomic import atomic_write, atomic_write_json, atomic_write_text
from burnish.storage.run_dir import MANIFEST_FILE
from burnish.storage.summary import EVAL_PREFIX, find_run, held_out_scores
from burnish.utils.console import pluralize
from burnish.utils.errors import InputError, did_you_mean, report_write_errors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepJob(TrainJob):
    metric: str

    @property
    def is_done(self) -> bool:
        return bool(finished_run(self.folder))

    def perform(self) -> None:
        with chdir(Path.cwd()):  # A reward may leave another working folder.
            self.train(callbacks=[self])
        checkpoints = RunDir(self.folder).checkpoints
        if self.recipe.train.keep_checkpoints != "all":
            for step in checkpoints.steps()[:-1]:  # The last is enough to train further.
                checkpoints.drop_optimizer(step)

    def on_evaluate(self, event: Event) -> None:
        """Keep each row's score, by which the runs are paired."""
        if event.step == 0 and self.metric not in event.metrics:
            advice = did_you_mean(self.metric, event.metrics)
            raise InputError(f"metric: this run has no {self.metric}. {advice}")
        with report_write_errors(path := _scores_file(event.path, event.step)):
            path.parent.mkdir(parents=True, exist_ok=True)
        atomic_write_json(path, event.row_scores)

    def score(self) -> RunScore | None:
        """Return the score of the run's result, if it has one."""
        run, name = finished_run(self.folder), self.metric.removeprefix(EVAL_PREFIX)
        if not run or (scores := held_out_scores(list(run.metrics))).after.get(name) is None:
            return None
        slugs = {task.name: task.slug for task in self.recipe.eval.tasks}
        tasks = task_scores(evaluation_folder(run, scores.step), slugs) if slugs else ()
        rows = {f"eval_{slugs[task]}_{metric}": score.by_problem for task, metric, score in tasks}
        with suppress(OSError, ValueError):  # A run that was finished by hand has no such file.
            rows |= json.loads(_scores_file(run.path, scores.step).read_bytes())
        return RunScore(scores.after[name], rows.get(self.metric, ()))


def run_sweep(grid: Grid) -> SweepResult:
    study, folder = grid.study, StudyDir(grid.study.output)
    with without_progress_bars():
        arms = [plan_arm(study, name, folder, only_planning=False) for name in study.arms]
    release_memory()
    resources = choose_resources(study, any(arm.gpus for arm in arms), stored_threads(folder.path))
    for problem in _problems(grid, arms, len(resources.gpus)):
        raise InputError(problem)
    jobs = [_job(arm, seed, folder, grid.metric) for seed in study.seeds for arm in arms]
    scheduler = StudyScheduler(resources, folder.log)
    result = SweepResult(
        folder.path, grid.metric, study.seeds, resources.threads, [], scheduler.failures
    )
    atomic_write_json(folder.path / RESULT_FILE, result.as_dict())
    left, total = sum(not job.is_done for job in jobs), pluralize(len(jobs), "run")
    log.info("%d of %s to do, ranked by %s.", left, total, grid.metric)
    scheduler.run(lambda: jobs, lambda: None)
    if ranking := _rank(grid, jobs):
        best = folder.run(ranking[0].name, study.seeds[0])
        winner = _copy_run(best, folder.path / f"winner-{best.name}")
        notes = [*_notes(grid, ranking[0], best)]
        result = replace(result, ranking=ranking, winner=winner, notes=notes)
    for job in (job for job in jobs if job.is_done and not job.score()):
        result.notes.append(f"{job.name} ended without {grid.metric}, so its arm is not ranked.")
    atomic_write_json(folder.path / RESULT_FILE, result.as_dict())
    if begun := [job.folder for job in jobs if find_run(job.folder)]:
        report(begun, folder.path / REPORT_FILE, weights=False)
    return result


def _problems(grid: Grid, arms: Sequence[ArmPlan], gpus: int) -> Iterator[str]:
    for arm in arms:
        if arm.gpus > gpus:
            yield f"arm {arm.name}: a run needs {arm.gpus} GPUs, but there are {gpus}."
        if not grid.of_task and not arm.held_out:
            yield f"arm {arm.name}: no held-out row is left to rank it by. Give other data.eval."
        if not grid.of_task and arm.held_out != arms[0].held_out:
            yield (
                f"The arms {arms[0].name} and {arm.name} would be scored on different held-out "
                "rows or tokens, so they cannot be ranked. Give all the same data.eval, or rank "
                "by a metric of one of eval.tasks."
            )


def _job(arm: ArmPlan, seed: int, folder: StudyDir, metric: str) -> SweepJob:
    run = folder.run(arm.name, seed)
    recipe = with_settings(arm.recipe, {"train.seed": seed, "output": str(run)})
    needs = JobRequirements(arm.gpus, recipe.parallel.processes, bool(recipe.engine.url))
    return SweepJob(run.name, needs, arm, recipe, metric)


def _scores_file(run: Path, step: int) -> Path:
    return run / "measured" / f"step-{step}" / "rows.json"


def _rank(grid: Grid, jobs: Sequence[SweepJob]) -> list[RankedArm]:
    """An arm that failed on a seed is left out, since that run might have been its worst."""
    scores: dict[str, dict[int, RunScore]] = {name: {} for name in grid.study.arms}
    for job in jobs:
        if score := job.score():
            scores[job.arm.name][job.recipe.train.seed] = score
    kind, settings = grid.metric.rpartition("_")[2], stored_settings(grid.study)["arms"]
    whole = (name for name in scores if len(scores[name]) == len(grid.study.seeds))
    fields = {name: over_seeds(scores[name], kind) for name in whole}
    order = sorted(fields, key=lambda name: -_sign(grid) * fields[name]["mean"])
    return [
        RankedArm(
            name,
            settings[name],
            Estimate.of(*(fields[name][key] for key in ("mean", "low", "high"))),
            paired_difference(scores[name], scores[order[0]], comb(len(scores), 2)) if i else None,
        )
        for i, name in enumerate(order)
    ]


def _sign(grid: Grid) -> int:
    """Return 1 if a higher score is better, and else -1."""
    settings = grid.study.recipe_of(next(iter(grid.study.arms))).eval
    goal = settings.goal if settings.best == grid.metric else "auto"
    return EarlyStopping(with_settings(settings, {"best": grid.metric, "goal": goal})).sign


def _notes(grid: Grid, best: RankedArm, run: Path) -> Iterator[str]:
    scores = held_out_scores(list(RunDir(run).metrics))
    before = scores.before.get(grid.metric.removeprefix(EVAL_PREFIX))
    if before is not None and _sign(grid) * (best.score.value - before) <= 0:
        yield f"Even the best arm is no better than the starting model, which scores {before:.4g}."
    arms = grid.study.arms
    for key, value in arms[best.name].items():
        tried = {v for arm in arms.values() if type(v := arm[key]) in (int, float)}
        if len(tried) > 2 and type(value) in (int, float) and value in (min(tried), max(tried)):
            yield f"The best {key} is at an end of the range, so try a value beyond {value}."


def _copy_run(run: Path, to: Path) -> Path:
    """Copy it, so that training further leaves the sweep as it is. An earlier copy is kept."""

    def copy(source: str, target: str) -> None:
        with suppress(OSError):
            if source.endswith(".safetensors"):  # These are never changed in place.
                os.link(source, target)
                return
        shutil.copy2(source, target)

    if not to.exists():
        with atomic_write(to) as draft:
            shutil.copytree(run, draft, copy_function=copy)
            recipe = json.loads((run / MANIFEST_FILE).read_bytes())["recipe"] | {"output": str(to)}
            atomic_write_text(draft / "recipe.yaml", dump_yaml(recipe))
    return to
