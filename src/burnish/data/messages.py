"""Chat messages in any common dialect, as the one that chat templates expect."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from burnish.data.columns import as_flag, as_text, first_present, is_blank, lookup, plain_name
from burnish.data.records import BadRow
from burnish.templates import Message

IMAGE_PARTS = ("image", "image_url", "input_image")
_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "agent", "functioncall"),
    "tool": ("tool", "function", "observation", "functionresponse", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "message")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("thinking", "reasoning_content", "reasoning")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{[^\[]*?["'](role|from)["']\s*:""")
_WRITTEN_CONTENT = re.compile(rf"""["']({"|".join(_CONTENT_KEYS + _CALL_KEYS)})["']\s*:""")


def is_chat(value: Any) -> bool:
    """Also true of a chat that is written as text, as it is in a table's cell."""
    if isinstance(value, str):
        return bool(_WRITTEN_CHAT.match(value) and _WRITTEN_CONTENT.search(value))
    first = value[0] if isinstance(value, list) and value else value
    is_message = first_present(first, _ROLE_KEYS) and first_present(
        first, (*_CONTENT_KEYS, *_CALL_KEYS)
    )
    return bool(is_message or lookup(value, "messages"))


def is_role(speaker: Any) -> bool:
    return plain_name(speaker) in _ROLES


def structured(value: Any, what: str) -> Any:
    """Lists and objects reach a table's cells as JSON or, from pandas, as Python's own text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"{what} is not valid JSON: {value!r:.60}") from None


def as_messages(value: Any, what: str) -> list[Message]:
    value = structured(value, what)
    if isinstance(value, Mapping):
        value = value.get("messages", [value])
    if not isinstance(value, list) or not value:
        raise BadRow(f"{what} must be a list of messages with a role and content")
    return [as_message(item, f"message {n} of {what}") for n, item in enumerate(value, start=1)]


def as_message(item: Any, what: str) -> Message:
    """Holds no null: templates test whether a key is there, not whether it has a value."""
    speaker = lookup(item, first_present(item, _ROLE_KEYS))
    if is_blank(speaker):
        raise BadRow(f"{what} must be an object with a role and content")
    role = _ROLES.get(plain_name(speaker))
    if role is None:
        raise BadRow(f"{what} has the role {speaker!r:.40}. Use one of: {', '.join(_SPEAKERS)}")
    content = lookup(item, first_present(item, _CONTENT_KEYS))
    calls = next(filter(None, map(item.get, _CALL_KEYS)), None)
    if plain_name(speaker) == "functioncall":  # ShareGPT gives a call as a message's whole text.
        content, calls = None, content
    text, reasoning = _content(content, role, what)
    reasoning = (
        as_text(lookup(item, first_present(item, _REASONING_KEYS)), what, False) or reasoning
    )
    if not text.strip() and role in ("user", "assistant") and not calls:
        raise BadRow(f"{what} has no content")
    message: Message = {"role": role, "content": text}
    message |= {key: item[key] for key in ("name", "tool_call_id") if not is_blank(item.get(key))}
    if role == "assistant":
        message |= {"thinking": reasoning} if reasoning else {}
        message |= {"tool_calls": _calls(calls, what)} if calls else {}
        if not is_blank(weight := item.get("weight")) and not as_flag(
            weight, f"the weight of {what}"
        ):
            message["weight"] = 0
    return message


def as_tools(value: Any, what: str) -> list[dict[str, Any]] | None:
    if is_blank(value) or not (tools := _objects(value, what)):
        return None
    tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    if not all(isinstance(lookup(tool, "function.name"), str) for tool in tools):
        raise BadRow(f"each tool in {what} needs a name")
    return tools


def _content(content: Any, role: str, what: str) -> tuple[str, str]:
    """The text and the reasoning."""
    in_parts = isinstance(content, list) and all(
        isinstance(part, str) or lookup(part, "type") for part in content
    )
    all_text = in_parts and content and all(lookup(part, "type") == "text" for part in content)
    if role == "tool" and isinstance(content, list | Mapping) and not all_text:
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if not in_parts:
        return as_text(content, f"the content of {what}", required=False), ""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for part in ({"type": "text", "text": p} if isinstance(p, str) else p for p in content):
        kind = str(lookup(part, "type")).removeprefix("input_").removeprefix("output_")
        kind = "thinking" if kind == "reasoning" else kind
        if kind in IMAGE_PARTS:  # For a model that reads images, they are markers by now.
            raise BadRow(f"{what} has a part of type {kind!r}, but the model reads only text")
        if kind not in texts:
            raise BadRow(f"{what} has a part of type {kind!r:.40}, which Burnish cannot read")
        text = lookup(part, first_present(part, (kind, "text", "reasoning")))
        texts[kind].append(text if isinstance(text, str) else as_text(text, f"a part of {what}"))
    return "".join(texts["text"]), "".join(texts["thinking"])


def _calls(value: Any, what: str) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(value, f"the tool call in {what}"):
        function = call.get("function", call)
        if not isinstance(lookup(function, "name"), str):
            raise BadRow(f"a tool call in {what} has no name")
        arguments = function.get("arguments", function.get("parameters")) or {}
        arguments = structured(arguments, f"a tool call's arguments in {what}")
        identity = {"id": call["id"]} if call.get("id") else {}
        function = {"name": function["name"], "arguments": arguments}
        calls.append({**identity, "type": "function", "function": function})
    return calls


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structured(value, what)
    items = [structured(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, Mapping) for item in items):
        raise BadRow(f"{what} must be a list of objects")
    return items
