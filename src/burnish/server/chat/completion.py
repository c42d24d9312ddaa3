"""Sample a request's replies, as the `choices` of OpenAI's chunks."""

import secrets
import string
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import torch
from llguidance import LLMatcher

from burnish.chat.engine import ChatEngine
from burnish.chat.model import ChatModel
from burnish.chat_api import responses
from burnish.chat_api.constraints import Constraint
from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import JsonObject
from burnish.sampling import Generation, Request, SamplingParams
from burnish.sampling.local.sequence import SequenceState
from burnish.server.chat.prompts import ChatPrompt
from burnish.server.chat.request import ChatRequest
from burnish.templates import ParsedReply, ReplyParser
from burnish.templates.detokenizer import IncrementalDetokenizer
from burnish.utils.seeds import derive_seed

DEFAULT_TOKENS = 4096
"""Memory for a whole reply is set aside at once, which a long context would make enormous."""
_GREEDY_BELOW = 1e-5  # Dividing by less can overflow.


class ChatCompletion:
    def __init__(self, model: ChatModel, request: ChatRequest, prompt: ChatPrompt) -> None:
        self.model, self.name, self._prompt = model, request.model, prompt
        seed = secrets.randbits(63) if request.seed is None else request.seed
        seeds = tuple(derive_seed(seed, index) for index in range(request.n))
        self._request = Request(
            prompt.tokens, seeds, prompt.images, top_logprobs=request.top_logprobs
        )
        self._params = SamplingParams(
            max_new_tokens=_max_new_tokens(request, len(prompt.tokens), model.context),
            stop_ids=model.stop_ids,
            temperature=request.temperature if request.temperature >= _GREEDY_BELOW else 0,
            top_p=request.top_p,
            top_k=max(request.top_k, 0),
            repetition_penalty=request.repetition_penalty,
        )
        self._constraint = Constraint(model.encoder, model.stop_ids, request, request.model)
        parser = model.encoder.parser
        self._choices = [
            _Choice(index, parser, request, prompt, self._constraint) for index in range(request.n)
        ]
        self._generation: Generation | None = None
        self._pieces: Iterator[JsonObject | None] = iter(())
        self.is_over = False

    @property
    def work(self) -> tuple[Request, SamplingParams]:
        return self._request, self._params

    @property
    def usage(self) -> JsonObject:
        return responses.usage(len(self._prompt.tokens), sum(len(c.tokens) for c in self._choices))

    def start(self, engine: ChatEngine) -> None:
        self._generation = engine.submit(self.model, *self.work)
        self._pieces = self._write(engine, self._generation)

    def new_pieces(self) -> Iterator[JsonObject]:
        """Yield what the engine's last step has added."""
        while piece := next(self._pieces, None):
            yield piece

    def cancel(self) -> None:
        if self._generation:
            self._generation.cancel()

    def _write(self, engine: ChatEngine, generation: Generation) -> Iterator[JsonObject | None]:
        """Yield the pieces, and None whenever it waits for the engine's next step."""
        while True:
            generation.raise_if_failed()
            for choice, row in zip(self._choices, generation.rows, strict=True):
                yield from choice.advance(row)
            if all(choice.is_over for choice in self._choices):
                break
            yield None
        for choice, seed in zip(self._choices, self._request.seeds, strict=True):
            if choice.is_held_back:
                yield from self._constrained_ending(engine, choice, seed)
        self.is_over = True

    def _constrained_ending(
        self, engine: ChatEngine, choice: "_Choice", seed: int
    ) -> Iterator[JsonObject | None]:
        """Yield a whole reply, once any calls or answer that break the terms are sampled again."""
        reply, constraint = choice.parsed(), self._constraint
        made = reply.message.get("tool_calls", ())
        calls, answer = [call["function"] for call in made][: constraint.max_calls], reply.content
        if not constraint.is_met_by(calls):
            choice.rewind_to_reasoning()
            reply, answer = choice.parsed(), ""
            matcher = constraint.matcher_for_same_calls(calls)
            text = yield from self._resample(engine, choice, matcher, seed)
            calls = constraint.form.extract(text).functions
        elif not calls and not constraint.allows_answer(answer):
            choice.rewind_to_reasoning()
            reply, matcher = choice.parsed(), constraint.matcher_for_answer(choice.lead())
            yield from self._resample(engine, choice, matcher, seed)
            answer = choice.text.take(complete=True).answer
        yield from choice.ending(reply.reasoning, answer, calls)

    def _resample(
        self, engine: ChatEngine, choice: "_Choice", matcher: LLMatcher, seed: int
    ) -> Generator[None, None, str]:
        """Go on under a grammar from the tokens that the choice has kept. Return the new text."""

        def allowed(tokens: Sequence[int]) -> torch.Tensor:
            matcher.consume_tokens(list(tokens[-1:]))
            return torch.from_numpy(self._constraint.mask(matcher))

        start, choice.is_truncated = len(choice.text.text), True
        if (room := self._params.max_new_tokens - len(choice.tokens)) < 1:
            return ""
        request = replace(
            self._request, prompt=(*self._prompt.tokens, *choice.tokens), seeds=(seed,)
        )
        params = replace(self._params, max_new_tokens=room)
        self._generation = generation = engine.submit(self.model, request, params, allowed)
        while not generation.done():
            yield None
        generation.raise_if_failed()
        (row,) = generation.rows
        for index in range(len(row.tokens)):
            choice.add(row, index)
        choice.is_truncated = not row.stopped
        return choice.text.text[start:]


