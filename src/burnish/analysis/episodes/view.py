"""A record of samples.jsonl in the form that episodes.js draws.

Rewards log what they like into a record, so no key is trusted to have its usual type.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from burnish.storage.samples import Record, as_chat, is_tool_error
from burnish.templates.reasoning import DEFAULT_TAGS
from burnish.utils.console import escape_control

OUTCOMES = ("failed", "reward missing", "tool error", "cut off", "out of turns")

_MAX_CHARACTERS = 6000
_OWN_KEYS = {
    *("step", "group", "row", "prompt", "answer", "opening", "tools", "response", "tool_calls"),
    *("messages", "branches", "failure", "reward", "rewards", "own_rewards", "length_penalty"),
    *("advantage", "tokens", "stop_reason"),
}


def episode_view(record: Record) -> Record:
    own_turns, reasons = _messages(record.get("messages")), list(failure_reasons(record))
    if record.get("stop_reason") == "failure" and not record.get("failure"):
        reasons.append("The episode failed, and the reason was not recorded.")
    logged = [(k, v) for k, v in record.items() if k not in _OWN_KEYS and not _is_failure(k)]
    numbers = ("step", "group", "reward", "length_penalty", "advantage", "tokens")
    return {key: finite(record.get(key)) for key in numbers} | {
        "opening": [*map(_message, _opening(record))],
        "messages": [*map(_message, own_turns or _single_reply(record))],
        "branches": [*map(_branch, _messages(record.get("branches")))],
        "answer": _text(record.get("answer")),
        "rewards": [[_text(name), value] for name, value in named_rewards(record).items()],
        "outcomes": outcomes(record),
        "failures": [*map(_text, reasons)],
        "logged": [[_text(name), _text(value)] for name, value in logged if value is not None],
    }


def showcase_sample(reply: Record) -> Record:
    """Return a line of showcase.jsonl in the form of samples.jsonl."""
    asked = [("system", reply.get("system")), ("user", reply.get("prompt"))]
    said = {"role": "assistant", "thinking": reply.get("reasoning"), "content": reply.get("answer")}
    return {
        "opening": [{"role": role, "content": text} for role, text in asked if text],
        "messages": [said],
        "stop_reason": reply.get("stop_reason"),
    }


def outcomes(record: Record) -> list[str]:
    """Return those of `OUTCOMES` that apply."""
    ending, has_failed = record.get("stop_reason"), record.get("stop_reason") == "failure"
    lacks_a_part = record.get("reward") is None and None in named_rewards(record).values()
    branches = [branch.get("messages") for branch in _messages(record.get("branches"))]
    applies = (
        has_failed,
        not has_failed and (lacks_a_part or any(failure_reasons(record))),
        any(is_tool_error(m) for ms in (record.get("messages"), *branches) for m in _messages(ms)),
        ending == "length",
        ending == "turns",
    )
    return [name for name, does in zip(OUTCOMES, applies, strict=True) if does]


def failure_reasons(record: Record) -> Iterator[str]:
    """Yield why the episode failed, and why any of its rewards did."""
    for key, reason in record.items():
        if reason and _is_failure(key):
            name = key.removeprefix("reward_").removesuffix("_failure")
            yield str(reason) if key == "failure" else f"The reward {name} {reason}"


def named_rewards(record: Record) -> dict[str, float | None]:
    parts = record.get("rewards")
    return {name: finite(v) for name, v in parts.items()} if isinstance(parts, dict) else {}


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _is_failure(key: str) -> bool:
    return key == "failure" or (key.startswith("reward_") and key.endswith("_failure"))


def _messages(value: Any) -> list[Record]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _opening(record: Record) -> list[Record]:
    return _messages(record.get("opening")) or _messages(as_chat(record.get("prompt") or None))


def _single_reply(record: Record) -> list[Record]:
    """Split a response after its reasoning. The tags stay, since a reward may depend on them."""
    text = str(record.get("response") or "")
    if not text and record.get("stop_reason") == "failure":
        return []
    reasoning, end, content = text.rpartition(DEFAULT_TAGS.after_reasoning.strip())
    if not end and text.lstrip().startswith(DEFAULT_TAGS.before_reasoning.strip()):
        reasoning, content = text, ""
    parts = {"thinking": reasoning + end, "content": content.lstrip("\n") if end else content}
    return [{"role": "assistant", **parts, "tool_calls": record.get("tool_calls")}]


def _branch(branch: Record) -> Record:
    fork = {key: finite(branch.get(key)) for key in ("parent", "shared")}
    return fork | {"messages": [*map(_message, _messages(branch.get("messages")))]}


def _message(message: Mapping[str, Any]) -> Record:
    functions = (call.get("function", call) for call in _messages(message.get("tool_calls")))
    optional = {
        "name": _text(message.get("name")),
        "thinking": _text(message.get("thinking")),
        "calls": [
            [_text(function.get("name")), _text(function.get("arguments"))]
            for function in _messages(list(functions))
        ],
        "error": is_tool_error(message),
    }
    shown = {"role": _text(message.get("role")), "content": _text(message.get("content"))}
    return shown | {key: value for key, value in optional.items() if value}


def _text(value: Any) -> str:
    """Return text with its control characters shown. Of a very long one, the two ends are kept."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if (excess := len(text) - _MAX_CHARACTERS) > 0:
        gap, half = f"[{excess:,} characters are left out of this page]", _MAX_CHARACTERS // 2
        text = f"{text[:half]}\n\n{gap}\n\n{text[-half:]}"
    return escape_control(text)
