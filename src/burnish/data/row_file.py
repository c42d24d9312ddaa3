"""Rows in a temporary file, which are read back by index, so that they take no memory."""

import pickle
import threading
import weakref
from array import array
from contextlib import suppress
from tempfile import SpooledTemporaryFile, TemporaryFile, gettempdir
from typing import Any, Generic, TypeVar

from burnish.utils.cache import data_cache_root, private_folder
from burnish.utils.errors import WriteError

T = TypeVar("T")

_BYTES_IN_MEMORY = 2**22


class RowFile(Generic[T]):
    """A list that is filled and then read. Its file has no name, so nothing is left after a kill.

    Rows are pickled, since a reward must get each value as it was read, and Arrow has one type for
    a column. They must allow weak references: a row that is in use is the same object each time.
    """

    def __init__(self) -> None:
        self._folder = _writable_folder()
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        self._starts, self._lock = array("q", [0]), threading.Lock()
        self._in_use: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()
        self._unpicklable: dict[int, T] = {}

    def append(self, row: T) -> None:
        try:
            content = pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
        except Exception:  # Pickling runs the values' own code.
            content, self._unpicklable[len(self._starts) - 1] = b"", row
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise WriteError(
                f"Could not write rows to {self._folder}: {error.strerror}. Free some space, or "
                "point XDG_CACHE_HOME elsewhere."
            ) from None
        self._starts.append(self._starts[-1] + len(content))

    def __getitem__(self, index: int) -> T:
        with self._lock:  # Episodes read their prompts on another thread.
            if (row := self._in_use.get(index, self._unpicklable.get(index))) is None:
                self._file.seek(start := self._starts[index])
                content = self._file.read(self._starts[index + 1] - start)
                row = self._in_use[index] = pickle.loads(content)
            return row


def _writable_folder() -> str:
    with suppress(OSError):
        folder = private_folder(data_cache_root() / "rows")
        TemporaryFile(dir=folder).close()
        return str(folder)
    return gettempdir()  # It is the second choice, since it is often in memory.


def _close(file: Any) -> None:
    with suppress(OSError):  # On a full disk, it tries again to write what it could not.
        file.close()
