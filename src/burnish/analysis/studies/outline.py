"""What a study is about to do."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from burnish.analysis.studies.tables import describe_power, table
from burnish.console import counted, gibibytes, printable


@dataclass(frozen=True)
class ArmOutline:
    name: str
    overrides: dict[str, Any]
    steps: list[int]
    """Those that are measured."""
    peak_bytes: int
    runs_to_do: int


@dataclass(frozen=True)
class Outline:
    arms: list[ArmOutline]
    seeds: list[int]
    problems: dict[str, int]
    """How many each task has."""
    precision: str
    verdicts: int
    power: float
    workers: int
    threads: int
    disk_bytes: int
    """For the weights that the remaining runs keep."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        rows = [
            [
                arm.name,
                f"{arm.runs_to_do} of {len(self.seeds)}",
                ", ".join(map(str, arm.steps)),
                gibibytes(arm.peak_bytes),
                " ".join(f"{key}={json.dumps(value)}" for key, value in arm.overrides.items()),
            ]
            for arm in self.arms
        ]
        tasks = (f"{name} ({counted(count, 'problem')})" for name, count in self.problems.items())
        lines = [
            table("Arms", ["Name", "Runs to do", "Steps measured", "Memory", "Settings"], rows),
            f"Tasks, evaluated in {self.precision}: {', '.join(tasks)}.",
            f"Up to {counted(self.workers, 'run')} at once, with {counted(self.threads, 'thread')} "
            f"each. They will keep about {gibibytes(self.disk_bytes)} of weights.",
        ]
        if self.verdicts:
            power = describe_power(self.power, len(self.seeds))
            lines += [f"The study will give {counted(self.verdicts, 'verdict')}. {power}"]
        return printable("\n".join(lines))
