"""The episodes of training. Of a large run, the page holds a selection that favors the bad ones."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from burnish.analysis.episodes.index import EpisodeIndex, Lines
from burnish.analysis.reports.components import ReportSection
from burnish.utils.console import pluralize

_MAX_EPISODES, _MAX_BYTES, _MIN_PER_RUN = 2000, 8 * 2**20, 40


def episodes_section(indexes: Mapping[str, EpisodeIndex], limit: int | None) -> ReportSection:
    """`indexes` are by the run's name, and `limit` is the most episodes of each."""
    section = ReportSection("episodes", "Episodes")
    for name, index in indexes.items():
        total = len(index.entries)
        fitting = min(_MAX_EPISODES, _MAX_BYTES * total // index.size) // len(indexes)
        lines = select(index, limit or max(_MIN_PER_RUN, fitting))
        counts = {name: int(index.has(name)[lines].sum()) for name in index.outcome_counts()}
        section.data.append(
            {
                "title": name,
                "caption": _caption(index, lines, counts),
                "outcomes": counts,
                "rewards": index.reward_names,
                "episodes": list(index.views(lines)),
            }
        )
    return section


def select(index: EpisodeIndex, limit: int) -> Lines:
    """Return `limit` lines: up to half for their outcome or reward, and whole groups at random."""
    entries, random = index.entries, np.random.default_rng(0)
    if len(entries) <= limit:
        return np.arange(len(entries))
    kinds = [kind[:limit] for kind in _notable(index, random.permutation(len(entries)))]
    # The kinds take turns, so that a common one cannot crowd out a rare one.
    turns = np.concatenate([np.arange(len(kind)) for kind in kinds])
    notable = _distinct(np.concatenate(kinds)[np.argsort(turns, kind="stable")])
    is_first = (np.diff(entries["step"]) != 0) | (np.diff(entries["group"]) != 0)
    groups = np.cumsum(np.concatenate([[0], is_first]))
    at_random = np.argsort(random.permutation(groups[-1] + 1)[groups], kind="stable")[:limit]
    return np.sort(_distinct(np.concatenate([notable[: math.ceil(limit / 2)], at_random]))[:limit])


def _notable(index: EpisodeIndex, shuffled: Lines) -> Iterator[Lines]:
    """Yield the lines of each outcome and each extreme of a reward, the most telling first."""
    for outcome in index.outcome_counts():
        lines = shuffled[index.has(outcome)[shuffled]]
        _, one_of_each_reason = np.unique(index.entries["reason"][lines], return_index=True)
        yield _distinct(np.concatenate([lines[np.sort(one_of_each_reason)], lines]))
    for name, sign in [("", 1), ("", -1), *((name, 1) for name in index.reward_names)]:
        rewards = sign * index.rewards(name)[shuffled]
        yield shuffled[np.argsort(rewards, kind="stable")[: np.isfinite(rewards).sum()]]


def _distinct(lines: Lines) -> Lines:
    return lines[np.sort(np.unique(lines, return_index=True)[1])]


def _caption(index: EpisodeIndex, lines: Lines, counts: Mapping[str, int]) -> str:
    total = pluralize(len(index.entries), "episode")
    if len(lines) == len(index.entries):
        return f"The run has {total}, and none is left out."
    shares = [f"{name} {counts[name]:,} of {n:,}" for name, n in index.outcome_counts().items()]
    return (
        f"This page holds {len(lines):,} of the run's {total}. Half are groups drawn at random. "
        "The others have the lowest and highest rewards"
        + (f", or went wrong ({'; '.join(shares)})" if shares else "")
        + ", so shares on this page are not the run's. "
        "samples.jsonl has all episodes, and `--episodes` includes more."
    )
