"""An index of samples.jsonl, so that its episodes can be sorted and filtered without being held."""

import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from burnish.analysis.episodes import view
from burnish.analysis.episodes.view import OUTCOMES
from burnish.storage.samples import SAME, Record

Lines = NDArray[np.intp]
"""Positions in the index."""

_ENTRY = np.dtype(
    [
        *((name, "i8") for name in ("offset", "opening_offset", "step", "group", "reason")),
        *(("reward", "f8"), ("tokens", "f4"), ("outcomes", "u1")),
    ]
)
# An agent may name a reward after its row.
_MAX_REWARDS = 100


class EpisodeQuery(BaseModel):
    """The controls of episodes.js. The report's page.js answers the same query in the browser."""

    order: Literal["latest", "earliest", "lowest", "highest"] = "latest"
    reward: str = ""
    """The reward to sort and filter by. By default it is the total."""
    outcome: str = ""
    """One of `OUTCOMES`, or "none"."""
    min_reward: float = -math.inf
    max_reward: float = math.inf
    min_step: float = -math.inf
    max_step: float = math.inf
    among: int | None = None
    """Only so many first lines count, so that pages stay as they are while a run goes on."""


class _Column(NamedTuple):
    lines: "array[int]"
    values: "array[float]"


class EpisodeIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._clear()

    def _clear(self) -> None:
        self.entries = np.empty(0, _ENTRY)
        self.size = 0
        """The bytes that have been indexed."""
        self._last_line = b""
        self._rewards: dict[str, _Column] = {}

    def refresh(self) -> None:
        """Index the new lines, or all of them again if a resume has cut the file back."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.size - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._clear()
                    file.seek(0)
                if len(added := np.fromiter(self._read_entries(file), _ENTRY)):
                    self.entries = np.concatenate([self.entries, added])
        except FileNotFoundError:
            self._clear()

    @property
    def reward_names(self) -> list[str]:
        return list(self._rewards)

    def rewards(self, name: str = "") -> NDArray[np.float64]:
        """Return each line's total or named reward, with NaN where it has none."""
        if not name:
            return self.entries["reward"]
        values = np.full(len(self.entries), np.nan)
        if column := self._rewards.get(name):
            values[np.array(column.lines)] = column.values
        return values

    def has(self, outcome: str) -> NDArray[np.bool_]:
        flags = self.entries["outcomes"]
        return flags == 0 if outcome == "none" else flags & _flags([outcome]) > 0

    def outcome_counts(self) -> dict[str, int]:
        return {name: count for name in OUTCOMES if (count := int(self.has(name).sum()))}

    def find(self, query: EpisodeQuery) -> Lines:
        """Return the matching lines in order. Those without the reward come last."""
        steps, rewards = self.entries["step"], self.rewards(query.reward)
        matches = (query.min_step <= steps) & (steps <= query.max_step)
        if (query.min_reward, query.max_reward) != (-math.inf, math.inf):
            matches &= (query.min_reward <= rewards) & (rewards <= query.max_reward)
        if query.outcome:
            matches &= self.has(query.outcome)
        lines = np.flatnonzero(matches[: query.among])
        if query.order == "earliest":
            return lines
        lines = lines[np.argsort(-steps[lines], kind="stable")]
        if query.order == "latest":
            return lines
        sign = 1 if query.order == "lowest" else -1
        return lines[np.argsort(sign * rewards[lines], kind="stable")]

    def views(
        self, lines: Iterable[int], mask: Callable[[Record], Record] = lambda record: record
    ) -> Iterator[Record]:
        """Yield these lines' episodes. `mask` sees each record before its texts are shortened."""
        for entry in self.entries[list(lines)]:
            with self.path.open("rb") as file:
                record = _record_at(file, entry["offset"])
                if record.get("opening") == SAME:
                    record["opening"] = _record_at(file, entry["opening_offset"]).get("opening")
            if record:  # A resume may have cut the file back just now.
                yield view.episode_view(mask(record))

    def _read_entries(self, file: BinaryIO) -> Iterator[tuple[float, ...]]:
        count = len(self.entries)
        opening_offset = self.entries["opening_offset"][-1] if count else 0
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset, self.size, self._last_line = self.size, self.size + len(line), line
            if not (record := _parse(line)):
                continue
            opening_offset = opening_offset if record.get("opening") == SAME else offset
            for name, value in view.named_rewards(record).items():
                self._add_reward(count, name, value)
            count += 1
            # Reasons that differ only in their numbers are one reason.
            reason = "".join(filter(str.isalpha, " ".join(view.failure_reasons(record))[:200]))
            numbers = (view.finite(record.get(key)) for key in ("reward", "tokens"))
            yield (
                *(offset, opening_offset, record["step"], view.finite(record.get("group")) or 0),
                hash(reason),
                *(math.nan if number is None else number for number in numbers),
                _flags(view.outcomes(record)),
            )

    def _add_reward(self, line: int, name: str, value: float | None) -> None:
        if value is not None and (name in self._rewards or len(self._rewards) < _MAX_REWARDS):
            column = self._rewards.setdefault(name, _Column(array("q"), array("d")))
            column.lines.append(line)
            column.values.append(value)


def _flags(outcomes: list[str]) -> int:
    return sum(1 << bit for bit, name in enumerate(OUTCOMES) if name in outcomes)


def _record_at(file: BinaryIO, offset: int) -> Record:
    file.seek(offset)
    return _parse(file.readline())


def _parse(line: bytes) -> Record:
    """Return a line's record, or nothing if the line is damaged."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else {}
