"""Scores with their intervals, and a study's paired differences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from burnish.analysis.reports import components, plots
from burnish.analysis.reports.components import Cell, Chart, ReportSection, ReportTable, is_number
from burnish.analysis.reports.inputs import ReportInputs, ReportRun, RunGroup
from burnish.analysis.studies.result import Comparison, StudyResult, describe_power
from burnish.evaluation.intervals import Estimate, estimates_in, mean_estimate
from burnish.storage.summary import eval_metrics_of, held_out_scores
from burnish.utils.console import pluralize


class ScoreKey(NamedTuple):
    source: str
    metric: str
    rows: str = ""
    """A hash that tells apart tasks with the same name but other problems."""

    @property
    def title(self) -> str:
        return f"{self.source}: {self.metric.replace('_', ' ')}"


class GroupScore(NamedTuple):
    estimate: Estimate
    seeds: int
    variance: float | None = None


ScoresByGroup = dict[ScoreKey, dict[str, dict[int, GroupScore]]]
"""Scores by key, group and step."""
_RunScores = dict[tuple[ScoreKey, int], Estimate]
"""One run's scores, by key and step."""


def scores_section(inputs: ReportInputs) -> ReportSection:
    scores = _study_scores(inputs.study) if inputs.study else scores_of_runs(inputs.groups)
    section = ReportSection("scores", "Scores")
    if not scores:
        advice = "Set data.eval or eval.tasks before training, or run `burnish eval` on the run."
        section.notes.append(f"Nothing has been scored. {'' if inputs.study else advice}")
        return section
    over_seeds = " or over seeds, whichever is wider" if inputs.has_several_seeds else ""
    section.lead = f"Intervals are 95%, over problems{over_seeds}."
    if inputs.study:
        section.lead += f" Every model was evaluated in {inputs.study.precision}."
    for key, by_group in scores.items():
        series: plots.Series = {
            group.color: {step: score.estimate for step, score in by_step.items()}
            for group in inputs.groups
            if (by_step := by_group.get(group.name))
        }
        section.charts.append(Chart(key.title, plots.intervals(series, key.metric)))
    section.tables.append(_scores_table(inputs, scores))
    section.notes += _evaluation_notes(inputs.runs)
    return section


def scores_of_runs(groups: Sequence[RunGroup]) -> ScoresByGroup:
    scores: ScoresByGroup = defaultdict(lambda: defaultdict(dict))
    for group in groups:
        runs = [_run_scores(run) for run in group.runs]
        for key, step in dict.fromkeys(pair for run in runs for pair in run):
            estimates = [run[key, step] for run in runs if (key, step) in run]
            scores[key][group.name][step] = _over_seeds(estimates, key.metric)
    return scores


def _study_scores(study: StudyResult) -> ScoresByGroup:
    scores: ScoresByGroup = defaultdict(lambda: defaultdict(dict))
    for item in study.scores:
        score = GroupScore(item.estimate, len(item.by_seed), item.variance)
        scores[ScoreKey(str(item.task), item.metric)][item.arm][item.step] = score
    return scores


def _run_scores(run: ReportRun) -> _RunScores:
    stages = [("Held-out", line["step"], eval_metrics_of(line)) for line in run.lines]
    if run.lines:
        held_out = held_out_scores(run.lines)
        stages += [("Held-out", 0, held_out.before), ("Test", held_out.step, held_out.test)]
    # The tasks that were evaluated during training are in the metrics too, under these prefixes.
    during = (e for e in run.evaluations if e.folder.name.startswith("training-"))
    task_prefixes = tuple({f"{task.folder.name}_" for e in during for task in e.tasks.values()})
    scores = {
        (ScoreKey(source, metric), step): estimate
        for source, step, metrics in stages
        for metric, estimate in estimates_in(metrics)
        if not metric.startswith(task_prefixes)
    }
    for evaluation in run.evaluations:
        for task in evaluation.tasks.values():
            source = f"{task.name}, {pluralize(task.counts['problems'], 'problem')}"
            for metric, estimate in task.metrics.items():
                if is_number(estimate.value):
                    scores[ScoreKey(source, metric, task.rows), evaluation.step or 0] = estimate
    return scores


def _over_seeds(estimates: Sequence[Estimate], metric: str) -> GroupScore:
    if len(estimates) == 1:
        return GroupScore(estimates[0], seeds=1)
    mean = mean_estimate([estimate.value for estimate in estimates])
    low = min(mean.low, fmean(estimate.low for estimate in estimates))
    high = max(mean.high, fmean(estimate.high for estimate in estimates))
    if components.in_percent(metric):
        low, high = max(0.0, low), min(1.0, high)
    return GroupScore(Estimate(mean.value, low, high), len(estimates))


