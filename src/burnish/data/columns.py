"""Find the prompt and the reference answer in a row."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from burnish.errors import InputError, did_you_mean

Prompt = str | list[dict[str, Any]]
"""Text, or chat messages."""

# In order of preference: verl's, GSM8K's and MATH's names, and common variants.
_USUAL = {
    "prompt": ("prompt", "question", "problem"),
    "answer": (
        "reward_model.ground_truth",
        "answer",
        "ground_truth",
        "expected_answer",
        "solution",
    ),
}
_ABSENT = object()


def find_column(row: Mapping[str, Any], role: str, named: str | None, place: str) -> str | None:
    """The column that plays `role`, if one does."""
    if named is None:
        usual = (name for name in _USUAL[role] if _lookup(row, name) is not _ABSENT)
        return next(usual, None)
    if _lookup(row, named) is _ABSENT:
        raise InputError(
            f"{place}: there is no column {named!r}, which data.columns.{role} names. "
            f"{did_you_mean(named, map(str, row))}"
        )
    return named


def no_column_error(role: str, row: Mapping[str, Any], place: str) -> InputError:
    return InputError(
        f"{place}: no {role} column (looked for {', '.join(_USUAL[role])}). "
        f"Set data.columns.{role} to one of: {', '.join(map(str, row))}."
    )


def read_prompt(row: Mapping[str, Any], column: str, place: str) -> Prompt:
    prompt = _lookup(row, column)
    if prompt is _ABSENT:
        raise InputError(f"{place}: the column {column!r} is missing, though the first row has it.")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise InputError(f"{place}: the prompt in {column!r} is empty. Fill or remove the row.")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        raise InputError(
            f"{place}: {column!r} must be text, or a list of messages with a role and text content."
        )
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{place}: the prompt ends with the assistant's turn. Remove that turn.")
    return prompt


def read_answer(row: Mapping[str, Any], column: str | None) -> str | None:
    """The answer as text. None where there is none, or it is neither text nor a number."""
    answer = _lookup(row, column) if column else None
    if isinstance(answer, str):
        return answer.strip() or None
    if isinstance(answer, int | float | Decimal) and not isinstance(answer, bool):
        return None if isinstance(answer, float) and not math.isfinite(answer) else str(answer)
    return None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(part), str) for part in ("role", "content")
    )


def _lookup(row: Any, name: str) -> Any:
    """A column by its name in any case, or else by a dotted path into nested objects."""
    if not isinstance(row, Mapping):
        return _ABSENT
    if name in row:
        return row[name]
    for key, value in row.items():
        if str(key).strip().lower() == name.lower():
            return value
    outer, dot, inner = name.partition(".")
    return _lookup(_lookup(row, outer), inner) if dot else _ABSENT
