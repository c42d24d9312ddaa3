"""Examples as text, with the stretches that are to be learned."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.batch import Image
from burnish.data.examples import Chat, Text, with_system
from burnish.data.images import MARKER, TEXT_ONLY
from burnish.data.records import BadRow
from burnish.templates import IMAGE, ChatTemplate, Message

_NO_TEMPLATE = "it is a chat, but there is no chat template. Set model.chat_template=chatml"
_LOST_REASONING = "has reasoning that the template leaves out"
_NO_IMAGES = (
    "the chat template leaves out an image. Set model.chat_template to one that writes them"
)
_CHECKED_CHARACTERS = 24


@dataclass
class Passage:
    text: str
    spans: list[tuple[int, int]]
    plain: bool = False
    """No template wrote it, so it still needs the tokenizer's start and end tokens."""
    reasons: bool = False
    images: tuple[Image, ...] = ()
    """One for each of the first image tokens in the text."""


@dataclass
class Rendering:
    passages: list[Passage]
    """One, or several where the template rewrites earlier turns."""
    notes: list[str] = field(default_factory=list)


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        system: str | None,
        image_token: str | None = None,
    ) -> None:
        self._template, self._system, self._image_token = template, system, image_token
        added = tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def replies(self, example: Chat | Text) -> Rendering:
        """Each reply after the prompt that the model would be given for it."""
        example = self._settled(example)
        if isinstance(example, Text):
            return self._plain(example)
        if not example.replies:
            raise BadRow("the chat has no assistant turn to learn from")
        result = Rendering([], list(self._notes(example)))
        for index in example.replies:
            history, message = example.messages[:index], example.messages[index]
            turn = self._chat_template().turn(history, message, example.tools)
            _check_calls(message, turn.reply)
            result.notes += [_LOST_REASONING] * turn.loses_reasoning
            result.notes += _losses(message | {"thinking": ""}, turn.reply)
            text = turn.prompt + turn.reply
            passage = Passage(text, [(len(turn.prompt), len(text))], reasons=turn.reasons)
            passage.images = self._shown(example.images, history, turn.prompt)
            if result.passages and turn.prompt.startswith(result.passages[-1].text):
                earlier = result.passages.pop()
                passage.spans[:0], passage.reasons = earlier.spans, turn.reasons or earlier.reasons
            result.passages.append(passage)
        result.notes += _omissions(history, example.tools, turn.prompt)
        return result

    def whole(self, example: Chat | Text) -> Rendering:
        """All of it, exactly as the template writes it: what a reward model reads."""
        example = self._settled(example)
        if isinstance(example, Text):
            return self._plain(example)
        text = self._chat_template().render(example.messages, example.tools)
        _check_calls(example.messages[-1], text)
        notes = [*self._notes(example), *_omissions(example.messages, example.tools, text)]
        notes += _losses(example.messages[-1], text)
        images = self._shown(example.images, example.messages, text)
        return Rendering([Passage(text, [(0, len(text))], images=images)], notes)

    def prompt(
        self,
        prompt: str | list[Message],
        tools: Any = None,
        system: str = "",
        images: Sequence[Image] = (),
    ) -> Rendering:
        """The text after which the model is to reply. `system` is the row's own."""
        if isinstance(prompt, str) and not system and not self._wraps(prompt, images):
            return self._plain(Text(prompt, "", images=tuple(images)))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = Chat(with_system(self._marked(messages, images), system or self._system), tools)
        text = self._chat_template().render(chat.messages, tools, prompt=True)
        notes = [*self._notes(chat), *_omissions(chat.messages, tools, text)]
        return Rendering(
            [Passage(text, [], images=self._shown(images, chat.messages, text))], notes
        )

    def _settled(self, example: Chat | Text) -> Chat | Text:
        if isinstance(example, Text):
            if not (example.is_exchange and self._wraps(example.prompt, example.images)):
                return example
            turns = {"user": example.prompt, "assistant": example.completion}
            chat = [{"role": role, "content": text} for role, text in turns.items()]
            example = Chat(chat, images=example.images)
        messages = with_system(self._marked(example.messages, example.images), self._system)
        context = example.prompt_length + len(messages) - len(example.messages)
        return replace(example, messages=messages, prompt_length=context)

    def _marked(self, messages: list[Message], images: Sequence[Image]) -> list[Message]:
        """With the images' own markers set apart from any later ones, which are just text."""
        if not images:
            return messages
        if self._image_token is None:
            raise BadRow(TEXT_ONLY)
        marked, left = [], len(images)
        for message in messages:
            own = (
                0 if message["role"] == "assistant" else min(left, message["content"].count(MARKER))
            )
            marked.append(message | {"content": message["content"].replace(MARKER, IMAGE, own)})
            left -= own
        if left:
            raise BadRow(f"it has {len(images)} images for {len(images) - left} {MARKER} markers")
        texts = (m.get(key, "") for m in marked for key in ("thinking", "content"))
        if self._image_token in "".join(texts).rpartition(IMAGE)[0]:
            raise BadRow(f"its text has the model's {self._image_token} token before an image")
        return marked

    def _shown(
        self, images: Sequence[Image], messages: list[Message], text: str
    ) -> tuple[Image, ...]:
        """Those of the images that are in these messages."""
        if not images or self._image_token is None:
            return ()
        count = sum(message["content"].count(IMAGE) for message in messages)
        if text.count(self._image_token) < count:
            raise BadRow(_NO_IMAGES)
        return tuple(images[:count])

    def _wraps(self, prompt: str, images: Sequence[Image]) -> bool:
        """A prompt that opens with a control token has been through a template already."""
        prompt = prompt.replace(MARKER, "") if images else prompt
        return self._template is not None and not self._control.match(prompt.lstrip())

    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise BadRow(_NO_TEMPLATE)
        return self._template

    def _plain(self, example: Text) -> Rendering:
        if example.images:
            raise BadRow(
                "an image needs a prompt or a chat that is yet to go through a chat template"
            )
        text = example.prompt + example.completion
        notes = ["is plain text, so data.system_prompt does not apply"] if self._system else []
        notes += self._control_notes([text])
        return Rendering([Passage(text, [(len(example.prompt), len(text))], plain=True)], notes)

    def _notes(self, chat: Chat) -> Iterator[str]:
        texts = [m.get(key, "") for m in chat.messages for key in ("content", "thinking")]
        yield from self._control_notes(texts)
        if self._system and chat.messages[0]["content"] != self._system:
            yield "keeps its own system prompt"

    def _control_notes(self, texts: list[str]) -> list[str]:
        found = {token for text in texts for token in self._control.findall(text)}
        return [f"has the control token {token} inside its content" for token in sorted(found)]


