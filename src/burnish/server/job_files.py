"""A job's folder, and readers of the files that grow in it."""

import json
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from burnish.analysis.episodes.index import EpisodeIndex
from burnish.storage import RunDir
from burnish.storage.summary import BEST_STEP

Record = dict[str, Any]

_MAX_BYTES = 2**20
_MAX_CACHED_LINES = 200_000
_MAX_CACHED_FILES = 1000
_MAX_INDEXES = 16


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = RunDir(path / "run")
        self.log = path / "log.txt"
        self.merged = path / "merged"

    def append_log(self, line: str) -> None:
        with (
            suppress(OSError),  # On a full disk, the job's own failure is the one to report.
            self.log.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(line + "\n")

    def read_log(self, offset: int = 0) -> tuple[str, int]:
        """Return whole lines from that byte on, and the next offset. Below 0 is from the end."""
        content, start = _read(self.log, offset, _MAX_BYTES)
        if b"\n" in content or len(content) < _MAX_BYTES:
            content = content[: content.rfind(b"\n") + 1]
        end = start + len(content)
        if offset < 0 < start:
            content = content.partition(b"\n")[2]
        return content.decode(errors="replace"), end

    def read_samples(
        self, offset: int | None, limit: int, step: int | None = None
    ) -> tuple[list[Record], int]:
        """Return samples from an offset, of a step, or else the last ones; and the next offset."""
        path = self.run.samples.path
        if offset is None and step is None:
            content, start = _read(path, -4 * _MAX_BYTES, 4 * _MAX_BYTES)
            whole = content[: content.rfind(b"\n") + 1]
            return list(_parse_each(whole.split(b"\n")[-limit - 1 :])), start + len(whole)
        found: list[Record] = []
        offset = offset or 0
        with suppress(FileNotFoundError), path.open("rb") as file:
            offset = file.seek(min(offset, os.fstat(file.fileno()).st_size))
            for line in file:
                records = list(_parse_each([line]))
                is_past = step is not None and any(row["step"] > step for row in records)
                if len(found) == limit or is_past or not line.endswith(b"\n"):
                    break
                found += (row for row in records if step in (None, row["step"]))
                offset += len(line)
        return found, offset


class _CachedFile(NamedTuple):
    stamp: tuple[int, int, int]
    end: int
    last_line: bytes
    records: list[Record]


class MetricsCache:
    """It parses each line of a growing file once, and is thread-safe."""

    def __init__(self) -> None:
        self._files: OrderedDict[Path, _CachedFile] = OrderedDict()
        self._lock, self._lines = threading.Lock(), 0

    def read(self, path: Path) -> list[Record]:
        try:
            status = path.stat()
        except FileNotFoundError:
            return []
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        with self._lock:
            cached = self._files.pop(path, None)
            self._lines -= len(cached.records) if cached else 0
            if cached is None or cached.stamp != stamp:
                cached = _refresh(path, stamp, cached)
            while self._lines > _MAX_CACHED_LINES or len(self._files) >= _MAX_CACHED_FILES:
                self._lines -= len(self._files.popitem(last=False)[1].records)
            self._files[path] = cached
            self._lines += len(cached.records)
        return cached.records


class EpisodeIndexes:
    """The indexes of the samples that were last looked at. One thread at a time uses each."""

    def __init__(self) -> None:
        self._of = lru_cache(_MAX_INDEXES)(lambda path: (threading.Lock(), EpisodeIndex(path)))

    @contextmanager
    def refreshed(self, path: Path) -> Iterator[EpisodeIndex]:
        lock, index = self._of(path)
        with lock:
            index.refresh()
            yield index


def result_metrics(lines: list[Record], steps_per_epoch: int) -> tuple[int, Any, Any]:
    """Return the epoch, loss and held-out loss of the result's step, or else of the latest."""
    step = (lines[-1].get(BEST_STEP) or lines[-1]["step"]) if lines else 0

    def newest(key: str) -> Any:
        values = (line[key] for line in reversed(lines) if key in line and line["step"] <= step)
        return next(values, None)

    return math.ceil(step / steps_per_epoch), newest("loss"), newest("eval_loss")


def _refresh(path: Path, stamp: tuple[int, int, int], before: _CachedFile | None) -> _CachedFile:
    """Read what is new, or all again if a resume has cut the file back or it was replaced."""
    if before is None or before.stamp[0] != stamp[0]:
        before = _CachedFile(stamp, 0, b"", [])
    content, start = _read(path, before.end - len(before.last_line), -1)
    if not content.startswith(before.last_line):
        return _refresh(path, stamp, None)
    whole = content[: content.rfind(b"\n") + 1]
    added = _parse_all(whole[len(before.last_line) :])
    last_line = whole[whole.rfind(b"\n", 0, -1) + 1 :]
    return _CachedFile(stamp, start + len(whole), last_line, [*before.records, *added])


def _read(path: Path, offset: int, limit: int) -> tuple[bytes, int]:
    """Return the bytes, and the offset at which they begin."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = file.seek(max(0, size + offset) if offset < 0 else min(offset, size))
        return file.read(limit), start
    return b"", 0


def _parse_all(lines: bytes) -> Iterable[Record]:
    """Parse lines in one call of pydantic's parser, which is several times as fast as Python's."""
    try:
        return from_json(b"[%s]" % lines.rstrip().replace(b"\n", b","))
    except ValueError:
        return _parse_each(lines.split(b"\n"))


def _parse_each(lines: list[bytes]) -> Iterator[Record]:
    """Parse the lines, and skip the pieces that an offset or a crash has cut."""
    for line in lines:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and "step" in record:
                yield record
