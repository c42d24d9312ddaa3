"""Turn each run's scores into means, paired differences and verdicts.

A score is uncertain twice over: another seed would train another model, and another draw of
problems would test it differently. Each interval is the wider of the two that these give.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev, variance
from typing import Any, NamedTuple

from scipy.special import nctdtr, stdtrit

from burnish.analysis.studies.result import Comparison
from burnish.evaluation.intervals import Estimate, is_proportion, mean_estimate, proportion_estimate

_ALPHA = 0.05
# If a run either learns or collapses, two pairs agree by luck one time in eight.
_MIN_SEEDS = 3
_EFFECT_SIZE = 3
_DIGITS = 12  # Beyond these, scores differ only by the order of their sums.


class RunScore(NamedTuple):
    value: float
    by_problem: Sequence[float | None] = ()
    """Each problem's score, or each chat's. It is empty if the value is not their mean."""


ScoresBySeed = Mapping[tuple[str, int, str], Mapping[int, RunScore]]
"""Scores by arm, step and task, and then by seed."""


class _Contrast(NamedTuple):
    arm: str
    against: str
    task: str
    step: int | None
    """The step, or None for the arms' results."""


@dataclass(frozen=True)
class ComparisonPlan:
    """What is compared. It is fixed before any score is seen, and a failure does not shrink it."""

    steps: Mapping[str, Sequence[int]]
    """Each arm's steps after 0, of which the last is its result."""
    metrics: Mapping[str, str]
    """Each task's main metric."""
    primary_tasks: Collection[str]
    baseline: str | None = None

    @property
    def family(self) -> int:
        """The number of verdicts."""
        return sum(map(self._is_primary, self._contrasts()))

    def power(self, seeds: int) -> float:
        """Return the power of the test over seeds, if the differences are normal."""
        if seeds < _MIN_SEEDS or not self.family:
            return 0.0
        critical = _critical_t(seeds, _ALPHA / self.family)
        missed = float(nctdtr(seeds - 1, _EFFECT_SIZE * math.sqrt(seeds), critical))
        return 1.0 if math.isnan(missed) else 1 - missed  # SciPy gives NaN far out in the tail.

    def compare(self, scores: ScoresBySeed, unfinished: Collection[str] = ()) -> list[Comparison]:
        """Compare the arms. `unfinished` ones get no verdict, since each early look adds risk."""
        return [self._compare(contrast, scores, unfinished) for contrast in self._contrasts()]

    def _contrasts(self) -> list[_Contrast]:
        pairs = [(later, earlier) for earlier, later in combinations(self.steps, 2)]
        if self.baseline:
            pairs = [(arm, self.baseline) for arm in self.steps if arm != self.baseline]
        return [
            _Contrast(arm, against, task, step)
            for task in self.metrics
            for arm, against in pairs
            for step in (*sorted({*self.steps[arm][:-1]} & {*self.steps[against][:-1]}), None)
        ]

    def _is_primary(self, contrast: _Contrast) -> bool:
        return contrast.step is None and contrast.task in self.primary_tasks

    def _compare(
        self, contrast: _Contrast, scores: ScoresBySeed, unfinished: Collection[str]
    ) -> Comparison:
        arm, against, task, step = contrast
        family = self.family if self._is_primary(contrast) else len(self._contrasts())
        steps = [step or self.steps[name][-1] for name in (arm, against)]
        first = scores.get((arm, steps[0], task), {})
        second = scores.get((against, steps[1], task), {})
        seeds, alpha = sorted(first.keys() & second.keys()), _ALPHA / family
        gaps = [_subtract(first[seed], second[seed]) for seed in seeds]
        found = _difference(gaps, alpha) if gaps else Estimate(math.nan, -math.inf, math.inf)
        verdict, note = None, None
        if self._is_primary(contrast):
            note = "runs remain" if {arm, against} & {*unfinished} else _caveat(gaps, alpha)
            ahead, behind = (first, second) if found.value > 0 else (second, first)
            if not note and found.verdict != "inconclusive" and behind.keys() - ahead.keys():
                note = "the better arm has runs without a score"  # They may be its worst.
            verdict = "inconclusive" if note else found.verdict
        return Comparison(
            arm=arm,
            against=against,
            step=steps[0] if steps[0] == steps[1] else None,
            final=step is None,
            task=task,
            metric=self.metrics[task],
            seeds=seeds,
            difference=_finite(found.value),
            low=_finite(found.low),
            high=_finite(found.high),
            family=family,
            verdict=verdict,
            note=note,
        )


