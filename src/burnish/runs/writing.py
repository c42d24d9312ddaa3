"""Files and folders that are complete or absent, whenever the process or the machine stops."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import reporting_write_failure

_UNFINISHED = ".unfinished-"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, and put it in place once it is on disk."""
    draft = path.with_name(_UNFINISHED + path.name)
    try:
        with reporting_write_failure(path):
            yield draft
            for written in (*draft.rglob("*"), draft):
                sync(written)
            old = _set_aside(path) if path.is_dir() else None
            draft.replace(path)
            sync(path.parent)
            if old:
                _delete(old)
    finally:
        _delete(draft)


def remove_folder(path: Path) -> None:
    _delete(_set_aside(path))


def is_unfinished(path: Path) -> bool:
    return path.name.startswith(_UNFINISHED)


def clear_unfinished(folder: Path) -> None:
    for leftover in folder.glob(f"{_UNFINISHED}*"):
        _delete(leftover)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(path: Path) -> Path:
    """Deleting a folder takes many steps, and renaming it one."""
    return path.rename(path.with_name(f"{_UNFINISHED}old-{path.name}"))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
