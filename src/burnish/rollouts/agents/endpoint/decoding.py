"""Sample one reply under stop strings and constraints, with any engine.

The model writes freely, and its tokens are checked afterwards. Drawing again from the allowed
tokens, in place of one that is not, gives the distribution that masking the logits would.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from llguidance import LLMatcher

from burnish.chat_api.constraints import Constraint
from burnish.chat_api.request import JsonObject
from burnish.rollouts.agents.endpoint.draft import Draft
from burnish.rollouts.call_tree import CallPrompt
from burnish.rollouts.recorder import EpisodeRecorder
from burnish.sampling import Response
from burnish.templates import ParsedReply
from burnish.templates.detokenizer import IncrementalDetokenizer
from burnish.templates.reasoning import TAG, partial_match_length
from burnish.utils.seeds import derive_seed

# A chunk doubles while it is kept whole, so about as many tokens are wasted as are used, at most.
_FIRST_CHUNK, _CHUNK_AFTER_A_FAULT = 32, 4


@dataclass(frozen=True)
class Choice:
    response: Response
    reply: ParsedReply
    stop_string: str | None = None

    @property
    def content(self) -> str:
        return self.reply.message["content"]

    @property
    def tool_calls(self) -> list[JsonObject]:
        return self.reply.message.get("tool_calls", [])

    @property
    def is_cut_off(self) -> bool:
        return self.response.stop_reason == "length"


class Decoder:
    def __init__(
        self, recorder: EpisodeRecorder, prompt: CallPrompt, seed: int, limit: int
    ) -> None:
        self._recorder, self._prompt, self._seed = recorder, prompt, seed
        self._draft, self._parser = Draft(recorder, prompt, seed, limit), recorder.encoder.parser
        self._prompt_end, _ = self._parser.texts(prompt.tokens, ())
        self._is_stopped = False
        self._stop_string: str | None = None
        self._before_stop_string = ""

    async def decode(
        self,
        stops: Sequence[str],
        stop_ids: Sequence[int],
        constraint: Constraint | None,
        is_alone: bool,
    ) -> Choice:
        """Several choices may end in any order, so their tool calls cannot be numbered in turn."""
        await self._sample_freely(stops, {*stop_ids} - self._recorder.params.stop_ids)
        reply = await self._constrain(constraint) if constraint else None
        response, tools = self._draft.response(self._is_stopped), self._prompt.tools
        if reply is None and self._stop_string is None:
            reply = self._recorder.parse(self._prompt, response)
            if is_alone:
                return Choice(response, reply)
        reply = reply or self._parser.parse_turn(self._prompt_end, self._text(), tools, 0)
        # Some templates insist on ids of nine letters or digits.
        ids = (
            f"c{derive_seed(self._seed, 'id', n) % 16**8:08x}" for n in range(len(reply.tool_calls))
        )
        calls = [call | {"id": next(ids)} for call in reply.tool_calls]
        return Choice(response, replace(reply, tool_calls=calls), self._stop_string)

    def _text(self) -> str:
        if self._stop_string is not None:
            return self._before_stop_string
        return self._parser.texts((), self._draft.text_tokens)[1]

    async def _sample_freely(self, stops: Sequence[str], stop_ids: set[int]) -> None:
        """The tokens that spell a stop string are kept, since the model chose to stop by them."""
        draft, chunk = self._draft, _FIRST_CHUNK
        if not stops and not stop_ids:
            await draft.draw(draft.limit)
        text = IncrementalDetokenizer(self._parser, self._prompt_end, stops)
        while not draft.has_stop_token and (start := len(draft.tokens)) < draft.limit:
            await draft.draw(chunk)
            chunk *= 2
            for length, token in enumerate(draft.text_tokens[start:], start + 1):
                if token in stop_ids or self._meets_stop_string(text, token, stops):
                    draft.cut(length)
                    self._is_stopped = True
                    return

    def _meets_stop_string(
        self, text: IncrementalDetokenizer, token: int, stops: Sequence[str]
    ) -> bool:
        new, whole = text.add(token), text.text
        found = [stop for stop in stops if stop in whole[-len(stop) - len(new) :]]
        if found:  # Only now is the whole text split, to see if it is in the answer.
            text.take()
        if text.stopped:
            self._before_stop_string, rest = text.text, whole[len(text.text) :]
            self._stop_string = min(found, key=lambda s: (not rest.startswith(s), len(s)))
        return text.stopped

    async def _constrain(self, constraint: Constraint) -> ParsedReply | None:
        """Hold the reply to its terms. Return it only if the model's parser cannot read it."""
        tools, has_format = self._prompt.tools, constraint.answer_schema is not None
        if not (tools or has_format):
            return None
        free = self._parser.parse(self._prompt_end, self._text(), tools)
        calls = [call["function"] for call in free.message.get("tool_calls", ())]
        is_broken = bool(tools) and free.has_malformed_call
        opening = constraint.form.around_arguments()[0]
        if is_broken and not calls and (constraint.requires_call or has_format):
            # A stray opening does not excuse the text before it, which could leave no room.
            is_broken, opening = self._start(opening)[0] == self._start()[0], ""
        if constraint.requires_call or calls or (is_broken and constraint.is_strict):
            is_met = constraint.is_met_by(calls) and len(calls[: constraint.max_calls]) == len(
                calls
            )
            is_met &= not (is_broken and constraint.is_strict and self._draft.has_stop_token)
            if is_met and not constraint.requires_call:
                return None  # Nothing was asked of it that it did not choose.
            start, lead = self._start(opening)
            await self._follow(constraint, constraint.matcher_for_calls(lead), start, is_met)
            if not is_met and constraint.form is not self._parser.calls:
                return self._with_calls_in_json(constraint, start)
        elif has_format:
            (start, lead), is_met = self._start(), constraint.allows_answer(free.content)
            await self._follow(constraint, constraint.matcher_for_answer(lead), start, is_met)
        return None

    def _start(self, call_opening: str = "") -> tuple[int, str]:
        """Return the position from which the grammar applies, and the text that is still due there.

        Reasoning is free, and so is any text before the model's own first call.
        """
        markers = self._parser.markers
        reader = IncrementalDetokenizer(self._parser, self._prompt_end)
        ends = [0, *accumulate(len(reader.add(token)) for token in self._draft.text_tokens)]
        text, closing, answer = reader.text, "", 0
        if markers.sections(self._prompt_end, text).reasoning:
            closing = markers.after_reasoning + markers.spacing[2]
            reasoning, is_closed, _ = text.partition(markers.after_reasoning)
            if not is_closed:
                return len(ends) - 1, closing[partial_match_length(text, closing) :]
            answer = len(reasoning + markers.after_reasoning)
        tag = None if markers.before_answer else TAG.search(call_opening)
        if tag and (call := text.find(call_opening[: tag.end()], answer)) >= 0:
            return _tokens_before(ends, call), ""
        if not closing:
            return 0, ""
        # The model's own tokens stay as far as they spell the closing marker and its spacing.
        written = text[len(reasoning) :]
        spelled = next(n for n in range(len(closing), 0, -1) if written.startswith(closing[:n]))
        start = _tokens_before(ends, len(reasoning) + spelled)
        return start, (text[: len(reasoning)] + closing)[ends[start] :]

    async def _follow(
        self, constraint: Constraint, matcher: LLMatcher, start: int, is_met: bool
    ) -> None:
        """Mark the tokens that the grammar fixes, and replace those that it does not allow.

        A reply that `is_met` stays as it is, even if the grammar would spell it otherwise.
        """
        draft, stop_ids, chunk = self._draft, self._recorder.params.stop_ids, _CHUNK_AFTER_A_FAULT
        if not is_met:
            self._is_stopped, self._stop_string = False, None
        for position in range(start, len(draft.tokens) if is_met else draft.limit):
            mask = constraint.mask(matcher)
            allowed = np.flatnonzero(mask)
            is_end = len(allowed) <= len(stop_ids) and stop_ids.issuperset(allowed.tolist())
            is_forced = is_end or len(allowed) == 1
            if position == len(draft.tokens) and not is_forced:
                await draft.draw(chunk)
                chunk *= 2
            if not mask[draft.tokens[position : position + 1]].any():
                if is_met:
                    return
                draft.cut(position)
                chunk = _CHUNK_AFTER_A_FAULT
                if is_forced and not is_end and position + 1 < draft.limit:
                    draft.put(int(allowed[0]))
                else:
                    await draft.draw(1, tuple(allowed.tolist()))
            if is_forced:
                draft.forced.add(position)
            if draft.tokens[position] in stop_ids:
                return
            matcher.consume_token(draft.tokens[position])

    def _with_calls_in_json(self, constraint: Constraint, start: int) -> ParsedReply:
        """The grammar wrote JSON calls for a model whose own form has no JSON."""
        parser, tokens, prompt = self._parser, self._draft.text_tokens, self._prompt
        functions = constraint.form.extract(parser.decode(tokens[start:])).functions
        return replace(
            parser.parse_tokens(prompt.tokens, tokens, prompt.tools),
            content=parser.parse_tokens(
                prompt.tokens, tokens[:start], prompt.tools
            ).content.strip(),
            tool_calls=[{"type": "function", "function": function} for function in functions],
            has_malformed_call=not functions,
        )


def _tokens_before(ends: Sequence[int], offset: int) -> int:
    """Count the tokens that end by this offset, less any that only begin the next character."""
    return bisect_left(ends, ends[bisect_right(ends, offset) - 1])