def over_seeds(scores: Mapping[int, RunScore], metric: str) -> dict[str, Any]:
    """Return the numeric fields of an `ArmEstimate`."""
    values = [score.value for score in scores.values()]
    estimates = [mean_estimate(values)] if len(values) > 1 else []
    if problems := _problem_means(list(scores.values())):
        estimates += [(proportion_estimate if is_proportion(metric) else mean_estimate)(problems)]
    low = min((estimate.low for estimate in estimates), default=-math.inf)
    high = max((estimate.high for estimate in estimates), default=math.inf)
    if is_proportion(metric):
        low, high = max(0.0, low), min(1.0, high)
    return estimate_fields(Estimate(fmean(values), low, high)) | {
        "variance": variance(values) if len(values) > 1 else None,
        "by_seed": dict(zip(scores, values, strict=True)),
    }


def estimate_fields(estimate: Estimate) -> dict[str, Any]:
    bounds = {"low": _finite(estimate.low), "high": _finite(estimate.high)}
    return {"mean": estimate.value, **bounds, "variance": None, "by_seed": {}}


def paired_difference(
    first: Mapping[int, RunScore], second: Mapping[int, RunScore], family: int
) -> Estimate:
    """Return `first` minus `second`. With one seed, the interval is over problems alone."""
    both = [(first[seed], second[seed]) for seed in first]
    if len({len(score.by_problem) for pair in both for score in pair}) > 1:
        both = [(RunScore(a.value), RunScore(b.value)) for a, b in both]
    return _difference([_subtract(a, b) for a, b in both], _ALPHA / family, len(both) > 1)


def _subtract(first: RunScore, second: RunScore) -> RunScore:
    pairs = zip(first.by_problem, second.by_problem, strict=True)
    gaps = [None if a is None or b is None else a - b for a, b in pairs]
    return RunScore(round(first.value - second.value, _DIGITS), gaps)


def _difference(gaps: Sequence[RunScore], alpha: float, with_seeds: bool = True) -> Estimate:
    values = [gap.value for gap in gaps]
    margin = _margin(values, alpha) if with_seeds else 0.0
    if problems := _problem_means(gaps):
        # McNemar's continuity correction, for when only a few problems differ.
        smallest = min((abs(gap) for gap in problems if gap), default=0.0)
        margin = max(margin, _margin(problems, alpha) + smallest / len(problems))
    mean, margin = fmean(values), margin or math.inf
    return Estimate(mean, mean - margin, mean + margin)


def _caveat(gaps: Sequence[RunScore], alpha: float) -> str | None:
    """Return what makes a t test unsafe on these differences, if anything does."""
    if len(gaps) < _MIN_SEEDS:
        return f"fewer than {_MIN_SEEDS} seeds"
    sign_test = 2.0 ** (1 - len(gaps))
    if len({gap.value for gap in gaps}) == 1 and sign_test > alpha:
        return "no variance across seeds"
    return None


def _problem_means(scores: Sequence[RunScore]) -> list[float]:
    by_problem = zip(*(score.by_problem for score in scores), strict=True)
    known = ([value for value in values if value is not None] for values in by_problem)
    return [round(fmean(values), _DIGITS) for values in known if values]


def _margin(values: Sequence[float], alpha: float) -> float:
    if len(values) < 2:
        return math.inf
    return _critical_t(len(values), alpha) * stdev(values) / math.sqrt(len(values))


def _critical_t(count: int, alpha: float) -> float:
    return float(stdtrit(count - 1, 1 - alpha / 2))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
