"""Read the body of a Hub commit: lines of JSON, with whole files inside them as base64."""

import binascii
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from burnish.server.uploads import FileChange, checked_path
from burnish.utils.http_error import HTTPError
from burnish.utils.json_body import check_json

CHUNK_BYTES = 2**20
"""This much is read at once. It is also the longest line, leaving its file's content aside."""

_CONTENT = re.compile(rb'[{,]\s*"content"\s*:\s*"')
_MAX_CHANGES = 10_000


def read_commit(body: IO[bytes], folder: Path) -> tuple[list[FileChange], str | None]:
    """Return the changes, whose files are written into `folder`, and their parent commit."""
    changes, parent = [], None
    for key, value, file in _lines(body, folder):
        if key == "header":
            parent = value.get("parentCommit")
        elif key in ("deletedFile", "deletedFolder"):
            changes.append(FileChange(_path(value), None))
        elif key == "file" and file and value.get("encoding") == "base64":
            changes.append(FileChange(_path(value), file))
        else:
            raise HTTPError(400, f"A commit holds base64 files and deletions, not {key!r:.80}.")
    return changes, None if parent is None else str(parent)


def _path(value: dict[str, Any]) -> str:
    if not isinstance(path := value.get("path"), str):
        raise HTTPError(400, "A change in the commit has no path.")
    return checked_path(path.removesuffix("/"))


def _lines(body: IO[bytes], folder: Path) -> Iterator[tuple[Any, dict[str, Any], Path | None]]:
    for number, line in enumerate(iter(lambda: body.readline(CHUNK_BYTES), b""), start=1):
        if number > _MAX_CHANGES:
            raise HTTPError(413, f"A commit may make at most {_MAX_CHANGES:,} changes.")
        file = None
        if opening := _CONTENT.search(line):
            with (file := folder / str(number)).open("wb") as output:
                rest = _decode(line[opening.end() :], body, output)
            line = line[: opening.end()] + rest
            line += b"" if rest.endswith(b"\n") else body.readline(CHUNK_BYTES)
        if line.strip():
            yield *_parse_line(line, number), file


def _decode(start: bytes, body: IO[bytes], output: IO[bytes]) -> bytes:
    """Write out base64 up to its closing quote, and return what was read from that quote on."""
    pending = start
    while b'"' not in pending:
        # The last group may be padded, which is right only if nothing follows it.
        whole = max(0, len(pending) - 4) // 4 * 4
        output.write(_decode_base64(pending[:whole], is_last=False))
        if not (more := body.readline(CHUNK_BYTES)):
            raise HTTPError(400, "The commit ends in the middle of a file.")
        pending = pending[whole:] + more
    last, quote, rest = pending.partition(b'"')
    output.write(_decode_base64(last, is_last=True))
    return quote + rest


def _decode_base64(text: bytes, is_last: bool) -> bytes:
    try:
        if not is_last and text.endswith(b"="):
            raise binascii.Error
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error:
        raise HTTPError(400, "A file's content in the commit is not base64.") from None


def _parse_line(line: bytes, number: int) -> tuple[Any, dict[str, Any]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("value"), dict):
        raise HTTPError(400, f"Line {number} of the commit is not JSON with a key and a value.")
    check_json(record)
    return record.get("key"), record["value"]
