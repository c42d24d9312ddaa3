"""Sum up a replay, without holding its samples."""

from collections import Counter
from collections.abc import Iterator
from heapq import nlargest
from itertools import combinations
from math import inf
from typing import NamedTuple

from burnish.evaluation.intervals import ratio_estimate
from burnish.storage.samples import Record
from burnish.utils.console import pluralize

_MAX_LISTED, _MAX_CHARACTERS = 5, 60


class _Scores(NamedTuple):
    recorded: float
    new: float


class ReplaySummary:
    def __init__(self) -> None:
        self._replayed = 0
        self._changes: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._groups: dict[tuple[int, int], list[_Scores]] = {}
        self._largest: list[Record] = []

    def add(self, result: Record) -> None:
        if "skipped" in result:
            self._reasons[f"not replayed, since {result['skipped']}"] += 1
            return
        self._replayed += 1
        if "unscorable" in result:
            self._reasons[f"unscorable, since {result['unscorable']}"] += 1
        if None not in (scores := _Scores(result["recorded"], result["reward"])):
            self._groups.setdefault((result["step"], result["group"]), []).append(scores)
        if result["differs"]:
            self._changes[_change(result)] += 1
            self._largest = nlargest(_MAX_LISTED, [*self._largest, result], key=_gap)

    def lines(self) -> Iterator[str]:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._changes.most_common())
        differing = f"{self._changes.total():,} of {pluralize(self._replayed, 'replayed sample')}"
        yield f"{differing} differ from the recorded reward" + (f": {kinds}" if kinds else "")
        if groups := [*self._groups.values()]:
            for label, side in (("Recorded", 0), ("Now", 1)):
                totals = [sum(scores[side] for scores in group) for group in groups]
                mean = ratio_estimate(totals, [*map(len, groups)])
                yield f"{label}: mean {mean.describe(percent=False)}"
        if groups and kinds:
            reordered = sum(map(_is_reordered, groups))
            yield f"{reordered:,} of {pluralize(len(groups), 'group')} are ranked differently"
        yield from ["The largest differences:"] if self._largest else ()
        for result in self._largest:
            old, new = (_number(result[key]) for key in ("recorded", "reward"))
            end = result["response"][-_MAX_CHARACTERS:]
            end = f"...{end}" if end != result["response"] else end
            yield f"  line {result['line']}, step {result['step']}: {old} to {new} for {end!r}"
        listed = self._reasons.most_common(_MAX_LISTED)
        yield from (f"{count:,} {reason}" for reason, count in listed)
        if rest := self._reasons.total() - sum(count for _, count in listed):
            yield f"{rest:,} without a new score for other reasons"


def _change(result: Record) -> str:
    old, new = result["recorded"], result["reward"]
    if old == new:
        return "only in their parts"
    if old is None or new is None:
        return "newly scored" if old is None else "no longer scored"
    return "higher" if new > old else "lower"


def _gap(result: Record) -> float:
    old, new = result["recorded"], result["reward"]
    return 0 if old == new else inf if old is None or new is None else abs(new - old)


def _is_reordered(group: list[_Scores]) -> bool:
    """Return whether any two compare differently, which changes what RL learns from them."""
    return any(
        (a.recorded < b.recorded, a.recorded > b.recorded) != (a.new < b.new, a.new > b.new)
        for a, b in combinations(set(group), 2)
    )


def _number(score: float | None) -> str:
    return "no score" if score is None else f"{score:.4g}"
