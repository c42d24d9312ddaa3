"""95% intervals. They are over problems, since responses to one problem are not independent."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

Verdict = Literal["higher", "lower", "inconclusive"]

BY_ROW = "_by_row"
_QUANTILE = 0.975
_Z = statistics.NormalDist().inv_cdf(_QUANTILE)
_DIGITS = 14  # Beyond these, rounding would pass for a spread.


@dataclass(frozen=True)
class Estimate:
    """A mean, and the bounds of its 95% interval."""

    value: float
    low: float
    high: float

    def as_metrics(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any], name: str) -> Self | None:
        if metrics.get(name) is None:
            return None
        return cls.of(metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"])

    @classmethod
    def of(cls, value: float, low: float | None, high: float | None) -> Self:
        """Return an estimate in which a bound of None is infinite."""
        return cls(value, -math.inf if low is None else low, math.inf if high is None else high)

    def as_json(self) -> dict[str, Any]:
        """Return the fields, with None for NaN and infinity, which JSON lacks."""
        return {key: value if math.isfinite(value) else None for key, value in vars(self).items()}

    @property
    def verdict(self) -> Verdict:
        """What the interval says, if this is a difference."""
        return "higher" if self.low > 0 else "lower" if self.high < 0 else "inconclusive"

    def describe(self, percent: bool) -> str:
        form = ".1%" if percent else ".4g"
        if (self.low, self.high) == (-math.inf, math.inf):
            return f"{self.value:{form}} (too few rows for an interval)"
        return f"{self.value:{form}} (95% interval {self.low:{form}} to {self.high:{form}})"


def estimates_in(metrics: Mapping[str, Any]) -> Iterator[tuple[str, Estimate]]:
    """Yield the metrics that have intervals, less a reward that only repeats the accuracy."""
    for name, value in metrics.items():
        repeats = name == "reward" and value == metrics.get("accuracy")
        is_finite = isinstance(value, int | float) and math.isfinite(value)
        if is_finite and not repeats and {f"{name}_low", f"{name}_high"} <= metrics.keys():
            yield name, Estimate.of(value, metrics[f"{name}_low"], metrics[f"{name}_high"])


def mean_estimate(scores: Sequence[float]) -> Estimate:
    """Return the mean with Student's t interval. One problem alone bounds nothing."""
    from scipy.special import stdtrit  # Here, so that a launcher or a refusal need not wait for it.

    mean, count = statistics.fmean(scores), len(scores)
    if count < 2:
        return Estimate(mean, -math.inf, math.inf)
    margin = float(stdtrit(count - 1, _QUANTILE)) * statistics.stdev(scores) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def row_metrics(name: str, scores: Sequence[float]) -> dict[str, Any]:
    """Return a metric's mean and interval, and the scores themselves for pairing two runs."""
    estimate = (proportion_estimate if is_proportion(name) else mean_estimate)(scores)
    return {**estimate.as_metrics(name), name + BY_ROW: scores}


def ratio_estimate(totals: Sequence[float], counts: Sequence[int]) -> Estimate:
    """Return a mean over tokens from each row's total and count, with an interval over rows."""
    ratio = math.fsum(totals) / sum(counts)
    return replace(mean_estimate(influences(totals, counts)), value=ratio)


def cluster_scores(scores: Sequence[float | None], chats: Sequence[int]) -> list[float]:
    """Return a value for each chat, such that their mean is that of the turns, and varies like it.

    `chats` numbers the chat of each score, and is empty if all are apart. None is passed over.
    """
    if not chats:
        return [score for score in scores if score is not None]
    turns = defaultdict(list)
    for chat, score in zip(chats, scores, strict=True):
        if score is not None:
            turns[chat].append(score)
    totals, counts = [*map(math.fsum, turns.values())], [*map(len, turns.values())]
    return [round(value, _DIGITS) for value in influences(totals, counts)] if turns else []


def influences(totals: Sequence[float], counts: Sequence[int]) -> list[float]:
    """To first order, the ratio of the two sums varies as the mean of these does."""
    ratio, mean_count = math.fsum(totals) / sum(counts), statistics.fmean(counts)
    return [ratio + (t - ratio * n) / mean_count for t, n in zip(totals, counts, strict=True)]


def proportion_estimate(fractions: Sequence[float]) -> Estimate:
    """Return the mean of each problem's fraction of right responses, with Wilson's interval.

    Fractions between 0 and 1 vary less than coin flips, and so count as more trials.
    """
    mean, count = statistics.fmean(fractions), float(len(fractions))
    if variance := statistics.pvariance(fractions):
        count *= mean * (1 - mean) / variance
    center = (mean * count + _Z * _Z / 2) / (count + _Z * _Z)
    margin = _Z * math.sqrt(count * mean * (1 - mean) + _Z * _Z / 4) / (count + _Z * _Z)
    low, high = min(mean, center - margin), max(mean, center + margin)
    return Estimate(mean, max(0.0, low), min(1.0, high))


def is_proportion(metric: str) -> bool:
    return metric == "accuracy" or "@" in metric


def paired_estimate(differences: Sequence[float], of_proportions: bool) -> Estimate:
    """Return the mean of each problem's difference between two models.

    Proportions get Agresti and Min's interval, which adds half a problem to each of the 4 outcomes.
    Without that, a few problems that happen to agree would give an interval of no width.
    """
    if not of_proportions:
        return mean_estimate(differences)
    count = len(differences) + 2
    center = math.fsum(differences) / count
    variance = (math.fsum(d * d for d in differences) + 1) / count - center**2
    margin, mean = _Z * math.sqrt(variance / count), statistics.fmean(differences)
    low, high = min(mean, center - margin), max(mean, center + margin)
    return Estimate(mean, max(-1.0, low), min(1.0, high))
