"""Read one row in the format that its columns show, and account for each of those columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

from burnish.config.data import ColumnsConfig
from burnish.config.methods import RowKind
from burnish.data.examples import (
    ChatExample,
    Example,
    PairExample,
    PromptExample,
    Side,
    TextExample,
)
from burnish.data.images import IMAGE_COLUMNS
from burnish.data.parsers import detection, formats
from burnish.data.parsers.columns import (
    first_present,
    is_blank,
    keys_called,
    lookup,
    normalize_name,
)
from burnish.data.parsers.detection import ANSWER_COLUMNS, KNOWN_NAMES, NAMES, ColumnMapping
from burnish.data.parsers.fields import RowFields
from burnish.data.parsers.flags import VERDICTS, loss_flags, may_be_marked, verdicts
from burnish.data.parsers.notes import RowNotes
from burnish.data.rows import BadRow
from burnish.utils.errors import join_names

SAME_SIDES = "the same on both sides"
_NOT_TO_LEARN = "marked not to be learned"
_PROMPT_ROLES = ("prompt", "messages")
_EXPECTED = {
    "text": "messages; prompt and completion; question and answer; Alpaca's columns; text",
    "labeled": "prompt, completion and label; messages and label; chosen and rejected",
}
_FOR_REWARDS = (
    *ANSWER_COLUMNS,
    *("reward_model.style", "rubric", "gym_task", "tool_calls", "expected_tool_calls"),
    *("expected_action", "test", "tests", "test_list", "test_cases", "test_imports"),
    *("test_setup_code", "input_output", "entry_point", "canonical_solution", "stdin", "stdout"),
    "expected_output",
)


class RowParser:
    """Reads the rows of one file. They may differ in format."""

    def __init__(
        self,
        row_kind: RowKind,
        columns: ColumnsConfig = ColumnsConfig(),  # noqa: B008
        drop_if: Sequence[str] = (),
        placed: frozenset[str] | None = None,
        honors_flags: bool = True,
        needs_prompt: bool = True,
    ) -> None:
        """`placed` holds the columns that the prompt template places itself, if there is one."""
        self.ignored = frozenset(map(normalize_name, columns.ignore))
        self._named = {role: name for role, name in columns.named.items() if role != "images"}
        self._kind, self._is_prompt = row_kind, row_kind == "prompts"
        self._candidates = [*detection.FORMATS[row_kind]]
        if placed is not None:
            self._candidates.append(detection.WITHOUT_PROMPT)
        self._placed, self._honors_flags = placed, honors_flags
        self._may_lack_prompt = not needs_prompt and placed is None
        named = [self._named[role] for role in _PROMPT_ROLES if role in self._named]
        self._prompt_columns = named or detection.PROMPT_COLUMNS
        images = [columns.images] if columns.images else IMAGE_COLUMNS
        for_rewards = _FOR_REWARDS if self._is_prompt else ()
        self._read_elsewhere = [*drop_if, *images, *(placed or ()), *for_rewards]
        paths = (name for name in (*KNOWN_NAMES, *self._named.values()) if "." in name)
        self._wrappers = {normalize_name(path.partition(".")[0]) for path in paths}
        self._detect = lru_cache(maxsize=64)(self._detect_uncached)
        self._last: ColumnMapping | None = None

    def read(
        self, row: Mapping[str, Any], notes: RowNotes
    ) -> tuple[str, Sequence[Any], str | None]:
        """Return the row's format, what it holds, and the reason to drop it if there is one."""
        given, row = row, self._without_empty_turn(row) if self._may_lack_prompt else row
        entries = dict(self._entries(row))
        bare = self._layout_without_prompt(row, entries)
        row_format, columns, options = layout = bare or self._layout(row, entries)
        fields = RowFields(row, columns, options, notes)
        items: Sequence[Any] = row_format.read(fields)
        if row is not given and items[0].prompt:
            items = [replace(items[0], prompt=[*items[0].prompt, {"role": "user", "content": ""}])]
        dropped = self._reason_to_drop(fields, layout, items) if self._honors_flags else None
        if not items:
            dropped = "lacking a right or a wrong response"
        if self._placed is not None and "prompt" not in self._placed and "prompt" in columns:
            fields.used -= {columns["prompt"]} if isinstance(items[0].prompt, str) else set()
        # An environment or an agent that may write the prompt is given every column.
        if not (self._may_lack_prompt or fields.used.issuperset(entries)):
            self._note_unread(entries, fields, items)
        if items and isinstance(items[0], PairExample) and self._kind == "text":
            notes.add("is a pair, of which sft learns the chosen side")
            items = [items[0].chosen]
        elif items and isinstance(items[0], PairExample) and self._kind == "labeled":
            items = _unpaired(items, fields)
            dropped = dropped if items else SAME_SIDES
        listing = "" if fields.used.isdisjoint(options) else " with options"
        return f"{row_format.name} ({', '.join(columns.values())}){listing}", items, dropped

    def _note_unread(
        self, entries: Mapping[str, Any], fields: RowFields, items: Sequence[Any]
    ) -> None:
        unused = _unused(tuple(entries), frozenset([*fields.used, *self._read_elsewhere]))
        unread = ((k, entries[k]) for k in unused if not _is_copy(entries[k], fields, items))
        fate = "left out of the prompt" if self._is_prompt else "not read"
        fields.notes.unread("column", unread, fate)

    def _entries(self, row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the filled columns. An object that dotted names reach into gives its own keys."""
        for key, value in row.items():
            name = normalize_name(key)
            if value is None or name in self.ignored:
                continue
            if name in self._wrappers and isinstance(value, Mapping):
                for inner, item in value.items():
                    if item is not None and normalize_name(f"{key}.{inner}") not in self.ignored:
                        yield f"{key}.{inner}", item
            else:
                yield key, value

    def _without_empty_turn(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Set aside the empty turn that stands for an environment's opening in TRL's data."""
        for key in keys_called(row, self._prompt_columns):
            match row[key]:
                case [*earlier, {"role": "user", "content": ""}]:
                    return {**row, key: earlier or None}
        return row

    def _layout_without_prompt(
        self, row: Mapping[str, Any], entries: Mapping[str, Any]
    ) -> ColumnMapping | None:
        if not self._may_lack_prompt:
            return None
        if not all(is_blank(lookup(row, name)) for name in self._prompt_columns):
            return None
        named = {role: name for role, name in self._named.items() if role not in _PROMPT_ROLES}
        return detection.detect([*entries], [detection.WITHOUT_PROMPT], named, {}, None)

    def _layout(self, row: Mapping[str, Any], entries: Mapping[str, Any]) -> ColumnMapping:
        # Rewards compare responses with the answers, so one file's come from one column.
        fixed: tuple[Any, ...] = ()
        if self._last and self._is_prompt:
            settled = self._last.columns.items()
            fixed = tuple(pair for pair in settled if pair[0] in ("prompt", "messages", "answer"))
        found = self._detect(tuple(entries), fixed)
        if found and found.format.name == detection.JUDGED.name and not formats.is_judged(row):
            found = None
        last = self._last
        if last and found is not last and (not found or _has_lost_a_column(row, found, last)):
            found = last._replace(options=found.options if found else ())
        if not found:
            raise BadRow(self._explain(row))
        if found.columns.get("prompt") == "context" and "prompt" not in self._named:
            for key in keys_called(row, ("prompt", "instruction", "question", "problem")):
                if row[key] is None:
                    raise BadRow(f"the prompt in {key!r} is empty or missing")
        self._last = found
        return found

    def _detect_uncached(
        self, keys: tuple[str, ...], fixed: tuple[Any, ...]
    ) -> ColumnMapping | None:
        found = detection.detect(keys, self._candidates, self._named, dict(fixed), self._placed)
        if not (found and self._is_prompt):
            return found
        columns, joined = found.columns, normalize_name(found.columns.get("input", ""))
        if self._named.get("prompt") in ANSWER_COLUMNS:
            columns.setdefault("answer", columns["prompt"])
        # An input beside an expected output is what the code reward gives to the program.
        has_output = {"stdout", "expectedoutput"} & {*map(normalize_name, keys)}
        is_test = has_output and joined == "input" and "answer" not in columns
        # A question beside the named prompt is another wording of it.
        is_other = "prompt" in self._named and joined in ("question", "query")
        if "input" not in self._named and (is_other or is_test):
            del columns["input"]
        return found

    def _reason_to_drop(
        self, fields: RowFields, layout: ColumnMapping, items: Sequence[Any]
    ) -> str | None:
        """Return why the row is not to be learned, if its marks say so."""
        if not may_be_marked(tuple(fields.row)):
            return _NOT_TO_LEARN if any(map(_is_masked, items)) else None
        for key, mask in fields.loss_masks().items():
            if not all(mask):
                raise BadRow(f"{key!r} can mask only a column of messages")
            fields.used.add(key)
        used = {*map(normalize_name, fields.used)}
        free = {key: value for key, value in fields.row.items() if normalize_name(key) not in used}
        flags, labels = dict(loss_flags(free, self.ignored)), {}
        if "label" not in layout.columns and (not self._is_prompt or items[0].reply):
            is_pair = any(isinstance(item, PairExample) for item in items)
            has_classes = is_pair or layout.format is detection.DOCUMENT or bool(layout.options)
            labels = dict(verdicts(free, self.ignored, has_classes))
        fields.used.update(flags, labels)
        if not all(labels.values()):
            return "labelled false"
        return _NOT_TO_LEARN if not all(flags.values()) or any(map(_is_masked, items)) else None

    def _explain(self, row: Mapping[str, Any]) -> str:
        present = join_names(key for key, value in row.items() if value is not None)
        if self._is_prompt:
            usual = ", ".join([*NAMES["prompt"][:4], "messages"])
            return (
                f"no prompt column (looked for {usual}). "
                f"Set data.columns.prompt to one of: {present}"
            )
        if self._kind == "labeled":
            labels = keys_called(
                row, [self._named["label"]] if "label" in self._named else VERDICTS
            )
            if labels and all(row[key] is None for key in labels):
                return f"the label in {labels[0]!r} is empty or missing"
        wanted = _EXPECTED.get(self._kind, "chosen and rejected, with or without a prompt")
        using = f" that uses data.columns.{' and '.join(self._named)}" if self._named else ""
        return (
            f"its columns ({present}) are in no known format{using}. Burnish looks for {wanted}. "
            "Name others in data.columns"
        )


def _unpaired(pairs: Sequence[PairExample], fields: RowFields) -> list[Side]:
    """Return the sides as labeled examples. A reply that is in several pairs is given once."""
    examples = []
    for pair in (pair for pair in pairs if pair.chosen != pair.rejected):
        for side, label in ((pair.chosen, True), (pair.rejected, False)):
            if (example := formats.with_label(side, label, fields)) not in examples:
                examples.append(example)
    return examples


def _has_lost_a_column(row: Mapping[str, Any], found: ColumnMapping, last: ColumnMapping) -> bool:
    """Return whether the row lacks a column, though the rest could pass for another format."""
    columns, earlier = found.columns, last.columns.values()
    if found.format is detection.PAIR and "prompt" in last.columns.keys() - columns.keys():
        return "messages" not in columns
    if found.format is last.format and columns.get("prompt", 0) == last.columns.get("context"):
        return True
    newly_text = "text" in {*map(normalize_name, {*columns.values()} - {*earlier})}
    is_text = found.format is detection.DOCUMENT or newly_text
    return is_text and first_present(row, earlier) is not None


@lru_cache(maxsize=64)
def _unused(keys: tuple[str, ...], used: frozenset[str]) -> list[str]:
    names = {*map(normalize_name, used)}
    outer = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
    plain = ((key, normalize_name(key)) for key in keys)
    return [key for key, name in plain if name not in outer and name.partition(".")[0] not in names]


def _is_copy(value: Any, fields: RowFields, items: Sequence[Any]) -> bool:
    """Return whether an unread column only repeats a message or a chat that was read."""
    if isinstance(value, list):
        others = (lookup(fields.row, column) for column in fields.used)
        return any(isinstance(other, list) and other[: len(value)] == value for other in others)
    return isinstance(value, str) and any(value in _texts(item) for item in items)


def _texts(item: Example | PromptExample) -> Iterator[Any]:
    if isinstance(item, PairExample):
        yield from chain(_texts(item.chosen), _texts(item.rejected))
    elif isinstance(item, TextExample):
        yield from (item.prompt, item.completion)
    else:
        chat = item.messages if isinstance(item, ChatExample) else item.prompt
        for message in chat if isinstance(chat, list) else ():
            yield from (message.get("content"), message.get("thinking"))


def _is_masked(item: Example | PromptExample) -> bool:
    """Return whether marks on its messages leave no reply to learn."""
    if isinstance(item, PairExample):
        return _is_masked(item.chosen)
    if isinstance(item, PromptExample):
        return "weight" in (item.reply or ())
    if isinstance(item, TextExample):
        return False
    for message in item.messages:
        if "weight" in message and message["role"] == "assistant":
            return not item.replies
    return False
