"""The metrics of each step, as means over seeds with a band around them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from burnish.analysis.reports import plots
from burnish.analysis.reports.components import Chart, ReportSection, is_number
from burnish.analysis.reports.inputs import ReportInputs, ReportRun
from burnish.evaluation.intervals import Estimate

LENGTH_TITLES = {"response_length": "Mean length in training", "truncated_share": "Cut off"}
_EPISODE_TITLES = {
    "turns": "Turns per episode",
    "tool_calls": "Tool calls per episode",
    "tool_errors": "Tool errors",
    "out_of_turns_share": "Out of turns",
    "environment_failures": "Episodes whose environment failed",
    "agent_failures": "Episodes whose agent failed",
    "unscored": "Responses without a score",
}
_UPDATE_TITLES = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "margin": "Margin",
    "teacher_divergence": "Divergence from the teacher",
    "tied_share": "Groups whose rewards tie",
    "kl": "KL to the reference",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "sampler_gap": "Gap between sampler and trainer",
    "lr": "Learning rate",
}
# Every other metric is drawn, since a reward, an environment or an agent may have logged it.
_NOT_DRAWN = re.compile(
    r"(best_)?step|seconds(_(sampling|rewards|reference|teacher|critic|update))?|(sampled_)?tokens"
    r"|skipped|truncated|tied_groups|(mean_)?stale_updates|kl_coef|critic_lr|loss_scale"
)
_COUNTED_IF_ANY = ("_failures", "_timeouts")
_HELD_OUT_BOUND = re.compile(r"(eval_|test_).*_low")
_MAX_POINTS = 300


def training_section(inputs: ReportInputs) -> ReportSection:
    section = ReportSection("training", "Training", charts=list(curves(inputs, _titles(inputs))))
    if inputs.has_several_seeds:
        section.lead = "Lines are means over seeds, and bands reach from lowest to highest. "
    if (stride := _stride(inputs)) > 1:
        section.lead += f"Each point is the mean of {stride} steps."
    for run in inputs.runs:
        if skipped := sum(bool(line.get("skipped")) for line in run.lines):
            section.notes.append(f"{run.name} skipped updates in {skipped} of its steps.")
    if not section.charts:
        section.notes.append("No step has been recorded yet.")
    return section


def _titles(inputs: ReportInputs) -> dict[str, str]:
    """Return the rewards, the episodes' metrics, whatever else was logged, and the update's."""
    lines = (line for run in inputs.runs for line in run.lines)
    names = dict.fromkeys(name for line in lines for name in _training_metrics(line))
    known = _EPISODE_TITLES | _UPDATE_TITLES | LENGTH_TITLES
    others = [name for name in names if name not in known and not _NOT_DRAWN.fullmatch(name)]
    rewards = {name: name for name in others if name.startswith("reward_")}
    logged = {name: name for name in others if name != "reward"}
    return {"reward": "Reward"} | rewards | _EPISODE_TITLES | logged | _UPDATE_TITLES


def _training_metrics(line: Mapping[str, Any]) -> Iterator[str]:
    """Held-out scores come with intervals, unlike a test_pass_rate that a reward has logged."""
    scored = tuple(found[1] for name in line if (found := _HELD_OUT_BOUND.fullmatch(name)))
    return (name for name in line if not name.startswith(scored))


def curves(inputs: ReportInputs, titles: Mapping[str, str]) -> Iterator[Chart]:
    """Yield a chart for each of these metrics that any run has logged."""
    for metric, title in titles.items():
        bands = ((g.color, band(g.runs, metric, _stride(inputs))) for g in inputs.groups)
        if series := {color: points for color, points in bands if points}:
            yield Chart(title, plots.bands(series, metric))


def band(runs: Sequence[ReportRun], metric: str, stride: int) -> dict[float, Estimate]:
    """Return the mean and the range at each step, over the runs that got so far."""
    means: dict[float, list[float]] = defaultdict(list)
    last = max((run.steps for run in runs), default=0)
    for run in runs:
        bins = defaultdict(list)
        is_count = metric.endswith(_COUNTED_IF_ANY) and any(metric in line for line in run.lines)
        for line in run.lines:
            if is_number(value := line.get(metric, 0 if is_count else math.nan)):
                bins[min(last, math.ceil(line["step"] / stride) * stride)].append(value)
        for step, values in bins.items():
            means[step].append(fmean(values))
    return {step: Estimate(fmean(v), min(v), max(v)) for step, v in means.items()}


def _stride(inputs: ReportInputs) -> int:
    return max(1, math.ceil(inputs.steps / _MAX_POINTS))
