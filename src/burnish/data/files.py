"""Rows from JSONL, JSON and Parquet files."""

import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from burnish.errors import InputError, first_line
from burnish.recipe.text_formats import without_repeats

log = logging.getLogger(__name__)


class Record(NamedTuple):
    place: str
    """Where the row stands, as an error message should say it."""
    row: Any


def read_file(path: Path) -> Iterator[Record]:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path}: Burnish reads {', '.join(READERS)} files. Convert it to one.")
    try:
        yield from reader(path)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read: {error.strerror or first_line(error)}."
        ) from None


def _read_json(path: Path) -> Iterator[Record]:
    """The content decides between one array and a row per line, since suffixes often mislead."""
    text, decoder = _decode(path), json.JSONDecoder(object_pairs_hook=without_repeats)
    values: list[tuple[int, Any]] = []
    start = line_counted_to = 0
    line = 1
    while (start := _skip_space(text, start)) < len(text):
        line, line_counted_to = line + text.count("\n", line_counted_to, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = error.lineno if text[start] == "[" else line
            raise InputError(f"{path}, line {where}: not valid JSON: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {first_line(error)}.") from None
        values.append((line, value))
    if len(values) == 1 and isinstance(rows := _unwrapped(values[0][1]), list):
        return (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
    return (Record(f"{path}, line {line}", row) for line, row in values)


def _skip_space(text: str, start: int) -> int:
    # Byte-order marks turn up between rows when files are concatenated.
    while start < len(text) and text[start] in " \t\r\n\ufeff":
        start += 1
    return start


def _unwrapped(value: Any) -> Any:
    """The rows of `{"data": [...]}` and the like."""
    if isinstance(value, dict):
        for key in ("data", "rows", "examples"):
            if isinstance(value.get(key), list) and all(isinstance(r, dict) for r in value[key]):
                return value[key]
    return value


def _decode(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        # Any valid non-ASCII text shows that the file is UTF-8 with a fault, not another encoding.
        if error.encoding == "utf-8" and content.decode(errors="ignore").isascii():
            log.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
            return content.decode("cp1252", errors="replace")
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid text. Save the file as UTF-8.") from None


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield Record(f"{path}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file: {first_line(error)}.") from None


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".parquet": _read_parquet,
}
