"""1 for a right final answer, 0 otherwise."""

import logging
from collections.abc import Sequence

from burnish.data import Problem
from burnish.rewards.inputs import require_answers
from burnish.rewards.maths.extraction import final_answer, reference_answer
from burnish.rewards.maths.numbers import last_number, parse_number
from burnish.rewards.maths.symbolic import SymbolicChecker
from burnish.rewards.protocol import Attempt, Context

log = logging.getLogger(__name__)

# A decimal this precise counts as the fraction that it rounds, as it does for math-verify.
_DECIMAL_PLACES = 6


class MathReward:
    name = label = "math"
    fingerprint = description = "built-in"

    def __init__(self, deadline: float = 5.0) -> None:
        self._symbolic = SymbolicChecker(deadline)

    def check(self, problems: Sequence[Problem]) -> None:
        require_answers(problems, "math")

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[float | None]:
        verdicts = [
            self.grade(a.text, a.problem.answer or "", a.problem.row.get("answer_format"))
            for a in attempts
        ]
        if timeouts := verdicts.count(None):
            context.counts["math_timeouts"] += timeouts
            log.warning("%d answers took too long to check, and count as wrong.", timeouts)
        return [float(bool(verdict)) for verdict in verdicts]

    def grade(self, response: str, answer: str, answer_format: str | None = None) -> bool | None:
        """Whether the response ends in the answer. None if that could not be decided in time."""
        reference = reference_answer(answer)
        expected = parse_number(reference)
        if answer_format == "last_number":
            candidate = last_number(response)
        else:
            candidate = final_answer(response, numeric=expected is not None)
        if not candidate:
            return False
        if candidate == reference:
            return True
        given = parse_number(candidate)
        if expected is None or given is None:
            return self._symbolic.equal(reference, candidate, whole=candidate is response)
        rounded = ("." in candidate) != ("." in reference) and round(expected, _DECIMAL_PLACES) != 0
        return given == expected or (
            rounded
            and expected.denominator > 1
            and round(given, _DECIMAL_PLACES) == round(expected, _DECIMAL_PLACES)
        )

    def close(self) -> None:
        self._symbolic.close()
