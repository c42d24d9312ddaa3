"""An episode's calls to the model, as a tree of the tokens that it read and wrote.

Sampled ids are never tokenized again. A chat that goes on from an earlier reply is found by its
messages, and gets that call's ids followed by what the template writes after them. A retry is a
sibling. Where the template would not write the longer chat as a continuation, such as when it
drops earlier reasoning, the model goes on from the template's own text, at a new root. So does a
sub-agent, or a history that was compacted.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from burnish.batch import Image, TokenSequence
from burnish.batch.episode import Routing
from burnish.data import Encoder
from burnish.data.renderer import RenderedText
from burnish.data.rows import BadRow
from burnish.sampling import Response
from burnish.templates import ChatTemplateError, Message, ParsedReply

Tools = list[dict[str, Any]] | None


@dataclass(frozen=True, eq=False)
class CallPrompt:
    tokens: tuple[int, ...]
    images: tuple[Image, ...]
    tools: Tools
    chat: list[Message] = field(repr=False)
    """Earlier replies are in it as they were sampled."""
    text: str | None = field(repr=False)
    """What the template wrote. A prompt that was given as ids has none."""
    follows: "Call | None" = field(repr=False)
    """The call whose reply is the latest one in the chat."""
    parent: "Call | None" = field(repr=False)
    """The call whose tokens it begins with."""


@dataclass(frozen=True, eq=False)
class Call:
    """It keeps only the tokens that follow its parent's, so memory is linear in the turns."""

    parent: "Call | None"
    follows: "Call | None"
    start: int
    """The length of its prompt."""
    context: tuple[int, ...]
    images: tuple[Image, ...]
    tools: Tools
    chat: list[Message]
    """The messages, with its reply."""
    text: tuple[int, int] | None
    """The length and hash of its prompt's text, if a later chat can go on from its tokens."""
    response: Response
    reply: ParsedReply

    @property
    def end(self) -> int:
        return self.start + len(self.response.tokens)

    @property
    def tokens(self) -> tuple[int, ...]:
        parts, call = [], self
        while True:
            parts += [call.response.tokens, call.context]
            if call.parent is None:
                return tuple(chain.from_iterable(reversed(parts)))
            call = call.parent

    @property
    def first(self) -> "Call":
        """The call that opened its conversation."""
        call = self
        while call.follows:
            call = call.follows
        return call


class Path(NamedTuple):
    """A sequence to train, and the responses whose tokens are its targets."""

    sequence: TokenSequence
    turns: list[Response]


