"""A JSON Lines file whose records each belong to a step."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.errors import reporting_write_failure
from burnish.runs.writing import sync, write_text


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._whole_lines())

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        with reporting_write_failure(self.path), self.path.open("ab") as file:
            file.write("".join(map(_line, records)).encode(errors="backslashreplace"))

    def amend_last(self, additions: Mapping[str, Any]) -> None:
        *earlier, last = self
        self.replace([*earlier, {**last, **additions}])

    def replace(self, records: Iterable[Mapping[str, Any]]) -> None:
        write_text(self.path, "".join(map(_line, records)))

    def rewind(self, step: int) -> None:
        """Forget the steps after this one, which are about to be run again."""
        size = 0
        for record, length in self._whole_lines():
            if record["step"] > step:
                break
            size += length
        with reporting_write_failure(self.path), self.path.open("ab") as file:
            file.truncate(size)

    def sync(self) -> None:
        with reporting_write_failure(self.path):
            sync(self.path)

    def _whole_lines(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Records and their sizes, up to a line that a crash cut short."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    return
                if line.endswith(b"\n"):
                    yield record, len(line)


def _line(record: Mapping[str, Any]) -> str:
    text = json.dumps(_without_nan(record), ensure_ascii=False, default=str)
    # Readers that split on Unicode line breaks would otherwise cut a record in two.
    return text.translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)}) + "\n"


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
