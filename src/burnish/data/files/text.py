"""Open a file as text, however it was saved."""

import codecs
import gzip
import io
import json
import logging
import re
from pathlib import Path
from typing import IO, TextIO, cast

from burnish.errors import InputError

log = logging.getLogger(__name__)

UNDECODED = re.compile("[\udc80-\udcff]")
"""Stands where a byte was not valid text, so that only its own row is lost."""
NOT_TEXT = "not valid text. Save the file as UTF-8"

_BLOCK_BYTES = 2**20
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1": "a Parquet file"}
# Western text has accents here and there. Other scripts, read as Western, are all accents.
_ACCENT_RUN = re.compile(rb"[\xa1-\xff]{6}|(?:[\x81-\x9f][\x40-\xfc]){5}")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Every kind of line ending reads as a newline, also inside a table's cells."""
    encoding = _encoding(path)
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def _encoding(path: Path) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    foreign = False
    with open_bytes(path) as file:
        block = file.read(_BLOCK_BYTES)
        if kind := _OTHER_FORMATS.get(block[:4]):
            raise InputError(f"{path}: this is {kind}, not text. Save it as CSV or JSONL.")
        if (marked := json.detect_encoding(block)) != "utf-8":
            return marked
        valid = invalid = 0
        while block and (invalid or not valid):
            text = decoder.decode(block)
            faults = len(UNDECODED.findall(text))
            valid += len(text) - len(text.encode("ascii", "ignore")) - faults
            invalid += faults
            foreign = foreign or (faults > 0 and bool(_ACCENT_RUN.search(block)))
            block = file.read(_BLOCK_BYTES)
    # Valid non-ASCII text shows that the file is UTF-8 with a fault, not another encoding.
    if not invalid or (valid and not (foreign and invalid > valid)):
        return "utf-8"
    if foreign:
        raise InputError(f"{path}: neither Unicode nor Windows-1252 text. Save the file as UTF-8.")
    log.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
    return "cp1252"
