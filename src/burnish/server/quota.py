"""How much of the disk each API key may fill."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize

from burnish.server.settings import ServerSettings
from burnish.utils.http_error import HTTPError

_FREE_SPACE_FRACTION = 0.8


class Quota:
    """It counts what is written, and measures the disk only when that count passes the limit.

    So a deletion needs no bookkeeping, and a refusal rests on the true figure. It is safe in any
    thread. The owner None is the user of a server without keys.
    """

    def __init__(
        self, settings: ServerSettings, folders_of: Callable[[str | None], list[Path]]
    ) -> None:
        self._fixed, self._folders_of = settings.quota, folders_of
        free = shutil.disk_usage(settings.dir).free
        self._allowance = int(_FREE_SPACE_FRACTION * free) // max(1, len(settings.keys))
        self._limits: dict[str | None, int] = {}
        self._counted: dict[str | None, int] = {}
        self._lock = threading.RLock()

    def limit(self, owner: str | None) -> int:
        """Return the quota, by default what the owner first held plus part of the free space."""
        with self._lock:
            if owner not in self._limits:
                held = self._measure(owner)
                self._limits[owner] = self._fixed or held + self._allowance
            return self._limits[owner]

    def add(self, owner: str | None, size: int) -> None:
        with self._lock:
            self.limit(owner)
            self._counted[owner] += size

    def excess(self, owner: str | None, size: int = 0) -> str | None:
        """Say why the owner has no room for so many more bytes, if it has none."""
        with self._lock:
            limit = self.limit(owner)
            if self._counted[owner] + size <= limit or self._measure(owner) + size <= limit:
                return None
            more = f", and this needs {_format_size(size)} more" if size > 0 else ""
            return (
                f"The disk quota is {_format_size(limit)}. Your datasets and jobs take "
                f"{_format_size(self._counted[owner])}{more}. Delete some, or ask the server's "
                "operator to raise --quota."
            )

    def claim(self, owner: str | None, written: int, replaced: int) -> None:
        """Count an upload, or refuse it. One that only frees space is always allowed."""
        with self._lock:
            if written and (excess := self.excess(owner, written - replaced)):
                raise HTTPError(413, excess)
            self.add(owner, written)  # A job's snapshot may keep what is replaced.

    def _measure(self, owner: str | None) -> int:
        self._counted[owner] = bytes_in(self._folders_of(owner))
        return self._counted[owner]


def bytes_in(folders: Iterable[Path]) -> int:
    """Add up the folders' files, counting one with several hard links once."""
    sizes = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):  # A job may be removing a checkpoint.
                    status = os.lstat(os.path.join(parent, name))
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")
