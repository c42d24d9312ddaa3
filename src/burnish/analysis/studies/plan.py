"""Settle what a study leaves open, and list the jobs that it needs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from burnish.analysis.studies.arms import ArmPlan, finished_run, plan_arm
from burnish.analysis.studies.cache import CachedResult
from burnish.analysis.studies.job_scheduler import JobRequirements, StudyResources
from burnish.analysis.studies.jobs import CachedJob, EvalSpec, MeasuredStep, RunJob, measure_overlap
from burnish.analysis.studies.statistics import ComparisonPlan
from burnish.analysis.studies.study_dir import StudyDir
from burnish.config.overrides import with_settings
from burnish.config.study import Study
from burnish.evaluation.results import SUMMARY_FILE
from burnish.models import choose_hardware
from burnish.models.runtime import release_memory, without_progress_bars
from burnish.storage.summary import find_run
from burnish.utils.errors import InputError

_START_SEED = 0


@dataclass(frozen=True)
class StudyPlan:
    study: Study
    folder: StudyDir
    arms: list[ArmPlan]
    eval_spec: EvalSpec
    resources: StudyResources

    @property
    def comparisons(self) -> ComparisonPlan:
        metrics = {name: task.metric for name, task in self.arms[0].tasks.items()}
        steps = {arm.name: arm.steps for arm in self.arms}
        primary_tasks = self.study.primary_tasks or [*metrics]
        return ComparisonPlan(steps, metrics, primary_tasks, self.study.baseline)

    def run_job(self, arm: ArmPlan, seed: int) -> RunJob:
        folder = self.folder.run(arm.name, seed)
        recipe = with_settings(arm.recipe, {"train.seed": seed, "output": str(folder)})
        gpus = max(arm.gpus, self.eval_spec.gpus)
        needs = JobRequirements(gpus, recipe.parallel.processes, bool(recipe.engine.url))
        steps = [self._measured_step(arm, folder, step) for step in arm.steps]
        return RunJob(folder.name, needs, arm, recipe, steps, self.eval_spec, self.study.diff)

    def start_job(self, arm: ArmPlan) -> CachedJob | None:
        """Return the job that scores step 0 for all arms that start like this one.

        It takes its prompting from a finished run, so there is no job before there is such a run.
        """
        alike = [other.name for other in self.arms if other.start == arm.start]
        folders = (self.folder.run(name, seed) for name in alike for seed in self.study.seeds)
        run = next(filter(None, map(finished_run, folders)), None)
        if 0 not in self.study.checkpoints or run is None:
            return None
        paths = (self.folder.path / "starts" / name / SUMMARY_FILE for name in alike)
        results = [CachedResult.of(path, arm.start, self.eval_spec.precision) for path in paths]
        result = next((result for result in results if result.is_current), results[0])
        model = run.manifest["recipe"]["model"]["name"]
        score = partial(self.eval_spec.score, model, run.path, _START_SEED, arm)
        needs = JobRequirements(self.eval_spec.gpus)
        return CachedJob(f"{result.folder.name}-start", needs, result, score)

    def overlap_job(self, arm: ArmPlan) -> CachedJob | None:
        jobs = (self.run_job(arm, seed) for seed in sorted(self.study.seeds))
        runs = [run for job in jobs if job.is_done and (run := finished_run(job.folder))]
        if len(runs) < 2:
            return None
        eta, run_ids = self.study.diff.eta, [run.manifest["id"] for run in runs]
        result = CachedResult.of(self.folder.path / "overlaps" / f"{arm.name}.json", eta, run_ids)
        measure = partial(measure_overlap, arm.recipe.model, [run.model for run in runs], eta)
        return CachedJob(f"{arm.name}-overlap", JobRequirements(), result, measure)

    def _measured_step(self, arm: ArmPlan, run: Path, step: int) -> MeasuredStep:
        folder = run / "measured" / f"step-{step}"  # Removing the run removes these too.
        tasks = [task.fingerprint for task in arm.tasks.values()]
        summary = folder / "evaluation" / SUMMARY_FILE
        evaluation = CachedResult.of(summary, tasks, self.eval_spec.precision)
        diff = CachedResult.of(folder / "diff.json", self.study.diff.model_dump())
        return MeasuredStep(step, step == arm.steps[-1], evaluation, diff)


def plan_study(study: Study, folder: StudyDir, only_planning: bool = False) -> StudyPlan:
    earlier = folder.stored_result()
    with without_progress_bars():
        arms = [plan_arm(study, name, folder, only_planning) for name in study.arms]
    release_memory()
    eval_spec = _choose_eval_spec(study, arms, only_planning)
    on_gpus = eval_spec.device == "cuda" or any(arm.gpus for arm in arms)
    threads = earlier.threads if earlier and any(find_run(r.folder) for r in earlier.runs) else None
    plan = StudyPlan(study, folder, arms, eval_spec, choose_resources(study, on_gpus, threads))
    if problem := next(_problems(plan, only_planning), None):
        raise InputError(problem)
    return plan


def choose_resources(study: Study, on_gpus: bool, earlier_threads: int | None) -> StudyResources:
    """Runs that have begun keep their threads, since sums round differently with another count."""
    gpus = _visible_gpus() if on_gpus else []
    workers = max(1, len(gpus)) if study.workers == "auto" else study.workers
    threads = earlier_threads or max(1, torch.get_num_threads() // workers)
    return StudyResources(workers, threads, gpus)


def _choose_eval_spec(study: Study, arms: list[ArmPlan], only_planning: bool) -> EvalSpec:
    device, precision = study.evaluation.device, study.evaluation.precision
    devices = {arm.recipe.device for arm in arms}
    dtypes = {arm.recipe.precision for arm in arms}
    if device == "auto" and len(devices) == 1:
        (device,) = devices
    # Evaluating in bf16 would round away the small updates that another arm's precision keeps.
    shared = dtypes.pop().removesuffix("-pure") if len(dtypes) == 1 else "fp32"
    found = choose_hardware(device, "fp32", only_planning).device.type
    return EvalSpec(study.tasks, found, shared if precision == "auto" else precision)


def _visible_gpus() -> list[str]:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _problems(plan: StudyPlan, only_planning: bool) -> Iterator[str]:
    first, longest = plan.arms[0], max(arm.steps[-1] for arm in plan.arms)
    if (late := max(plan.study.checkpoints, default=0)) > longest:
        yield f"checkpoints: the runs end at step {longest}, so none has step {late}. Remove it."
    for arm in plan.arms:
        if arm.gpus > (gpus := len(plan.resources.gpus)) and not only_planning:
            yield f"arm {arm.name}: a run needs {arm.gpus} GPUs, but there are {gpus}."
        unlike = (n for n, task in arm.tasks.items() if task.rows_hash != first.tasks[n].rows_hash)
        for name in unlike:
            yield (
                f"task {name}: the arms {first.name} and {arm.name} would get different rows or "
                "rewards, so their scores cannot be compared. Give it its own data and reward."
            )
        for job in (plan.run_job(arm, seed) for seed in plan.study.seeds):
            for step in job.lost_steps():
                yield (
                    f"checkpoints: {job.folder} has passed step {step}, and its weights are not "
                    "there. Remove that step from the study, or remove the run to train it again."
                )
