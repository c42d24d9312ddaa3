"""A reply's text as its tokens arrive, given out only once nothing to come can change it."""

from collections.abc import Sequence

from burnish.templates.reasoning import ReplyDelta, partial_match_length
from burnish.templates.reply_parser import ReplyParser


class IncrementalDetokenizer:
    def __init__(self, parser: ReplyParser, prompt: str, stops: Sequence[str] = ()) -> None:
        """The answer ends before the first of `stops`."""
        self._parser, self._prompt, self._stops = parser, prompt, stops
        self._read: list[int] = []
        """The last tokens to be decoded, since a token's text may depend on the one before."""
        self._unread: list[int] = []
        self.text = ""
        """All that the model wrote, with its markers."""
        self.shown = ReplyDelta("", "")
        self.stopped = False
        """Whether a stop string has ended it."""

    def add(self, token: int) -> str:
        """Return the characters that the token completes."""
        if token not in self._parser.hidden:
            self._unread.append(token)
        # A character of several bytes decodes as a placeholder until all of them have come.
        new = self._decode_unread()
        if not new or new.endswith("\ufffd"):
            return ""
        self._read, self._unread = self._unread, []
        self.text += new
        return new

    def take(self, complete: bool = False) -> ReplyDelta:
        """Return what the reasoning and the answer have gained since the last call."""
        if complete:
            self.text += self._decode_unread()
            self._unread = []
        reasoning, answer = self._parser.split(self._prompt, self.text, complete)
        if (start := _first_stop(answer, self._stops)) is not None:
            self.stopped = True
            self.text, answer = self.text.removesuffix(answer[start:]), answer[:start]
        elif not complete:
            held = max((partial_match_length(answer, stop) for stop in self._stops), default=0)
            answer = answer[: len(answer) - held]
        before, self.shown = self.shown, ReplyDelta(reasoning, answer)
        return ReplyDelta(reasoning[len(before.reasoning) :], answer[len(before.answer) :])

    def _decode_unread(self) -> str:
        before, after = map(self._parser.decode, (self._read, self._read + self._unread))
        return after[len(before) :]


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    """Return the start of the stop that is complete first, so token boundaries play no part."""
    spans = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return min(spans)[1] if spans else None