class _Choice:
    def __init__(
        self,
        index: int,
        parser: ReplyParser,
        request: ChatRequest,
        prompt: ChatPrompt,
        constraint: Constraint,
    ) -> None:
        self._index, self._parser, self._request, self._prompt = index, parser, request, prompt
        self._logprobs: list[JsonObject] = []
        self.text = IncrementalDetokenizer(parser, prompt.text, request.stop)
        self.tokens: list[int] = []
        self.is_over = self.is_truncated = False
        self.is_held_back = bool(prompt.tools) or constraint.answer_schema is not None
        """Its text may yet turn out to be a call, or be sampled again, so none is streamed."""
        self._may_fit = constraint.answer_check()

    def advance(self, row: SequenceState) -> Iterator[JsonObject]:
        """Take the row's new tokens one by one, since a stop string may end it at any of them."""
        while not self.is_over and len(self.tokens) < len(row.tokens):
            self.add(row, len(self.tokens))
            is_last = row.finished and len(self.tokens) == len(row.tokens)
            piece = self.text.take(complete=is_last)
            # Unless a call could follow, it is no use to go on with an answer that cannot fit.
            is_ended = self.text.stopped or not (self._prompt.tools or self._may_fit(piece.answer))
            self.is_over = is_last or is_ended
            self.is_truncated = not (row.stopped or is_ended)
            row.cancelled |= self.is_over
            if self.is_held_back:
                continue
            if any(piece):
                yield self._piece(responses.delta(*piece))
            if self.is_over:
                yield self._piece({}, "length" if self.is_truncated else "stop")

    def add(self, row: SequenceState, index: int) -> None:
        self.tokens.append(row.tokens[index])
        if row.tokens[index] not in row.params.stop_ids:
            likeliest = self._likeliest(row, index) if self._request.top_logprobs else ()
            token = self.text.add(row.tokens[index])
            self._logprobs.append(responses.token_logprob(token, row.logprobs[index], likeliest))

    def _likeliest(self, row: SequenceState, index: int) -> list[tuple[str, float]]:
        """Each is decoded after the token before it, since its spacing may depend on that."""
        before, decode = self.tokens[-2:-1] or [*self._prompt.tokens[-1:]], self._parser.decode
        start = len(decode(before).rstrip("\ufffd"))
        texts = (decode([*before, token])[start:] for token in row.top_tokens[index])
        return [*zip(texts, row.top_logprobs[index], strict=True)]

    def parsed(self) -> ParsedReply:
        return self._parser.parse(self._prompt.text, self.text.text, self._prompt.tools)

    def rewind_to_reasoning(self) -> None:
        """Keep the tokens up to the end of the reasoning, and all of them if it has no end."""
        markers, prompt = self._parser.markers, self._prompt.text
        reasons = markers.sections(prompt, self.text.text).reasoning
        self.text, count = IncrementalDetokenizer(self._parser, prompt), 0
        for token in self.tokens[: len(self._logprobs)] if reasons else ():
            self.text.add(token)
            count += 1
            if markers.after_reasoning in self.text.text:
                break
        del self.tokens[count:], self._logprobs[count:]

    def lead(self) -> str:
        """Return the text that must come between the kept reasoning and an answer."""
        markers = self._parser.markers
        _, closed, rest = self.text.text.partition(markers.after_reasoning)
        if not markers.sections(self._prompt.text, self.text.text).reasoning:
            return ""
        return ("" if closed else markers.after_reasoning) + markers.spacing[2][len(rest) :]

    def ending(
        self, reasoning: str, answer: str, calls: Sequence[JsonObject]
    ) -> Iterator[JsonObject]:
        listed = [{"id": _call_id(), "type": "function", "function": call} for call in calls]
        yield self._piece(responses.delta(reasoning, answer.lstrip(), listed))
        yield self._piece({}, "length" if self.is_truncated else "tool_calls" if calls else "stop")

    def _piece(self, delta: JsonObject, finish_reason: str | None = None) -> JsonObject:
        logprobs, self._logprobs = self._logprobs if self._request.logprobs else None, []
        return responses.piece(self._index, delta, logprobs, finish_reason)


def _max_new_tokens(request: ChatRequest, prompt: int, context: int) -> int:
    asked, room = request.max_completion_tokens or request.max_tokens, context - prompt
    if room >= (asked or 1):
        return asked or min(room, DEFAULT_TOKENS)
    limit = f"{request.model} has a context of {context} tokens, and the messages"
    if room < 1:
        raise ChatError(f"{limit} fill it. Shorten them.", "messages", "context_length_exceeded")
    param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    message = f"{limit} take {prompt}, so {param} can be {room} at most."
    raise ChatError(message, param, "context_length_exceeded")


def _call_id() -> str:
    # Some templates insist on ids of nine letters or digits.
    return "".join(secrets.choice(string.ascii_letters) for _ in range(9))
