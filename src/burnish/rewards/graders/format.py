"""1 if the response has the form that was asked for, whatever it says."""

import re
from collections.abc import Sequence

from burnish.data import Problem
from burnish.rewards.inputs import Texts
from burnish.rewards.protocol import Attempt, Context, Score

_THINK = "<think>"
_WITHOUT_TAGS = r"(?:(?!</?think>).)"
_THINK_THEN_REPLY = rf"<think>{_WITHOUT_TAGS}*</think>{_WITHOUT_TAGS}+"


class FormatReward:
    name = label = "format"
    fingerprint = description = "built-in"

    def __init__(self, pattern: str | None, texts: Texts) -> None:
        self._pattern, self._texts = re.compile(pattern or _THINK_THEN_REPLY, re.DOTALL), texts

    def check(self, problems: Sequence[Problem]) -> None:
        """Any row will do."""

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        return [float(bool(self._pattern.fullmatch(self._whole(a).strip()))) for a in attempts]

    def close(self) -> None:
        """It holds nothing."""

    def _whole(self, attempt: Attempt) -> str:
        """Some chat templates open the think block themselves, at the end of the prompt."""
        _, tag, after = self._texts.before_reply(attempt).rpartition(_THINK)
        return tag + after + attempt.text if tag and not after.strip() else attempt.text
