"""Recognize a row's format from its columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from burnish.config.methods import RowKind
from burnish.data.examples import Example, PromptExample
from burnish.data.parsers import formats
from burnish.data.parsers.columns import first_present, is_blank, lookup, normalize_name
from burnish.data.parsers.fields import RowFields
from burnish.data.parsers.flags import VERDICTS
from burnish.data.parsers.options import option_columns

_REQUEST = "responses_create_params"  # NeMo Gym's.
# The usual names of each column, in order of preference.
NAMES = {
    "messages": formats.CHATS,
    "prompt": (
        *("prompt", "instruction", "question", "problem", f"{_REQUEST}.input", "query", "input"),
        *("message", "text", "user", "human", "context"),
    ),
    "answer": (
        *("completion", "response", "output", "solution", "answer", "assistant", "target"),
        *("reply", "final", "answer_key"),
    ),
    "input": ("input", "question", "query"),
    "context": ("context",),
    "body": ("body", "passage"),
    "system": ("system", "system_prompt", f"{_REQUEST}.instructions"),
    "thinking": ("thinking", "reasoning", "reasoning_content"),
    "tools": ("tools", "functions", f"{_REQUEST}.tools"),
    "template_args": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
    "reasoning_effort": ("reasoning_effort",),
    "history": ("history",),
    "instances": ("instances",),
    "text": ("text", "content", "document"),
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred", "preferred_output"),
    "rejected": (
        *("rejected", "rejected_response", "rejected_messages", "dispreferred"),
        "non_preferred_output",
    ),
}
# In order of preference: verl's, GSM8K's, NeMo Gym's, MATH's and ARC's, and common variants.
ANSWER_COLUMNS = (
    *("reward_model.ground_truth", "answer", "ground_truth", "expected_answer", "solution"),
    "answer_key",
)
KNOWN_NAMES = (*chain(*NAMES.values()), *ANSWER_COLUMNS)

CHAT_ROLES = ("system", "tools", "template_args", "enable_thinking", "reasoning_effort")
_PROMPT_ROLES = ("body", "input", "context", "history")
_EXTRAS = (*CHAT_ROLES, *_PROMPT_ROLES)


@dataclass(frozen=True)
class RowFormat:
    """A set of column roles, and the function that reads a row that has them."""

    name: str
    read: Callable[[RowFields], Sequence[Example | PromptExample]]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The column names of those roles whose usual ones do not apply in this format."""
    unless: tuple[str, ...] = ()
    """A row that has one of these columns is in another format."""
    has_options: bool = True


_PAIR_EXTRAS = ("prompt", "messages", *_EXTRAS)
PAIR = RowFormat("pairs", formats.read_pair, ("chosen", "rejected"), _PAIR_EXTRAS)
JUDGED = RowFormat("judged responses", formats.read_judged_pairs, ("prompt",), _EXTRAS)
DOCUMENT = RowFormat("text", formats.read_document, ("text",), has_options=False)
# ms-swift adds a rejected reply to a row of SFT, whose own reply is the chosen one.
_ADDED_REJECTION = RowFormat(
    "pairs",
    formats.read_pair,
    ("chosen", "rejected"),
    _PAIR_EXTRAS,
    {"chosen": ("completion", "response", "output", *formats.CHATS)},
)
# Only together: elsewhere, expected_answer is the bare result beside a worked solution.
_LLAMA_STACK = {"messages": ("chat_completion_input",), "answer": ("expected_answer",)}

_TEXT_FORMATS = (
    RowFormat("chat", formats.read_chat, ("messages", "answer"), CHAT_ROLES, _LLAMA_STACK),
    RowFormat("chat", formats.read_chat, ("messages",), (*CHAT_ROLES, "answer", "thinking")),
    RowFormat(
        "prompt and answer",
        formats.read_prompt_completion,
        ("prompt", "answer"),
        (*_EXTRAS, "thinking"),
    ),
    RowFormat(
        "instances", formats.read_instances, ("prompt", "instances"), CHAT_ROLES, has_options=False
    ),
    PAIR,
    DOCUMENT,
)
_PAIR_FORMATS = (PAIR, _ADDED_REJECTION, JUDGED)
_LABELS = {"label": VERDICTS}
_LABELED_FORMATS = (
    RowFormat(
        "labeled", formats.read_labeled, ("answer", "label"), (*_PAIR_EXTRAS, "thinking"), _LABELS
    ),
    PAIR,
    _ADDED_REJECTION,
    RowFormat("labeled", formats.read_labeled, ("messages", "label"), CHAT_ROLES, _LABELS),
    replace(JUDGED, read=formats.read_judged_labels),
)

