"""1 if the response's answer is the reference, word for word."""

import unicodedata
from collections.abc import Sequence

from burnish.data import Problem
from burnish.rewards.graders.answers import stated_answer, undressed, without_thinking
from burnish.rewards.inputs import require_answers
from burnish.rewards.maths.extraction import reference_answer
from burnish.rewards.protocol import Attempt, Context, Score


class ExactReward:
    name = label = "exact"
    fingerprint = description = "built-in"

    def __init__(self, case_sensitive: bool = False) -> None:
        self._case_sensitive = case_sensitive

    def check(self, problems: Sequence[Problem]) -> None:
        require_answers(problems, "exact")

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        return [float(self.grade(a.text, a.problem.answer or "")) for a in attempts]

    def grade(self, response: str, answer: str) -> bool:
        reply = without_thinking(response)
        given = {self.normal(text) for text in (reply, stated_answer(reply)) if text}
        return bool(given & {self.normal(answer), self.normal(reference_answer(answer))})

    def close(self) -> None:
        """It holds nothing."""

    def normal(self, text: str) -> str:
        text = undressed(unicodedata.normalize("NFC", text))
        return text if self._case_sensitive else text.casefold()


def given_answer(response: str) -> str:
    reply = without_thinking(response)
    return undressed(stated_answer(reply) or reply)
