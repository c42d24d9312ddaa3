"""How well the model does on problems that it is not trained on."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from burnish.data import Problem
from burnish.evaluation.intervals import mean_estimate, share_estimate
from burnish.evaluation.responses import Judge
from burnish.rewards import Context
from burnish.sampling import Sample, SamplingSettings
from burnish.seeds import derive_seed


def evaluate(
    problems: Sequence[Problem],
    samples: int,
    judge: Judge,
    sample: Sample,
    settings: SamplingSettings,
    seed: int,
    context: Context,
) -> dict[str, float]:
    """Every evaluation of a run draws the same random numbers, so only the weights differ."""
    seeded = [(derive_seed(seed, "eval", row), problem) for row, problem in enumerate(problems)]
    groups = judge.attempt(seeded, samples, sample, settings, context)
    outcomes = [outcome for group in groups for outcome in group]
    metrics = {
        "problems": len(problems),
        "response_length": fmean(len(outcome.response.tokens) for outcome in outcomes),
        "truncated": sum(outcome.response.stop_reason == "length" for outcome in outcomes),
        "unscored": sum(outcome.score.reward is None for outcome in outcomes),
        **context.counts,
    }
    rewards = [[outcome.score.reward for outcome in group] for group in groups]
    if means := _problem_means(rewards):
        metrics |= mean_estimate(means).as_metrics("reward")
    # Accuracy is the math grader's verdict, or else that of a reward that only says 0 or 1.
    verdicts = [[o.score.parts.get("math", o.score.reward) for o in group] for group in groups]
    binary = all(verdict in (0, 1, None) for group in verdicts for verdict in group)
    if binary and (shares := _problem_means(verdicts)):
        metrics |= share_estimate(shares).as_metrics("accuracy")
    return metrics


def _problem_means(groups: Iterable[Sequence[float | None]]) -> list[float]:
    scored = ([score for score in group if score is not None] for group in groups)
    return [fmean(scores) for scores in scored if scores]
