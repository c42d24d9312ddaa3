"""The one reader, which turns a source's rows into messages for every method."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from burnish.config.data import ColumnsConfig, DataConfig, InlineRows, SourceConfig
from burnish.config.methods import RowKind
from burnish.data.examples import Example
from burnish.data.images import (
    IMAGE_COLUMNS,
    ImageUse,
    RowWithImages,
    extract_images,
    unread_column,
)
from burnish.data.parsers.columns import as_flag, first_present, has_column, lookup, normalize_name
from burnish.data.parsers.detection import KNOWN_NAMES, with_tools
from burnish.data.parsers.message_tables import TABLE_NAMES, conversations, table_columns
from burnish.data.parsers.notes import RowNotes
from burnish.data.parsers.row_parser import RowParser
from burnish.data.rows import ROW_ERRORS, BadRow, RawRow, RowStats
from burnish.data.sources import Role, resolve_source
from burnish.utils.errors import InputError, did_you_mean

_ARROW_BATCH_ROWS = 64


class ParsedRow(NamedTuple):
    place: str
    example: Any
    """It is a `PromptExample` for the row kind "prompts", and otherwise an `Example`."""
    row: Mapping[str, Any]
    images: RowWithImages | None


class SourceLoader:
    """Parses the rows of one source, and counts in `stats` all that is not used."""

    def __init__(
        self,
        source: SourceConfig | InlineRows,
        role: Role,
        settings: DataConfig,
        row_kind: RowKind,
        images: ImageUse | None,
        placed: frozenset[str] | None = None,
        needs_prompt: bool = True,
    ) -> None:
        """`images` is whether the model reads them, or None if no model is known yet.

        `placed` holds the columns that the prompt template places itself, if there is one.
        """
        self.source = self._raw = resolve_source(source, role)
        layout = getattr(self.source.rows, "format", None)
        if images is not False and isinstance(layout, dict) and layout["type"] is None:
            self._raw = replace(self.source, rows=_UndecodedDataset(self.source.rows))
        self.columns, self.stats = settings.columns_of(source), RowStats(settings.skip_bad_rows)
        self._settings, self._kind, self._images, self._placed = settings, row_kind, images, placed
        # A task keeps even its marked prompts, since leaving one out could raise a score.
        self._honors_flags = role != "task" or row_kind != "prompts"
        self._needs_prompt = needs_prompt
        self._limit = source.limit if isinstance(source, SourceConfig) else None
        names = chain(self.columns.named.values(), KNOWN_NAMES, *TABLE_NAMES.values())
        self._names = {*map(normalize_name, names)}
        self._unseen = {name: use for use, name in self.columns.named.items()}
        self._first_row: Mapping[str, Any] | None = None

    def digest(self) -> list[str]:
        """Hash the rows, and the contents and paths of their images."""
        digest = xxhash.xxh3_128(str(self._limit or "").encode())
        for stream, folder in self._streams() if self._images else ():
            for _, row in stream:
                images = []
                with suppress(BadRow):  # It is reported when the row is parsed.
                    if isinstance(row, Mapping):
                        images = extract_images(row, self.columns.images, folder).images
                digest.update(repr([(image.digest, image.path) for image in images]).encode())
        return [self._raw.digest(), digest.hexdigest()]

    def __iter__(self) -> Iterator[ParsedRow]:
        drop_if, left = self._settings.drop_if, self._rows_to_read()
        for stream, folder in self._streams():
            if not left:
                break
            records, columns = self._whole_rows(stream)
            parser = RowParser(
                self._kind, columns, drop_if, self._placed, self._honors_flags, self._needs_prompt
            )
            for place, row in records:
                try:
                    if not self._is_flagged(place, row):
                        yield from self._parse(parser, place, row, columns, folder)
                except ROW_ERRORS as cause:
                    self.stats.reject(place, cause)
                if not (left := left - 1):
                    break
        # A column may be missing from some rows. Missing from all, its name is a mistake.
        for column, use in self._unseen.items():
            if self._first_row is not None:
                raise InputError(
                    f"{self.source.name}: there is no column {column!r}, which data.columns.{use} "
                    f"names. {did_you_mean(column, map(str, self._first_row))}"
                )

    def examples(self) -> Iterator[tuple[str, Example]]:
        """Yield each example's place, and the example with its images attached."""
        for place, example, _, images in self:
            try:
                yield place, images.attach(example) if images else example
            except ROW_ERRORS as cause:
                self.stats.reject(place, cause)

    def _rows_to_read(self) -> float:
        """A share is rounded as `datasets` rounds a split such as train[:10%]."""
        if not isinstance(self._limit, str):
            return self._limit or math.inf
        counter = copy(self)
        counter.stats = RowStats(
            skips_bad_rows=True
        )  # The rows are counted again as they are read.
        total = sum(1 for stream, _ in self._streams() for _ in counter._whole_rows(stream)[0])
        return max(1, round(int(self._limit[:-1]) * total / 100))

    def _streams(self) -> Iterator[tuple[Iterator[RawRow], Path]]:
        """Yield each stream of rows, with the folder that its images' paths start from."""
        folders = [file.parent for file in self._raw.files] or [Path.cwd()]
        for stream, folder in zip(self._raw.streams(self._names), folders, strict=True):
            yield map(_as_object, stream), folder

    def _whole_rows(self, stream: Iterator[RawRow]) -> tuple[Iterable[RawRow], ColumnsConfig]:
        """Return rows that each hold a whole example, and the names of their columns."""
        first = list(islice(stream, 1))
        records = chain(first, stream)
        may_be_table = first and self._kind in ("text", "prompts") and self._placed is None
        if not may_be_table or not (table := table_columns(first[0].row, self.columns)):
            return records, self.columns
        if self._images and first_present(first[0].row, IMAGE_COLUMNS):
            raise InputError(
                f"{first[0].place}: a table of single messages cannot hold images. Give each "
                "conversation one row, with a column of messages."
            )
        self._record_columns(first[0].row)
        chats = conversations(records, table, self._settings.drop_if, self.stats)
        return chats, ColumnsConfig(ignore=self.columns.ignore)

    def _record_columns(self, row: Mapping[str, Any]) -> None:
        """Record which of the columns that the recipe names the row has."""
        self._first_row = row if self._first_row is None else self._first_row
        self._unseen = {n: use for n, use in self._unseen.items() if not has_column(row, n)}
        self.stats.flags_seen.update(f for f in self._settings.drop_if if has_column(row, f))

    def _is_flagged(self, place: str, row: Any) -> bool:
        """Return whether `data.drop_if` drops the row. Raise `BadRow` if it is no object."""
        if isinstance(row, BadRow):
            raise row
        if not isinstance(row, (dict, Mapping)):  # Checking for a dict is quicker.
            raise BadRow('a row must be an object, like {"prompt": "..."}')
        if self._first_row is None or self._unseen or self._settings.drop_if:
            self._record_columns(row)
        flagged = [f for f in self._settings.drop_if if as_flag(lookup(row, f), repr(f))]
        if flagged:
            self.stats.count("dropped", f"flagged by {flagged[0]}", place)
        return bool(flagged)

    def _parse(
        self, parser: RowParser, place: str, row: Any, columns: ColumnsConfig, folder: Path
    ) -> list[ParsedRow]:
        images = None
        if self._images:
            images = extract_images(row, columns.images, folder, self._images, parser.ignored)
        row = with_tools(images.row if images else row, self._settings.tools, columns.tools)
        notes = RowNotes(parser.ignored)
        if self._images is False and (note := unread_column(row, columns.images, notes.ignored)):
            notes.add(note)
        description, examples, dropped = parser.read(row, notes)
        self.stats.count("format", description, place)
        if dropped:
            self.stats.count("dropped", dropped, place)
            return []
        for note in notes.texts:
            self.stats.count("noted", note, place)
        return [ParsedRow(place, example, row, images) for example in examples]


class _UndecodedDataset:
    """A `datasets.Dataset` with its values as Arrow holds them.

    `datasets` would decode each image, and stop at a damaged one without naming its row.
    """

    def __init__(self, dataset: Any) -> None:
        self.features, self._dataset = dataset.features, dataset.with_format("arrow")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for table in self._dataset.iter(_ARROW_BATCH_ROWS):
            yield from table.to_pylist()


def _as_object(record: RawRow) -> RawRow:
    """Make an object of a line that is a bare list of messages."""
    place, row = record
    return RawRow(place, {"messages": row}) if isinstance(row, list) else record