class CallTree:
    def __init__(self, encoder: Encoder, stop_ids: frozenset[int], max_length: int) -> None:
        self._encoder, self._max_length = encoder, max_length
        stops = (re.escape(encoder.tokenizer.decode([token])) for token in sorted(stop_ids))
        self._stops = re.compile("|".join(stops) or "(?!)")
        self._by_chat: defaultdict[int, list[Call]] = defaultdict(list)
        self._routing: dict[Call, Routing] = {}  # It covers the tokens after the parent's.
        self.calls: list[Call] = []

    def chat_prompt(
        self,
        messages: list[Message],
        tools: Tools,
        images: Sequence[Image],
        template_args: Mapping[str, Any],
    ) -> CallPrompt:
        """Raises `BadRow` or `ChatTemplateError` if the template cannot write the chat."""
        if follows := self._latest_reply(messages, images):
            messages = [*follows.chat, *messages[len(follows.chat) :]]
            # Only a rendering of the whole chat shows that the template rewrites none of it.
            text = self._encoder.renderer.prompt_text(messages, tools, images, template_args)
            if bridge := self._bridge(follows, text, images):
                self._check_calls(follows, messages, tools, images, template_args)
                tokens, images = follows.tokens + bridge[0], follows.images + bridge[1]
                return CallPrompt(tokens, images, tools, messages, text, follows, follows)
        text, tokens, images = self._encoder.prompt(
            messages, tools, "", images, template_args, self._max_length
        )
        parent = self._continued(tokens, images)
        return CallPrompt(tokens, images, tools, messages, text, follows, parent)

    def token_prompt(self, tokens: tuple[int, ...]) -> CallPrompt:
        """What follows the parent's tokens stands as one message, for people and rewards."""
        parent = self._continued(tokens, ())
        said = self._encoder.tokenizer.decode(tokens[parent.end if parent else 0 :])
        chat = [*(parent.chat if parent else ()), {"role": "user", "content": said}]
        return CallPrompt(tokens, (), None, chat, None, parent, parent)

    def add(self, prompt: CallPrompt, response: Response, reply: ParsedReply, whole: bool) -> None:
        """`whole` is false if the reply leaves out some of the tokens, such as a stop string."""
        known = prompt.parent.end if prompt.parent else 0
        call = Call(
            parent=prompt.parent,
            follows=prompt.follows,
            start=len(prompt.tokens),
            context=prompt.tokens[known:],
            images=prompt.images,
            tools=prompt.tools,
            chat=[*prompt.chat, reply.message],
            text=(len(prompt.text), hash(prompt.text)) if whole and prompt.text else None,
            response=replace(response, routing=None),
            reply=reply,
        )
        self.calls.append(call)
        self._by_chat[_chat_keys(call.chat)[-1]].append(call)
        if response.routing is not None and (not known or prompt.parent in self._routing):
            # An engine may have read the earlier turns again, and routed them otherwise.
            self._routing[call] = response.routing[max(0, known - 1) :].copy()

    def paths(self) -> Iterator[Path]:
        """Yield sequences in which each sampled token is a target once. The last call's is last."""
        chains: dict[Call, list[Call]] = {}  # They are keyed by their last call.
        for call in self.calls:
            chains[call] = [*(chains.pop(call.parent, ()) if call.parent else ()), call]
        for last, calls in chains.items():
            trained = [False] * last.end
            for call in calls:
                trained[call.start : call.end] = call.response.trained
            routing = self._routing_to(last)
            sequence = TokenSequence(last.tokens, tuple(trained), last.images, routing)
            yield Path(sequence, [call.response for call in calls])

    def other_conversations(self) -> list[list[Message]]:
        """Return each whole conversation but the last call's."""
        continued = {call.follows for call in self.calls}
        return [call.chat for call in self.calls[:-1] if call not in continued]

    def _routing_to(self, last: Call) -> Routing | None:
        parts, call = [], last
        while call in self._routing:
            parts.append(self._routing[call])
            if call.parent is None:
                return np.concatenate(parts[::-1])
            call = call.parent
        return None

    def _latest_reply(self, messages: list[Message], images: Sequence[Image]) -> Call | None:
        """A reply may come back without its reasoning, and with other ids for its tool calls."""
        for key, message in reversed([*zip(_chat_keys(messages[:-1]), messages, strict=False)]):
            thinking = message.get("thinking", "").strip()
            alike = [
                call
                for call in self._by_chat.get(key, ())
                if thinking in ("", call.reply.reasoning.strip()) and _begins_with(images, call)
            ]
            same_ids = [call for call in alike if _ids(call.chat[-1]) == _ids(message)]
            if alike:
                return (same_ids or alike)[-1]
        return None

    def _continued(self, tokens: tuple[int, ...], images: tuple[Image, ...]) -> Call | None:
        """Return the longest call that the tokens begin with."""
        likely = (c for c in self.calls if tokens[c.start : c.end] == c.response.tokens)
        for call in sorted(likely, key=lambda call: -call.end):
            if tokens[: call.end] == call.tokens and images[: len(call.images)] == call.images:
                return call
        return None

    def _bridge(
        self, call: Call, text: str, images: Sequence[Image]
    ) -> tuple[tuple[int, ...], tuple[Image, ...]] | None:
        """Return the tokens and images that the template writes after the call's last token."""
        if call.text is None or hash(text[: call.text[0]]) != call.text[1]:
            return None
        rest, response = text[call.text[0] :], call.response
        spelled_out = self._stops.findall(self._encoder.tokenizer.decode(response.content_tokens))
        ends = list(self._stops.finditer(rest))[len(spelled_out) :]
        if not ends or call.reply.reasoning not in rest[: ends[0].start()]:
            return None
        # With the stop token in front, so that no tokenizer takes it for the start of a text.
        passage = RenderedText(rest[ends[0].start() :], [], images=(*images[len(call.images) :],))
        (encoded,) = self._encoder.encode([passage], close=False, limit=self._max_length)
        if isinstance(encoded, BadRow):
            raise encoded
        if encoded.images and _has_stray_placeholder(call, encoded.images[0].placeholder):
            return None
        if response.stop_reason == "length":
            return tuple(encoded.ids), encoded.images
        is_same_end = encoded.ids[0] == response.tokens[-1]
        return (tuple(encoded.ids[1:]), encoded.images) if is_same_end else None

    def _check_calls(
        self,
        follows: Call,
        chat: list[Message],
        tools: Tools,
        images: Sequence[Image],
        template_args: Mapping[str, Any],
    ) -> None:
        """Raise if the template leaves out a new call. Earlier ones are in the unchanged text."""
        exchange, render = chat[len(follows.chat) - 1 :], self._encoder.renderer.prompt
        if any("tool_calls" in message for message in exchange):
            try:
                render([*follows.first.chat[:-1], *exchange], tools, "", images, template_args)
            except (BadRow, ChatTemplateError):  # The exchange may need the turns before it.
                render(chat, tools, "", images, template_args)


def message_key(message: Message) -> int:
    """Return a hash of what a client keeps of a message when it sends it back."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    called = tuple((function["name"], _frozen(function["arguments"])) for function in calls)
    content = message.get("content", "")
    if message["role"] == "assistant":
        return hash((content.strip(), called))
    return hash((message["role"], content, message.get("name")))


def _chat_keys(messages: Sequence[Message]) -> list[int]:
    """Return a hash of each of the chat's beginnings."""
    return list(accumulate(map(message_key, messages), lambda a, b: hash((a, b))))


def _frozen(value: Any) -> Any:
    """Return JSON in a form that can be hashed, and that ignores the order of keys."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    # Python gives -1 and -2 the same hash, and JavaScript writes 1.0 as 1.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _begins_with(images: Sequence[Image], call: Call) -> bool:
    return [i.digest for i in images[: len(call.images)]] == [i.digest for i in call.images]


def _ids(message: Message) -> list[str]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def _has_stray_placeholder(call: Call, placeholder: int) -> bool:
    """A placeholder that the model wrote would be taken for a part of the next image."""
    return call.tokens.count(placeholder) != sum(image.length for image in call.images)
