"""Recognise a row's format from its columns, and read it as examples."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from burnish.batch.layout import shared_length
from burnish.data.columns import as_flag, as_text, first_present, is_blank, lookup, plain_name
from burnish.data.examples import Chat, Example, Pair, Text, with_system
from burnish.data.messages import as_message, as_messages, as_tools, is_chat, structured
from burnish.data.records import BadRow
from burnish.recipe.data import Columns
from burnish.templates import Message

# The usual names of each column, in order of preference.
NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog"),
    "prompt": ("prompt", "instruction", "question", "problem", "query", "input", "user", "human"),
    "answer": (
        *("completion", "response", "output", "solution", "answer", "assistant", "target"),
        *("reply", "final"),
    ),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "thinking": ("thinking", "reasoning", "reasoning_content", "analysis"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "instances": ("instances",),
    "text": ("text", "content", "document"),
    "chosen": ("chosen", "chosen_response", "preferred", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "dispreferred", "non_preferred_output"),
}
_VERDICTS, _RESPONSES = ("is_correct", "correct"), ("solution", "response", "text")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class Fields:
    """A row, read by what its columns are for."""

    row: Mapping[str, Any]
    columns: Mapping[str, str]

    def __getitem__(self, role: str) -> Any:
        return lookup(self.row, self.columns.get(role))

    def text(self, role: str, required: bool = True) -> str:
        return as_text(self[role], self.label(role), required)

    def label(self, role: str) -> str:
        return repr(self.columns.get(role, role))

    def chat(self, prompt: list[Message], replies: list[Message]) -> Chat:
        """If there is a prompt, only the replies are learned."""
        messages = with_system([*prompt, *replies], self.text("system", required=False))
        tools = as_tools(self["tools"] or lookup(self["prompt"], "tools"), self.label("tools"))
        return Chat(messages, tools, len(messages) - len(replies) if prompt else 0)


def _messages(fields: Fields) -> list[Example]:
    return [fields.chat([], as_messages(fields["messages"], fields.label("messages")))]


def _document(fields: Fields) -> list[Example]:
    return [Text("", fields.text("text"))]


def _exchange(fields: Fields) -> list[Example]:
    return [_answering(fields, fields["answer"], fields.label("answer"))]


def _instances(fields: Fields) -> list[Example]:
    instances = structured(fields["instances"], "'instances'")
    if not isinstance(instances, list) or not all(isinstance(i, Mapping) for i in instances):
        raise BadRow("'instances' must be a list of objects with an input and an output")
    columns = {**fields.columns, "input": "input", "answer": "output"}
    return [_exchange(Fields({**fields.row, **own}, columns))[0] for own in instances]


def _answering(fields: Fields, answer: Any, label: str) -> Chat | Text:
    """The row's prompt, followed by this answer."""
    role = "prompt" if "prompt" in fields.columns else "messages"
    if role == "messages" or is_chat(fields[role]):
        prompt = as_messages(fields[role], fields.label(role))
    else:
        question = "\n\n".join(filter(None, [fields.text(role), fields.text("input", False)]))
        prompt = [*_history(fields), {"role": "user", "content": question}]
        needs_chat = any(
            not is_blank(fields[r]) for r in ("system", "thinking", "tools", "history")
        )
        if plain_name(fields.columns[role]) == "prompt" and not needs_chat and not is_chat(answer):
            return Text(question, as_text(answer, label), is_exchange=True)
    if is_chat(answer):
        return fields.chat(prompt, as_messages(answer, label))
    reply = {"role": "assistant", "content": as_text(answer, label), "thinking": fields["thinking"]}
    return fields.chat(prompt, [as_message(reply, label)])


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier exchanges, as [question, answer] pairs."""
    if is_blank(fields["history"]) or not (history := structured(fields["history"], "'history'")):
        return []
    if not isinstance(history, list) or not all(isinstance(turn, list) for turn in history):
        return as_messages(history, "'history'")
    turns = [zip(("user", "assistant"), exchange, strict=False) for exchange in history]
    return as_messages([{"role": r, "content": c} for turn in turns for r, c in turn], "'history'")


def _pair(fields: Fields) -> list[Example]:
    sides = [(fields[role], fields.label(role)) for role in ("chosen", "rejected")]
    has_prompt = not (is_blank(fields["prompt"]) and is_blank(fields["messages"]))
    if not has_prompt:
        sides = [(_transcript(value) or value, label) for value, label in sides]
    if all(is_chat(value) for value, _ in sides):
        chats = [as_messages(*side) for side in sides]
        if not has_prompt or chats[0][0]["role"] != "assistant":
            return [_from_whole_chats(fields, *chats)]
    if has_prompt:
        return [Pair(*(_answering(fields, *side) for side in sides))]
    chosen, rejected = (as_text(*side) for side in sides)
    # The prompt ends at a word's end, so that the replies' first words stay whole.
    prompt = re.sub(r"\s*\S*\Z", "", chosen[: shared_length(chosen, rejected)], count=1)
    return [Pair(Text(prompt, chosen[len(prompt) :]), Text(prompt, rejected[len(prompt) :]))]


def _from_whole_chats(fields: Fields, chosen: list[Message], rejected: list[Message]) -> Pair:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))
    shared = len(list(same))
    if not shared or any(chat[shared]["role"] != "assistant" for chat in (chosen, rejected)):
        raise BadRow("the two chats must share their prompt, and first differ in an assistant turn")
    return Pair(*(fields.chat(chat[:shared], chat[shared:]) for chat in (chosen, rejected)))


def _transcript(value: Any) -> list[Message] | None:
    """Anthropic's HH-RLHF writes each chat as one text."""
    parts = _TRANSCRIPT_TURN.split(value) if isinstance(value, str) else []
    if len(parts) < 5 or parts[0]:
        return None
    return [{"role": r, "content": text} for r, text in zip(parts[1::2], parts[2::2], strict=True)]


