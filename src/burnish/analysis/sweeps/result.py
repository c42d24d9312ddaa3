"""A sweep's ranking, as objects, as `sweep.json` and as text. It needs no torch."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.evaluation.intervals import Estimate, is_proportion
from burnish.storage.atomic import is_partial_write
from burnish.storage.lock import LOCK_FILE
from burnish.utils.console import escape_control, pluralize
from burnish.utils.errors import InputError, check_format
from burnish.utils.tables import format_table

FORMAT_VERSION = 1
RESULT_FILE, REPORT_FILE = "sweep.json", "report.html"


@dataclass(frozen=True)
class RankedArm:
    name: str
    settings: dict[str, Any]
    score: Estimate
    difference: Estimate | None
    """Its score minus the first's, paired by row and seed. The first has None."""


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    metric: str
    seeds: list[int]
    threads: int
    ranking: list[RankedArm]
    """The arms whose runs all finished, best first."""
    failures: dict[str, str]
    """Each failed run's error."""
    winner: Path | None = None
    """A copy of the best arm's first run, which can be trained further."""
    notes: list[str] = field(default_factory=list)

    def summary(self) -> str:
        logs = self.folder / "logs"
        failures = [
            f"{run} failed: {why} See {logs / run}.log" for run, why in self.failures.items()
        ]
        parts = [self._table(), *map("\n".join, (self.notes, failures, [*self._next_steps()]))]
        return escape_control("\n\n".join(filter(None, parts)))

    def as_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, Estimate):
                return value.as_json()
            return vars(value) if isinstance(value, RankedArm) else str(value)

        return {"format_version": FORMAT_VERSION} | json.loads(
            json.dumps(vars(self), default=plain)
        )

    def _table(self) -> str:
        if not self.ranking:
            return "No arm has a score."
        rows = []
        for rank, arm in enumerate(self.ranking, start=1):
            values = (json.dumps(value).strip('"') for value in arm.settings.values())
            gap, verdict = "", "best"
            if arm.difference:
                gap = self._with_interval(arm.difference, "+")
                verdict = "inconclusive" if arm.difference.verdict == "inconclusive" else "worse"
            rows.append([str(rank), *values, self._with_interval(arm.score), gap, verdict])
        headings = ["Rank", *self.ranking[0].settings, self.metric, "Against the best", ""]
        over = "rows, and leave out the luck of the one seed"
        if len(self.seeds) > 1:
            over = f"rows or over {pluralize(len(self.seeds), 'seed')}, whichever is wider"
        return (
            f"{format_table(rows, headings)}\n\nIntervals are 95%, over held-out {over}.\n"
            "Differences are paired, and corrected for all pairs of arms."
        )

    def _with_interval(self, estimate: Estimate, sign: str = "") -> str:
        form = sign + (".1%" if is_proportion(self.metric.rpartition("_")[2]) else ".4g")
        return f"{estimate.value:{form}} [{estimate.low:{form}}, {estimate.high:{form}}]"

    def _next_steps(self) -> Iterator[str]:
        if (report := self.folder / REPORT_FILE).exists():
            yield f"The curves are in {report}"
        if self.winner:
            recipe = shlex.quote(str(self.winner / "recipe.yaml"))
            yield f"The winner is in {self.winner}"
            yield f"To train it further: burnish train {recipe} train.steps=MORE"


def stored_threads(folder: Path) -> int | None:
    """Return the threads of a sweep that has begun. Refuse a folder that holds something else."""
    try:
        stored = json.loads((folder / RESULT_FILE).read_bytes())
        check_format(stored["format_version"], FORMAT_VERSION, folder)
        return int(stored["threads"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        names = {path.name for path in folder.glob("*") if not is_partial_write(path)}
    was_sweep = {LOCK_FILE, "logs", "runs"} <= names and "study.json" not in names
    if (names := names - {LOCK_FILE}) and not was_sweep:
        raise InputError(
            f"output: {folder} holds files, such as {min(names)}, but is not a sweep. "
            "Choose a new or empty folder."
        )
    return None
