"""How well the model does on problems that it is not trained on."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from burnish.data import Problem
from burnish.evaluation.intervals import mean_estimate, share_estimate
from burnish.evaluation.responses import Group, outcomes_of
from burnish.evaluation.transcripts import Seeded
from burnish.seeds import derive_seed


def seeded(problems: Iterable[Problem], seed: int) -> Seeded:
    """Every evaluation of a run draws the same random numbers, so only the weights differ."""
    return [(derive_seed(seed, "eval", row), problem) for row, problem in enumerate(problems)]


def summarise(groups: Sequence[Group], grader: str | None) -> dict[str, float]:
    """Accuracy is the grader's verdict, or else that of a reward that only says 0 or 1."""
    outcomes = outcomes_of(groups)
    metrics = {
        "problems": len(groups),
        "response_length": fmean(len(outcome.transcript.tokens) for outcome in outcomes),
        "truncated": sum(outcome.transcript.ending == "length" for outcome in outcomes),
        "unscored": sum(outcome.unscored for outcome in outcomes),
    }
    metrics |= mean_over_problems("reward", [[o.score.reward for o in g] for g in groups])
    if grader:  # Partial credit is not a right answer.
        parts = [[o.score.parts.get(grader) for o in group] for group in groups]
        verdicts = [[None if p is None else float(p == 1) for p in group] for group in parts]
    else:
        verdicts = [[o.score.reward for o in group] for group in groups]
    binary = all(verdict in (0, 1, None) for group in verdicts for verdict in group)
    if binary and (shares := _problem_means(verdicts)):
        metrics |= share_estimate(shares).as_metrics("accuracy")
    return metrics


def mean_over_problems(name: str, groups: Iterable[Sequence[float | None]]) -> dict[str, float]:
    means = _problem_means(groups)
    return mean_estimate(means).as_metrics(name) if means else {}


def _problem_means(groups: Iterable[Sequence[float | None]]) -> list[float]:
    scored = ([score for score in group if score is not None] for group in groups)
    return [fmean(scores) for scores in scored if scores]
