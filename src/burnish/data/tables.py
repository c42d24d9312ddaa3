"""Tables with one message in each row, gathered into conversations."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from burnish.data.columns import as_flag, as_text, first_present, lookup
from burnish.data.detection import NAMES
from burnish.data.messages import as_message, is_role
from burnish.data.records import BadRow, Record, Tally
from burnish.errors import InputError
from burnish.recipe.data import Columns

TABLE_NAMES = {
    "conversation": (
        *("conversation_id", "conv_id", "chat_id", "dialogue_id", "dialog_id", "thread_id"),
        *("session_id", "conversation", "id"),
    ),
    "role": ("role", "speaker", "from", "sender", "author"),
    "content": ("content", "message", "text", "value", "utterance"),
    "order": (
        *("turn", "turn_id", "turn_index", "turn_number", "message_index", "order", "position"),
        *("seq", "timestamp", "created_at"),
    ),
}
_OF_THE_WHOLE = ("system", "tools")


def table_columns(row: Any, named: Columns) -> dict[str, str] | None:
    """The table's columns, if this is a row of one."""
    usual = TABLE_NAMES | {role: NAMES[role] for role in ("thinking", *_OF_THE_WHOLE)}
    if not isinstance(row, Mapping) or {*named.changed()} - {*usual}:
        return None
    found = {role: getattr(named, role) or first_present(row, usual[role]) for role in usual}
    # An `author` may just as well be that of a document.
    if not named.role and found["role"] != "role" and not is_role(lookup(row, found["role"])):
        return None
    if found["role"] and found["content"] and not found["conversation"]:
        raise InputError(
            "data.columns.conversation: the rows are single messages, but no column says which "
            f"conversation each belongs to. Name one of: {', '.join(map(str, row))}."
        )
    complete = found["role"] and found["content"] and found["conversation"]
    return {role: name for role, name in found.items() if name} if complete else None


def conversations(
    records: Iterable[Record], columns: Mapping[str, str], flags: Iterable[str], tally: Tally
) -> Iterator[Record]:
    """One row of `messages` for each conversation. One bad or flagged message stands for it all."""
    # A conversation's rows may lie far apart, so they are sorted on disk.
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (conversation, place, row)")
        database.executemany("INSERT INTO rows VALUES (?, ?, ?)", _labelled(records, columns))
        rows = database.execute(
            "SELECT min(rowid) OVER (PARTITION BY conversation) AS start, place, row FROM rows "
            "ORDER BY start, rowid"
        )
        for _, own in groupby(rows, key=lambda row: row[0]):
            yield _joined(
                [Record(place, json.loads(row)) for _, place, row in own], columns, flags, tally
            )


def _labelled(records: Iterable[Record], columns: Mapping[str, str]) -> Iterator[tuple[str, ...]]:
    conversation = ""
    for place, row in records:
        try:
            if not isinstance(row, Mapping):
                raise row if isinstance(row, BadRow) else BadRow("a row must be an object")
            # Spreadsheets often give the id only in a conversation's first row.
            own = as_text(lookup(row, columns["conversation"]), "its id", not conversation)
        except BadRow as fault:  # Skipping it would leave a hole in some unknown conversation.
            raise InputError(f"{place}: {fault}.") from None
        conversation = own.strip() or conversation
        yield json.dumps(conversation), place, json.dumps(row, default=str)


def _joined(
    records: list[Record], columns: Mapping[str, str], flags: Iterable[str], tally: Tally
) -> Record:
    messages = []
    joined: dict[str, Any] = {}
    for place, row in records:
        try:
            fields = {role: lookup(row, name) for role, name in columns.items()}
            extras = {k: lookup(row, k) for k in ("tool_calls", "tool_call_id", "weight")}
            messages.append(as_message(extras | fields, "the message"))
            joined |= {role: joined.get(role) or fields.get(role) for role in _OF_THE_WHOLE}
            for flag in (flag for flag in flags if lookup(row, flag) is not None):
                joined[flag] = joined.get(flag) or as_flag(lookup(row, flag), repr(flag))
        except BadRow as fault:
            return Record(place, fault)
    if order := columns.get("order"):
        try:
            moments = [_moment(lookup(row, order)) for _, row in records]
            messages = [messages[i] for i in sorted(range(len(messages)), key=moments.__getitem__)]
        except ValueError:
            note = f"keeps the file's order, since {order!r} holds neither numbers nor ISO times"
            tally.count("noted", note, records[0].place)
    return Record(records[0].place, joined | {"messages": messages})


def _moment(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        time = datetime.fromisoformat(str(value).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
