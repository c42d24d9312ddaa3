"""Majority vote. Two answers are the same if the grader accepts one as the other."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean

from burnish.data import Problem
from burnish.evaluation.intervals import share_estimate
from burnish.evaluation.metrics import Measured, Record, voting_grader
from burnish.recipe.tasks import Task
from burnish.rewards import Attempt, Context, Rewards
from burnish.rewards.graders.answers import stated_answer
from burnish.rewards.maths.extraction import final_answer as math_answer


def final_answer(grader: str, response: str) -> str | None:
    return math_answer(response, True) if grader == "math" else stated_answer(response) or response


@dataclass
class _Bloc:
    answer: str
    verdicts: list[bool]


def majority(
    task: Task, problems: Sequence[Problem], groups: Sequence[Sequence[Record]]
) -> Measured:
    settings = voting_grader(task)
    assert settings is not None
    with closing(Rewards([settings.model_copy(update={"weight": 1.0})])) as grader:
        pairs = zip(problems, groups, strict=True)
        scores = [_vote(grader, str(settings.kind), problem, group) for problem, group in pairs]
    return Measured.of(scores, share_estimate)


def _vote(grader: Rewards, kind: str, problem: Problem, group: Sequence[Record]) -> float | None:
    """A response without an answer has no vote. A tie scores what a fair draw would on average."""
    if not (scored := [record for record in group if record["correct"] is not None]):
        return None
    blocs: list[_Bloc] = []
    for record in scored:
        if not (answer := final_answer(kind, text := record["response"])):
            continue
        same = (b for b in blocs if b.answer == answer or _accepts(grader, problem, b.answer, text))
        if (bloc := next(same, None)) is None:
            blocs.append(bloc := _Bloc(answer, []))
        bloc.verdicts.append(record["correct"])
    most = max((len(bloc.verdicts) for bloc in blocs), default=0)
    return fmean([fmean(bloc.verdicts) for bloc in blocs if len(bloc.verdicts) == most] or [0.0])


def _accepts(grader: Rewards, problem: Problem, answer: str, response: str) -> bool:
    (score,) = grader.score([Attempt(replace(problem, answer=answer), (), response)], Context())
    return score.reward == 1
