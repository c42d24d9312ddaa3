"""Read tool calls from a reply, in the form in which the model's own template writes them.

The form is learned from a probe call that the template renders: one JSON object, a name followed
by JSON arguments, or a name followed by tagged arguments.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from burnish.templates.template import ChatTemplate, Message, TemplateRefusal, Tools

Function = dict[str, Any]

_NAME, _ARGUMENTS = "probe_function", {"first_key": "first_value", "second_key": 271828}
_FUNCTION = {"name": _NAME, "arguments": _ARGUMENTS}
_CALL = {"id": "call00000", "type": "function", "function": _FUNCTION}
_TAGGED = re.compile(
    rf"(.*){_NAME}(.+?)first_key(.+?)first_value(.+?)second_key.+?271828(.*)", re.DOTALL
)
_ANY_NAME = r"\s*(?P<name>[\w.-]+)"
# Where nothing announces a call, the reply must be one, perhaps after a control token.
_BARE = r"\A\s*(?:<[^<>]+>)?\s*(?=\{)"
_CONTROL = re.compile(r"<[|\uff5c].*", re.DOTALL)


@dataclass(frozen=True)
class CallFormat:
    template: ChatTemplate
    opening: re.Pattern[str]
    """What comes before a call's JSON or its tags. It captures the name, if that is there."""
    argument: re.Pattern[str] | None = None
    """One tagged argument: its key and its value."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        """A form counts only if it reads the probe back exactly."""
        probe = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        prompt, reply, *_ = template.turn([{"role": "user", "content": "?"}], probe)
        for patterns in _forms(template.markers.split(prompt, reply).answer):
            form = cls(template, *(re.compile(pattern, re.DOTALL) for pattern in patterns))
            if form.read(prompt, reply).get("tool_calls") == [_CALL]:
                return form
        raise TemplateRefusal("the chat template writes no tool calls that Burnish can read")

    def read(self, prompt: str, text: str, tools: Tools = None, first_id: int = 0) -> Message:
        """A call that is malformed, or only thought about, stays part of the text."""
        reasoning, answer = self.template.markers.split(prompt, text)
        # In gpt-oss's format, a call ends the reasoning without the marker that an answer has.
        searched = answer or (text if self.template.markers.before_answer else "")
        opening = self.opening.search(searched)
        if not opening or not (functions := list(self._functions(searched, opening, tools))):
            return reply_message(reasoning, answer)
        content = searched[: opening.start()] if answer else ""
        reasoning, content = (_CONTROL.sub("", part).strip() for part in (reasoning, content))
        calls = [
            # Some templates insist on nine letters or digits.
            {"id": f"call{number:05}", "type": "function", "function": function}
            for number, function in enumerate(functions, first_id)
        ]
        return reply_message(reasoning, content) | {"tool_calls": calls}

    def _functions(self, text: str, first: re.Match[str], tools: Tools) -> Iterator[Function]:
        if "name" not in self.opening.groupindex:
            for _, value in _objects(text, first.end()):
                given = value.get("arguments", value.get("parameters"))
                if isinstance(value.get("name"), str) and isinstance(given, Mapping):
                    yield {"name": value["name"], "arguments": given}
            return
        names_and_bodies = self.opening.split(text)[1:]
        for name, body in zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True):
            if self.argument:
                pairs = self.argument.findall(body)
                yield {"name": name, "arguments": {k: _typed(v, tools, name, k) for k, v in pairs}}
            elif (found := next(_objects(body), None)) and found[0] == body.find("{"):
                yield {"name": name, "arguments": found[1]}


def reply_message(reasoning: str, content: str) -> Message:
    return {"role": "assistant", "content": content} | (
        {"thinking": reasoning} if reasoning else {}
    )


def _forms(reply: str) -> Iterator[list[str]]:
    for start, value in _objects(reply):
        if value.get("name") == _NAME:
            yield [_loosely(reply[:start]) or _BARE]
        elif words := reply[:start].rpartition(_NAME)[0].split():
            yield [_loosely(_last_tag(words[-1])) + _ANY_NAME]
    if tagged := _TAGGED.match(reply):
        lead, before_key, between, after_value, _ = tagged.groups()
        key_tag = _last_tag(before_key)
        end = _loosely(after_value.removesuffix(key_tag))
        argument = rf"{_loosely(key_tag)}\s*([\w.-]+)\s*{_loosely(between)}\n?(.*?)\n?{end}"
        yield [_loosely(lead) + _ANY_NAME, argument]


def _loosely(text: str) -> str:
    """Models are not exact about spaces."""
    return r"\s*".join(map(re.escape, text.split()))


def _last_tag(text: str) -> str:
    return text[max(0, text.rfind("<")) :]


def _typed(value: str, tools: Tools, name: str, key: str) -> Any:
    """Tags hold text, so only the tool's schema tells 42 from "42"."""
    with suppress(LookupError, TypeError, AttributeError, StopIteration):
        tool = next(tool["function"] for tool in tools or () if tool["function"]["name"] == name)
        if tool["parameters"]["properties"][key].get("type") == "string":
            return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _objects(text: str, position: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """The outermost JSON objects in a text, each with its start."""
    decoder = json.JSONDecoder()
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
        else:
            yield start, value