def _check_calls(message: Message, text: str) -> None:
    calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(text.count(name) < count for name, count in calls.items()):
        raise BadRow(
            "the chat template leaves out a tool call. Set model.chat_template to one that writes "
            "them, such as chatml"
        )


def _losses(reply: Message, text: str) -> list[str]:
    lost = [_LOST_REASONING] if not _appears(reply.get("thinking", ""), text) else []
    if "tool_calls" in reply and not _appears(reply["content"], text):
        lost.append("has text beside a tool call that the template leaves out")
    return lost


def _appears(content: str, text: str) -> bool:
    """Judged by its opening, since templates trim and escape."""
    content = max(content.split(IMAGE), key=len)
    opening = content.strip()[:_CHECKED_CHARACTERS].partition("\n")[0].strip()
    return opening in text or json.dumps(opening, ensure_ascii=False)[1:-1] in text


def _omissions(messages: list[Message], tools: Any, text: str) -> list[str]:
    """Templates pass over roles and tools that they do not know, without a word."""
    missing = ["tools"] if any(t["function"]["name"] not in text for t in tools or ()) else []
    for message in (message for message in messages if message["role"] != "assistant"):
        if not _appears(message["content"], text):
            missing.append(f"a {message['role']} message")
    return [f"has {part} that the template leaves out" for part in missing]
