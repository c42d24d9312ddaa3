"""Checksums of files of any size."""

from pathlib import Path
from typing import BinaryIO

import xxhash


def hash_file(digest: xxhash.xxh3_128, path: Path) -> xxhash.xxh3_128:
    with path.open("rb") as file:
        return _hash_stream(digest, file)


def checksum_of(file: BinaryIO) -> str:
    file.seek(0)
    return _hash_stream(xxhash.xxh3_128(), file).hexdigest()


def _hash_stream(digest: xxhash.xxh3_128, file: BinaryIO) -> xxhash.xxh3_128:
    # Blocks are large, since a background thread waits for the GIL after each.
    while block := file.read(2**23):
        digest.update(block)
    return digest