def _evaluation_notes(runs: Sequence[ReportRun]) -> Iterator[str]:
    settings: dict[tuple[str, str], str] = {}
    for name, evaluation in ((run.name, e) for run in runs for e in run.evaluations):
        for task in evaluation.tasks.values():
            used = repr([task.settings, task.scoring, evaluation.precision])
            if settings.setdefault((task.name, task.rows), used) != used:
                yield f"The scores on {task.name} come from unlike settings, rewards or precisions."
            if unscored := task.counts["unscored"]:
                # Only the results that record their scoring have counted these against the model.
                fate = "count as not right" if task.scoring else "are left out. Evaluate again"
                yield (
                    f"{name}, {task.name} at step {evaluation.step}: "
                    f"{pluralize(unscored, 'response')} had no score, and {fate}."
                )


def _scores_table(inputs: ReportInputs, scores: ScoresByGroup) -> ReportTable:
    rows, by_run = [], {run.name: _run_scores(run) for run in inputs.runs if not inputs.study}
    for key, by_group in scores.items():
        for group in (group for group in inputs.groups if group.name in by_group):
            by_step, latest = by_group[group.name], max(by_group[group.name])
            steps, base, tuned = [latest], by_step.get(0), by_step[latest] if latest else None
            if tuned and not inputs.study:
                steps, tuned = _final_score(group, by_run, key, latest)
            row = [Cell(key.title), Cell(group.name, color=group.color)]
            row += [Cell.of(s.estimate, key.metric) if s else Cell("-") for s in (base, tuned)]
            row += [Cell(", ".join(map(str, steps))), Cell(str(tuned.seeds) if tuned else "-")]
            if inputs.study:
                variance = tuned.variance if tuned else None
                row.append(Cell("-" if variance is None else f"{variance:.2e}"))
            rows.append(row)
    headings = ["Score", "Arm" if inputs.study else "Run", "Base", "Tuned", "Step", "Seeds"]
    return ReportTable([*headings, "Variance"] if inputs.study else headings, rows)


def _final_score(
    group: RunGroup, by_run: Mapping[str, _RunScores], key: ScoreKey, latest: int
) -> tuple[list[int], GroupScore]:
    """Return the steps of the runs' results, which may differ by seed, and their joint score."""
    steps, estimates = set(), []
    for run in group.runs:
        step = run.best_step if (key, run.best_step) in by_run[run.name] else latest
        if step and (estimate := by_run[run.name].get((key, step))):
            steps.add(step)
            estimates.append(estimate)
    return sorted(steps), _over_seeds(estimates, key.metric)


def verdicts_section(study: StudyResult) -> ReportSection:
    primary = [comparison for comparison in study.comparisons if comparison.verdict]
    section = ReportSection("verdicts", "Which arm is better?")
    if not primary:
        section.notes.append("The study has no two arms to compare yet.")
        return section
    section.lead = describe_power(study.power, len(study.seeds))
    for task, metric in study.tasks.items():
        if rows := {_arms(c): c.estimate for c in primary if c.task == task and c.estimate}:
            title = f"{task}: difference in {metric}"
            section.charts.append(Chart(title, plots.differences(rows, metric)))
    section.tables.append(_comparisons_table(primary))
    if others := [comparison for comparison in study.comparisons if not comparison.verdict]:
        section.tables.append(_comparisons_table(others, "Other differences, which get no verdict"))
    return section


def _arms(comparison: Comparison) -> str:
    return f"{comparison.arm} \N{MINUS SIGN} {comparison.against}"


def _comparisons_table(comparisons: Sequence[Comparison], folded_title: str = "") -> ReportTable:
    rows = [
        [
            Cell(f"{item.task}: {item.metric}"),
            Cell(_arms(item)),
            Cell(str(item.step or "final")),
            Cell.of(item.estimate, item.metric, sign="+") if item.estimate else Cell("-"),
            Cell(f"{item.winner} wins" if item.winner else item.verdict or "-", item.note or ""),
        ]
        for item in comparisons
    ]
    family = pluralize(comparisons[0].family, "comparison")
    caption = f"Paired by seed, with 95% intervals corrected for {family}."
    headings = ["Score", "Arms", "Step", "Difference", "Verdict"]
    return ReportTable(headings, rows, folded_title, caption, folded=bool(folded_title))