_PROMPT_NAMES = {
    "messages": (*formats.CHATS, *_LLAMA_STACK["messages"]),
    "prompt": tuple(name for name in NAMES["prompt"] if name != "text"),
    "answer": ANSWER_COLUMNS,
}
PROMPT_COLUMNS = (*_PROMPT_NAMES["prompt"], *_PROMPT_NAMES["messages"])
_PROMPT_FORMATS = (
    RowFormat(
        "prompt",
        formats.read_prompt,
        ("messages",),
        ("answer", *CHAT_ROLES),
        _PROMPT_NAMES,
        unless=("prompt", "question", "problem", f"{_REQUEST}.input"),
    ),
    RowFormat("prompt", formats.read_prompt, ("prompt",), ("answer", *_EXTRAS), _PROMPT_NAMES),
)
WITHOUT_PROMPT = RowFormat(
    "prompt", formats.read_prompt, (), ("answer", *CHAT_ROLES), _PROMPT_NAMES
)
"""A prompt template may make its prompt of other columns, and so may an environment or agent."""
FORMATS: Mapping[RowKind, Sequence[RowFormat]] = {
    "text": _TEXT_FORMATS,
    "pairs": _PAIR_FORMATS,
    "scored_pairs": _PAIR_FORMATS,
    "labeled": _LABELED_FORMATS,
    "prompts": _PROMPT_FORMATS,
}
"""The formats that each kind of row may come in, in the order in which they are tried."""


class ColumnMapping(NamedTuple):
    """A format, and the row's column for each of its roles."""

    format: RowFormat
    columns: dict[str, str]
    options: tuple[str, ...]


def with_tools(row: Mapping[str, Any], tools: list[Any], column: str | None) -> Mapping[str, Any]:
    """Return the row with these tools, unless it lists some already."""
    if not tools:
        return row
    column = column or first_present(row, NAMES["tools"]) or "tools"
    return {**row, column: tools} if is_blank(lookup(row, column)) else row


def detect(
    keys: Sequence[str],
    candidates: Sequence[RowFormat],
    named: Mapping[str, str],
    fixed: Mapping[str, str],
    placed: frozenset[str] | None,
) -> ColumnMapping | None:
    """Return the first format whose columns are among the keys.

    `named` holds the recipe's columns, and `fixed` those that earlier rows have settled. `placed`
    holds the columns that the prompt template places itself, if there is a template.
    """
    given = {**fixed, **named}
    free = {normalize_name(key): key for key in keys}
    for name in given.values():
        free.pop(normalize_name(name), None)
    # A template that does not place the prompt would lose whatever was joined to it.
    skipped = () if placed is None else placed - {"prompt"} if "prompt" in placed else free
    joinable = {name: key for name, key in free.items() if name not in skipped}
    pools = dict.fromkeys(_PROMPT_ROLES, (joinable,)) | {"prompt": (joinable, free)}
    is_fully_named = named.keys() >= {"prompt", "answer"}
    for row_format in candidates:
        roles = (*row_format.required, *row_format.optional)
        has_other_prompt = any(normalize_name(name) in free for name in row_format.unless)
        if given.keys() - {*roles} or (
            has_other_prompt and not given.keys() & {*row_format.required}
        ):
            continue
        columns: dict[str, str] = {}
        for role in roles:
            names = row_format.names.get(role) or NAMES[role]
            if role == "input" and normalize_name(columns.get("prompt", "")) == "instruction":
                names = (*names, "problem")  # The instruction says only what to do with it.
            may_guess = role in (*CHAT_ROLES, "label") or not is_fully_named
            usual = _usual(names if may_guess else (), pools.get(role, (free,)))
            unused = (key for key in usual if key not in columns.values())
            if column := given.get(role) or next(unused, None):
                columns[role] = column
        if all(role in columns for role in row_format.required):
            left = (key for key in joinable.values() if key not in columns.values())
            return ColumnMapping(
                row_format, columns, option_columns(left) if row_format.has_options else ()
            )
    return None


def _usual(names: Sequence[str], pools: Sequence[Mapping[str, str]]) -> Iterator[str]:
    plain = [normalize_name(name) for name in names]
    return (pool[name] for pool in pools for name in plain if name in pool)
