"""How well the model does on problems that it is not trained on."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from burnish.data import Prompt
from burnish.evaluation.intervals import row_metrics
from burnish.evaluation.metrics import fill_missing
from burnish.rollouts.trajectory import Group, SeededPrompts, flatten_groups
from burnish.utils.seeds import derive_seed


def with_eval_seeds(problems: Iterable[Prompt], seed: int) -> SeededPrompts:
    """Seed the problems alike in every evaluation of a run, so that only the weights differ."""
    return [(derive_seed(seed, "eval", row), problem) for row, problem in enumerate(problems)]


def validation_metrics(
    groups: Sequence[Group], grader: str | None, overlong: int = 0
) -> dict[str, Any]:
    """Return the reward and the accuracy, by the grader or by a reward that only says 0 or 1.

    `overlong` more problems were too long to be asked, and count as unscored.
    """
    trajectories, unasked = flatten_groups(groups), [[None] * len(groups[0])] * overlong
    metrics = {
        "problems": len(groups) + overlong,
        "response_length": fmean(len(trajectory.tokens) for trajectory in trajectories),
        "truncated": sum(trajectory.finish_reason == "length" for trajectory in trajectories),
        "unscored": sum(t.unscored for t in trajectories) + sum(map(len, unasked)),
    }
    verdicts = rewards = [[t.score.reward for t in group] for group in groups]
    if means := _problem_means([*rewards, *unasked]):
        metrics |= row_metrics("reward", means)
    if grader:  # Partial credit is not a right answer.
        parts = [[t.score.parts.get(grader) for t in group] for group in groups]
        verdicts = [[None if p is None else float(p == 1) for p in group] for group in parts]
    binary = all(verdict in (0, 1, None) for group in verdicts for verdict in group)
    if binary and (fractions := _problem_means([*verdicts, *unasked])):
        metrics |= row_metrics("accuracy", fractions)
    return metrics


def divergence_metrics(name: str, groups: Sequence[Sequence[float | None]]) -> dict[str, Any]:
    """Estimate a divergence. Lower is better, so a missing one counts as the highest found."""
    negated = [[None if value is None else -value for value in group] for group in groups]
    means = [-mean for mean in _problem_means(negated)]
    return row_metrics(name, means) if means else {}


def _problem_means(groups: Sequence[Sequence[float | None]]) -> list[float]:
    return [fmean(scores) for scores in fill_missing(groups) if scores]
