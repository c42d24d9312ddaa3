"""A tokenizer's chat template, and what rendering a few probe chats reveals about it.

Nothing here relies on generation markers, or on a longer chat's text beginning with a shorter
one's. Each reply is rendered as the last turn, after the very prompt that inference would give.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from burnish.errors import InputError, first_line
from burnish.templates.reasoning import CLOSE, OPEN, Markers, split_inline, with_paired_tags

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

CHATML = Path(__file__).with_name("chatml.jinja").read_text()
IMAGE = "\ue000image\ue000"
"""Where in a message's text an image stands."""

# Some templates print the date, and a run must repeat and resume on any day.
_TODAY = datetime(2026, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OWN_ARGUMENTS = ("add_generation_prompt", "messages", "tools")
# Private-use characters, which no template treats specially.
_ANSWER, _REASONING = "\ue000answer\ue000", "\ue000reasoning\ue000"
_QUESTION: Message = {"role": "user", "content": "?"}
_PROBE: Message = {"role": "assistant", "content": _ANSWER}
_CALL: Message = _PROBE | {
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]
}


class TemplateRefusal(InputError):
    """The template cannot render a chat. The message lacks only the chat's place."""


class Turn(NamedTuple):
    prompt: str
    reply: str
    """What the model should write after the prompt, up to and with its end-of-turn token."""
    reasons: bool
    loses_reasoning: bool


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        arguments: Mapping[str, Any],
        stop_ids: Collection[int],
        multimodal: bool = False,
    ) -> None:
        self._multimodal = multimodal
        self._tokenizer, self.arguments = tokenizer, dict(arguments)
        # A tokenizer may have a second template for chats with tools.
        self.text, self._text_for_tools = (
            _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), text)
            for text in (tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}]))
        )
        added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        self._ids = {text: i for i, text in added.items() if text.strip()}
        self._stops = {added[i] for i in stop_ids if i in added}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        for name in arguments:
            if name in _OWN_ARGUMENTS:
                raise InputError(f"data.template_args.{name}: Burnish sets this. Remove it.")
            if not re.search(rf"\b{re.escape(name)}\b", self.text + self._text_for_tools):
                raise InputError(f"data.template_args.{name}: the chat template never reads this.")

    @property
    def identity(self) -> list[Any]:
        """All that the rendered text depends on, besides the tokenizer."""
        return [self.text, self._text_for_tools, self.arguments, sorted(self._stops)]

    def render(self, messages: Sequence[Message], tools: Tools = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next turn begins."""
        return self._render([self._adapted(message) for message in messages], tools, prompt)

    def turn(self, history: Sequence[Message], message: Message, tools: Tools = None) -> Turn:
        prompt = self.render(history, tools, prompt=True)
        block, reasoning, answer = split_inline(message["content"], self._expects_reasoning)
        if own := message.get("thinking"):
            block, reasoning = f"{OPEN}\n{own}\n{CLOSE}\n\n", own
        forbidden = prompt.rstrip().endswith(CLOSE)  # The prompt has already closed the block.
        bare = {key: value for key, value in message.items() if key != "thinking"}
        if forbidden or not block:
            reply = self._reply(prompt, history, bare | {"content": answer}, tools)
        elif self._renders_reasoning:
            fields = (
                {"content": answer, "thinking": reasoning} if reasoning else {"content": answer}
            )
            reply = self._reply(prompt, history, bare | fields, tools)
        else:  # A stand-in gets the block past templates that would strip it.
            reply = self._reply(prompt, history, bare | {"content": _REASONING + answer}, tools)
            reply = reply.replace(_REASONING, block)
        reply = with_paired_tags(prompt, reply, bool(block), self._empty_block_end)
        reply = self._closed(reply, calls="tool_calls" in message)
        kept = bool(reasoning) and reasoning.strip() in reply
        return Turn(prompt, reply, kept, bool(reasoning) and not kept)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that the template itself puts after a reply, if it has one."""
        found = self._end_in_tail
        return self._ids[found[0]] if found else None

    @cached_property
    def token_ids(self) -> frozenset[int]:
        """The added tokens with which the template frames a plain chat."""
        text = self.render([_QUESTION, _PROBE]) + self.render([_QUESTION], prompt=True)
        return frozenset(self._ids[token] for token in self._control.findall(text))

    @cached_property
    def markers(self) -> Markers:
        if not self._renders_reasoning:
            return Markers()
        reasoned = self.turn([_QUESTION], _PROBE | {"thinking": _REASONING})
        before, _, rest = reasoned.reply.partition(_REASONING)
        after = rest.partition(_ANSWER)[0].strip()
        if not before.strip() or not after or CLOSE in after:
            return Markers()
        direct = self.turn([_QUESTION], _PROBE).reply.partition(_ANSWER)[0].strip()
        return Markers(before.strip(), after, "" if after in direct else direct)

    def _render(self, messages: Sequence[Message], tools: Tools, prompt: bool) -> str:
        if self._multimodal:
            parted = (self._needs_parts or IMAGE in message["content"] for message in messages)
            messages = [_in_parts(m) if p else m for m, p in zip(messages, parted, strict=True)]
        return self._apply(messages, tools, prompt)

    def _apply(self, messages: Sequence[Message], tools: Tools, prompt: bool) -> str:
        def attempt(chat: Sequence[Message]) -> str:
            return self._tokenizer.apply_chat_template(
                list(chat),
                tools=tools,
                chat_template=self._text_for_tools if tools else self.text,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.arguments,
            )

        try:
            try:
                return attempt(messages)
            except TypeError:  # Some templates want a call's arguments as JSON text.
                return attempt([_with_text_arguments(message) for message in messages])
        except TemplateSyntaxError as error:
            raise InputError(
                f"model.chat_template: line {error.lineno} is not valid Jinja: {first_line(error)}."
            ) from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateRefusal(f"the chat template refuses it: {first_line(error)}") from None

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and "developer" not in self.text:
            return message | {"role": "system"}
        if message["role"] == "assistant" and CLOSE in message["content"]:
            inline = split_inline(message["content"], may_be_open=True)
            if inline.reasoning and self._renders_reasoning:
                return {"thinking": inline.reasoning} | message | {"content": inline.answer}
        return message

    def _reply(self, prompt: str, history: Sequence[Message], last: Message, tools: Tools) -> str:
        whole = self.render([*history, last], tools)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes the history, or the turn's opening, otherwise once the reply is there.
        head = self.render([*history, _PROBE], tools).partition(_ANSWER)[0]
        start = len(commonprefix([head, whole]))  # noqa: RUF071 (these are not paths)
        if head.endswith(self._lead):  # Part of the reply, though both renderings have it.
            start = min(start, len(head) - len(self._lead))
        cut_in_two = (
            m.start() for m in self._control.finditer(whole) if m.start() < start < m.end()
        )
        start = next(cut_in_two, start)
        if not prompt[-1:].isspace():
            start = len(whole[:start].rstrip(" "))
        return whole[start:]

    def _closed(self, reply: str, calls: bool) -> str:
        if not self._end_in_tail:
            return reply.removesuffix(self._tail) + self._stand_in_ends[calls]
        if reply.endswith(self._tail):
            return reply.removesuffix(self._tail) + self._tail[: self._end_in_tail[1]]
        return reply.rstrip()  # A tool call, which has an end token of its own.

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision-language templates write nothing for content that is plain text."""
        with suppress(TemplateRefusal):
            return _ANSWER not in self._apply([_QUESTION, _PROBE], None, False)
        return True

    @cached_property
    def _tail(self) -> str:
        """What the template writes after the last reply."""
        _, found, tail = self.render([_QUESTION, _PROBE]).rpartition(_ANSWER)
        if not found:
            raise TemplateRefusal("the chat template leaves out the assistant's text")
        return tail

    @cached_property
    def _end_in_tail(self) -> tuple[str, int] | None:
        """The token, and where it ends."""
        found = [(token[0], token.end()) for token in self._control.finditer(self._tail)]
        return next((token for token in found if token[0] in self._stops), next(iter(found), None))

    @cached_property
    def _stand_in_ends(self) -> tuple[str, str]:
        """Where a template closes no turn, a model stops at the next one's opening, or at EOS.

        The second is for a tool call, after which it is a tool that speaks.
        """

        def opening(turn: Message, role: str) -> str | None:
            with suppress(TemplateRefusal):
                chat = [_QUESTION, turn, {"role": role, "content": "?"}]
                after = self.render(chat, prompt=True).rpartition(_ANSWER)[2].partition("?")[0]
                return next((t for t in self._control.findall(after) if t in self._stops), None)
            return None

        usual = opening(_PROBE, "user") or self._tokenizer.eos_token or ""
        return usual, opening(_CALL, "tool") or usual

    @cached_property
    def _head(self) -> str:
        """All that the template writes before a first reply without reasoning."""
        return self.render([_QUESTION, _PROBE]).partition(_ANSWER)[0]

    @cached_property
    def _lead(self) -> str:
        """What of that comes after the prompt, such as a channel's name."""
        prompt = self.render([_QUESTION], prompt=True)
        return self._head.removeprefix(prompt) if self._head.startswith(prompt) else ""

    @cached_property
    def _empty_block_end(self) -> str:
        _, found, space = self._head.rpartition(CLOSE)
        return CLOSE + space if found and not space.strip() else f"\n{CLOSE}\n\n"

    @cached_property
    def _renders_reasoning(self) -> bool:
        return _REASONING in self._render(
            [_QUESTION, _PROBE | {"thinking": _REASONING}], None, False
        )

    @cached_property
    def _expects_reasoning(self) -> bool:
        opens = self.render([_QUESTION], prompt=True).rstrip().endswith(OPEN)
        return opens or self._renders_reasoning


def _in_parts(message: Message) -> Message:
    pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
    parts = [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_text, calls))} if calls else message
