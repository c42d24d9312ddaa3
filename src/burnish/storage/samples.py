"""What the writer and the readers of samples.jsonl agree on."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Record = dict[str, Any]

SAME = "same"
"""It stands for the value of a key in `_REPEATED` that the line before has too."""
_REPEATED = ("opening", "tools")
# An agent runs its own tools, and OpenAI's messages have no flag for an error.
_ERROR = re.compile(
    r"""\s*((?i:error|an error occurred)\b|[A-Z]\w*(Error|Exception):|Traceback \("""
    r"""|\{\s*["']error["']:\s*["'{])"""
)


def without_repeats(group: Iterable[Record]) -> Iterator[Record]:
    """Write a group's opening and tools once, since they are often longer than its episodes."""
    before: Record = {}
    for record in group:
        yield record | {k: SAME for k in _REPEATED if k in record and record[k] == before.get(k)}
        before = record


def with_repeats(records: Iterable[Record]) -> Iterator[Record]:
    before: Record = {}
    for record in records:
        before = record | {key: before.get(key) for key in _REPEATED if record.get(key) == SAME}
        yield before


def as_chat(prompt: Any) -> Any:
    """Return the opening of a record that has none of its own."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def is_tool_error(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "tool" and bool(_ERROR.match(str(message.get("content"))))