def _judged(fields: Fields) -> list[Example]:
    """Each right response is paired with a wrong one, for as long as there are both."""
    sides: dict[bool, list[Chat | Text]] = {True: [], False: []}
    for response in _judged_responses(fields.row):
        verdict = as_flag(lookup(response, first_present(response, _VERDICTS)), "a verdict")
        text = lookup(response, first_present(response, _RESPONSES))
        sides[verdict].append(_answering(fields, text, "a judged response"))
    return [Pair(*pair) for pair in zip(sides[True], sides[False], strict=False)]


def _judged_responses(row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    items = (item for v in row.values() for item in (v if isinstance(v, list) else [v]))
    return [item for item in items if isinstance(item, Mapping) and first_present(item, _VERDICTS)]


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Fields], list[Example]]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_CHAT_EXTRAS = ("system", "tools")
_PROMPT_EXTRAS = (*_CHAT_EXTRAS, "input", "history")
_PAIRS = Format("pairs", _pair, ("chosen", "rejected"), ("prompt", "messages", *_PROMPT_EXTRAS))
_JUDGED = Format("judged responses", _judged, ("prompt",), _PROMPT_EXTRAS)
_DOCUMENT = Format("text", _document, ("text",))
_SINGLE = (
    Format("chat", _messages, ("messages",), _CHAT_EXTRAS),
    Format("prompt and answer", _exchange, ("prompt", "answer"), (*_PROMPT_EXTRAS, "thinking")),
    Format("instruction with instances", _instances, ("prompt", "instances"), _CHAT_EXTRAS),
    _PAIRS,
    _DOCUMENT,
)


class Reader:
    """Reads the rows of one file. They may differ in format."""

    def __init__(self, columns: Columns, pairs: bool) -> None:
        self._named = {role: getattr(columns, role) for role in columns.changed()}
        self._formats = (_PAIRS, _JUDGED) if pairs else _SINGLE
        self._pairs = pairs
        self._detect = lru_cache(maxsize=64)(self._detect_anew)
        self._last: tuple[Format, dict[str, str]] | None = None

    def read(self, row: Mapping[str, Any]) -> tuple[str, list[Example]]:
        """A description of the row's format, and its examples."""
        found = self._detect(tuple(key for key, value in row.items() if value is not None))
        if found and found[0] is _JUDGED and not _judged_responses(row):
            found = None
        # A row that has lost a column is a fault to report, not a document.
        if self._last and (
            not found or (found[0] is _DOCUMENT and first_present(row, self._last[1].values()))
        ):
            found = self._last
        if not found:
            raise BadRow(self._explain(row))
        form, columns = self._last = found
        return f"{form.name} ({', '.join(columns.values())})", form.read(Fields(row, columns))

    def _detect_anew(self, keys: tuple[str, ...]) -> tuple[Format, dict[str, str]] | None:
        free = {plain_name(key): key for key in keys}
        for name in self._named.values():
            free.pop(plain_name(name), None)
        for form in self._formats:
            if self._named.keys() - {*form.required, *form.optional}:
                continue
            columns: dict[str, str] = {}
            for role in (*form.required, *form.optional):
                usual = (free.get(plain_name(name)) for name in NAMES[role])
                unused = (key for key in usual if key is not None and key not in columns.values())
                if name := self._named.get(role) or next(unused, None):
                    columns[role] = name
            if all(role in columns for role in form.required):
                return form, columns
        return None

    def _explain(self, row: Mapping[str, Any]) -> str:
        wanted = (
            "chosen and rejected, with or without a prompt"
            if self._pairs
            else "messages; prompt and completion; question and answer; Alpaca's columns; text"
        )
        using = f" that uses data.columns.{' and '.join(self._named)}" if self._named else ""
        present = ", ".join(f"{key!s:.40}" for key, value in row.items() if value is not None)
        return (
            f"its columns ({present}) are in no known format{using}. Burnish looks for {wanted}. "
            "Name others in data.columns"
        )
