"""From scored responses to a task's metrics: a score for each problem, and an estimate."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from burnish.data import Problem
from burnish.errors import InputError, require_extra
from burnish.evaluation.intervals import Estimate, mean_estimate, share_estimate
from burnish.recipe.rewards import RewardSettings
from burnish.recipe.tasks import OVER_SAMPLES, OVER_TEXT, Task
from burnish.rewards import Rewards
from burnish.rewards.graders import VOTING_GRADERS

Record = Mapping[str, Any]
"""A line of responses.jsonl."""


class Measured(NamedTuple):
    by_problem: list[float | None]
    estimate: Estimate | None
    """None if no problem has a score."""

    @classmethod
    def of(
        cls, scores: Iterable[float | None], estimator: Callable[[Sequence[float]], Estimate]
    ) -> "Measured":
        by_problem = list(scores)
        known = [score for score in by_problem if score is not None]
        return cls(by_problem, estimator(known) if known else None)


def choose_metrics(
    task: Task, rewards: Rewards, problems: Sequence[Problem], has_environment: bool
) -> list[str]:
    """They follow from the settings alone, so that every model has the same."""
    kinds = {name: own.kind for name, own in rewards_by_name(task, rewards).items()}
    rewarded, grader = bool(kinds) or has_environment, kinds.get(rewards.grader or "")
    asked = task.metrics or _usual(task.samples, [*kinds.values()], grader, rewarded)
    names = [_with_count(name, task.samples) for name in asked]
    for name in names:
        if name in OVER_TEXT:
            require_extra("sacrebleu" if name == "bleu" else "rouge_score", "text-metrics", name)
            if lacking := next((p for p in problems if p.answer is None), None):
                raise InputError(
                    f"{lacking.place}: {name} needs a reference. Fill the answer column, name it "
                    "as columns.answer, or give the task a reward."
                )
        elif not rewarded:
            raise InputError(f"{name} needs a reward, such as math, exact or file.py:function.")
        elif name == "judge" and "judge" not in kinds.values():
            raise InputError("the judge metric needs judge among the task's rewards.")
        elif name.startswith("majority") and grader not in VOTING_GRADERS:
            graders = ", ".join(VOTING_GRADERS)
            raise InputError(f"{name} needs a grader that finds the answers to count: {graders}.")
    return list(dict.fromkeys(names))


def rewards_by_name(task: Task, rewards: Rewards) -> dict[str, RewardSettings]:
    return dict(zip(rewards.fingerprints, map(RewardSettings.of, task.reward), strict=True))


def measure(name: str, groups: Sequence[Sequence[Record]]) -> Iterator[tuple[str, Measured]]:
    """Accuracy, mean@k, pass@k, or a reward's score. Unscored responses are left out."""
    kind, _, count = name.partition("@")
    if kind == "pass":
        shares = (pass_at(int(count), _known(group, "correct")) for group in groups)
        yield name, Measured.of(shares, share_estimate)
    elif kind in ("accuracy", "mean"):
        first = (group[: int(count or len(group))] for group in groups)
        yield name, Measured.of((_mean(_known(own, "correct")) for own in first), share_estimate)
    elif kind == "reward":
        yield name, Measured.of((_mean(_known(own, "score")) for own in groups), mean_estimate)
        parts = dict.fromkeys(part for group in groups for own in group for part in own["rewards"])
        for part in parts if len(parts) > 1 else ():
            yield f"reward_{part}", measure_part(part, groups)


def measure_part(reward: str, groups: Sequence[Sequence[Record]]) -> Measured:
    parts = ([record["rewards"] for record in group] for group in groups)
    return Measured.of((_mean(_known(own, reward)) for own in parts), mean_estimate)


def pass_at(count: int, verdicts: Sequence[float]) -> float | None:
    """The chance that `count` of the responses, drawn without replacement, hold a right one."""
    if not verdicts:
        return None
    count = min(count, len(verdicts))
    return 1 - math.comb(verdicts.count(0), count) / math.comb(len(verdicts), count)


def _usual(
    samples: int, kinds: Sequence[str | None], grader: str | None, rewarded: bool
) -> Iterator[str]:
    if grader:
        yield "accuracy"
        yield from ["pass"] if samples > 1 else ()
        yield from ["majority"] if samples > 2 and grader in VOTING_GRADERS else ()
    if "judge" in kinds:
        yield "judge"
    if rewarded and not (len(kinds) == 1 and (grader or "judge" in kinds)):
        yield "reward"
    if not rewarded:
        yield from ("rouge", "bleu")


def _with_count(name: str, samples: int) -> str:
    kind, _, count = name.partition("@")
    return f"{kind}@{count if count.isdecimal() else samples}" if kind in OVER_SAMPLES else name


def _known(records: Iterable[Record], key: str) -> list[float]:
    return [float(record[key]) for record in records if record.get(key) is not None]


def _mean(scores: Sequence[float]) -> float | None:
    return fmean(scores) if scores else None
