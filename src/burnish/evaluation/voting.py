"""Majority vote, over the answers that the task's grader finds and takes to be the same."""

from collections.abc import Sequence
from contextlib import closing
from statistics import fmean

from burnish.data import Problem
from burnish.evaluation.intervals import share_estimate
from burnish.evaluation.metrics import Measured, Record
from burnish.recipe.rewards import RewardSettings
from burnish.rewards.graders import Equivalence, final_answer


def majority(
    grader: RewardSettings, problems: Sequence[Problem], groups: Sequence[Sequence[Record]]
) -> Measured:
    with closing(Equivalence(grader)) as same:
        pairs = zip(problems, groups, strict=True)
        scores = [_vote(str(grader.kind), same, problem, group) for problem, group in pairs]
    return Measured.of(scores, share_estimate)


def _vote(
    grader: str, same: Equivalence, problem: Problem, group: Sequence[Record]
) -> float | None:
    """A response without an answer has no vote. A tie scores what a fair draw would on average."""
    if not (scored := [record for record in group if record["correct"] is not None]):
        return None
    blocs: dict[str, list[bool]] = {}
    for record in scored:
        if answer := final_answer(grader, record["response"], problem):
            others = () if answer in blocs else blocs  # Comparing formulas is slow.
            bloc = next((known for known in others if same(known, answer)), answer)
            blocs.setdefault(bloc, []).append(record["correct"])
    most = max(map(len, blocs.values()), default=0)
    return fmean([fmean(verdicts) for verdicts in blocs.values() if len(verdicts) == most] or [0])
