"""Read what the jobs have left on disk, and collect it into the study's result."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.analysis.studies import result
from burnish.analysis.studies.arms import ArmPlan
from burnish.analysis.studies.plan import StudyPlan
from burnish.analysis.studies.result import ArmEstimate, CheckpointRecord, RunRecord, StudyResult
from burnish.analysis.studies.statistics import RunScore, estimate_fields, over_seeds
from burnish.config.study import Study
from burnish.evaluation.intervals import cluster_scores
from burnish.evaluation.results import CORPUS_BLEU, read_evaluation
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact
from burnish.utils.user_code.loader import function_name

_Scores = dict[tuple[str, int, str | None, str], dict[int, RunScore]]
"""Scores by arm, step, task and metric, and then by seed. The weights' metrics have no task."""


def collect_results(
    plan: StudyPlan, status: result.StudyStatus, failures: Mapping[str, str]
) -> StudyResult:
    comparisons, seeds, settings = plan.comparisons, plan.study.seeds, stored_settings(plan.study)
    runs = [_run_record(plan, arm, seed, failures) for arm in plan.arms for seed in seeds]
    ends = {arm.name: arm.steps[-1] for arm in plan.arms}
    estimates, main_scores = list(_start_estimates(plan)), {}
    for (arm, step, task, metric), by_seed in _read_scores(runs, comparisons.metrics).items():
        key = {"arm": arm, "step": step, "final": step == ends[arm], "task": task, "metric": metric}
        estimates.append(ArmEstimate.model_validate(key | over_seeds(by_seed, metric)))
        if task and metric == comparisons.metrics[task]:
            main_scores[arm, step, task] = by_seed
    order = [None, *comparisons.metrics]
    estimates.sort(key=lambda estimate: (order.index(estimate.task), estimate.step))
    unfinished = {run.arm for run in runs if run.status == "pending"}
    return StudyResult(
        folder=plan.folder.path,
        status=status,
        settings=settings,
        arms=[
            result.ArmRecord(name=name, overrides=settings["arms"][name], steps=steps)
            for name, steps in ends.items()
        ],
        seeds=seeds,
        tasks=dict(comparisons.metrics),
        precision=plan.eval_spec.precision,
        threads=plan.resources.threads,
        power=comparisons.power(len(seeds)),
        runs=runs,
        scores=[estimate for estimate in estimates if estimate.task],
        comparisons=comparisons.compare(main_scores, unfinished),
        weights=[estimate for estimate in estimates if not estimate.task],
        overlaps=list(_overlaps(plan)),
        failures=[
            result.FailureRecord(job=job, error=error, log=plan.folder.log(job))
            for job, error in failures.items()
        ],
    )


def stored_settings(study: Study) -> dict[str, Any]:
    def in_words(value: Any) -> str:
        if callable(value):
            return f"<function {function_name(value)}>"
        return str(value) if isinstance(value, Path) else f"<{type(value).__name__}>"

    return redact(study.model_dump(mode="json", fallback=in_words))


def _run_record(plan: StudyPlan, arm: ArmPlan, seed: int, failures: Mapping[str, str]) -> RunRecord:
    job, checkpoints = plan.run_job(arm, seed), []
    if 0 in plan.study.checkpoints:
        start = plan.start_job(arm)
        scored = start.result.folder if start and start.is_done else None
        checkpoints += [CheckpointRecord(step=0, final=False, evaluation=scored)]
    checkpoints += [
        CheckpointRecord(
            step=point.step,
            final=point.final,
            model=model if (model := point.model(job.folder)).is_dir() else None,
            evaluation=point.evaluation.folder if point.evaluation.is_current else None,
            diff=point.diff.path if point.diff.is_current else None,
        )
        for point in job.reached()
    ]
    return RunRecord(
        arm=arm.name,
        seed=seed,
        folder=job.folder,
        status="complete" if job.is_done else "failed" if job.name in failures else "pending",
        checkpoints=checkpoints,
    )


def _read_scores(runs: list[RunRecord], tasks: Iterable[str]) -> _Scores:
    scores: _Scores = defaultdict(dict)
    for run in (run for run in runs if run.status == "complete"):
        for point in run.checkpoints:
            if point.evaluation and point.diff:
                for task, metric, score in task_scores(point.evaluation, tasks):
                    scores[run.arm, point.step, task, metric][run.seed] = score
                diff = _read(point.diff)
                diff["kl"] = diff["kl"] and diff["kl"]["value"]
                for metric in (name for name in result.WEIGHT_METRICS if diff[name] is not None):
                    scores[run.arm, point.step, None, metric][run.seed] = RunScore(diff[metric])
    return scores


def task_scores(evaluation: Path, tasks: Iterable[str]) -> Iterator[tuple[str, str, RunScore]]:
    results = read_evaluation(evaluation).tasks
    for name in tasks:
        for metric, estimate in (task := results[name]).metrics.items():
            by_problem = () if metric == CORPUS_BLEU else task.by_problem[metric]
            if task.chats and by_problem:
                by_problem = [*cluster_scores(by_problem, task.chats)]
            if math.isfinite(estimate.value):
                yield name, metric, RunScore(estimate.value, by_problem)


def _start_estimates(plan: StudyPlan) -> Iterator[ArmEstimate]:
    for arm in plan.arms:
        if (job := plan.start_job(arm)) and job.is_done:
            results = read_evaluation(job.result.folder).tasks
            for task, metric in ((t, m) for t in arm.tasks for m in results[t].metrics):
                key = {"arm": arm.name, "step": 0, "final": False, "task": task, "metric": metric}
                if math.isfinite((estimate := results[task].metrics[metric]).value):
                    yield ArmEstimate.model_validate(key | estimate_fields(estimate))


def _overlaps(plan: StudyPlan) -> Iterator[result.OverlapRecord]:
    for arm in plan.arms:
        if (job := plan.overlap_job(arm)) and job.is_done:
            fields = _read(job.result.path) | {"arm": arm.name, "details": job.result.path}
            yield result.OverlapRecord.model_validate(fields)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is damaged. Remove it, and run the study again.") from None
