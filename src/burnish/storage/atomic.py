"""Atomic writes: a file or folder is complete or absent, whenever the process or machine stops."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from burnish.utils.errors import report_write_errors

_PARTIAL_PREFIX = ".unfinished-"


def atomic_write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def atomic_write_json(path: Path, content: Any) -> None:
    atomic_write_text(path, json.dumps(content, indent=2) + "\n")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, and put it in place once it is on disk."""
    partial = partial_path(path)
    try:
        with report_write_errors(path):
            discard(path)  # A killed process may have left one.
            yield partial
            commit(path)
    finally:
        discard(path)


def partial_path(path: Path) -> Path:
    return path.with_name(_PARTIAL_PREFIX + path.name)


def commit(path: Path) -> None:
    """Put what was written at `partial_path(path)` in place, once it is on disk."""
    partial = partial_path(path)
    for written in (*partial.rglob("*"), partial):
        fsync(written)
    old = _set_aside(path) if path.is_dir() else None
    partial.replace(path)
    fsync(path.parent)
    if old:
        _delete(old)


def discard(path: Path) -> None:
    """Delete whatever was written at `partial_path(path)`."""
    _delete(partial_path(path))


def remove_dir(path: Path) -> None:
    _delete(_set_aside(path))


def is_partial_write(path: Path) -> bool:
    return path.name.startswith(_PARTIAL_PREFIX)


def remove_partial_writes(folder: Path) -> None:
    for leftover in folder.glob(f"{_PARTIAL_PREFIX}*"):
        _delete(leftover)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(path: Path) -> Path:
    """Rename a folder before it is deleted, because only the rename is atomic."""
    return path.rename(path.with_name(f"{_PARTIAL_PREFIX}old-{path.name}"))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
