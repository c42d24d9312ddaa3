"""The parts of a page. Every string in them is plain text, which the template escapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from matplotlib import colormaps
from matplotlib.colors import to_hex

from burnish.evaluation.intervals import Estimate, is_proportion


class Chart(NamedTuple):
    title: str
    data_url: str
    caption: str = ""


class Cell(NamedTuple):
    text: str
    detail: str = ""
    color: str = ""
    """The color of the group that the cell names."""

    @classmethod
    def of(cls, estimate: Estimate, metric: str, sign: str = "") -> Self:
        """Return the cell of an estimate, which shows its interval unless it is exact."""
        percent = ".2%" if metric.startswith("sparsity") else ".1%"
        form = sign + (percent if in_percent(metric) else ".4g")
        if not is_number(estimate.low) or not is_number(estimate.high):
            return cls(f"{estimate.value:{form}}", "unbounded")
        interval = f"{estimate.low:{form}} to {estimate.high:{form}}"
        return cls(f"{estimate.value:{form}}", interval if estimate.low < estimate.high else "")


class ReportTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    caption: str = ""
    folded: bool = False


class HeatCell(NamedTuple):
    label: str
    value: float


class HeatMap(NamedTuple):
    name: Cell
    layers: Sequence[int]
    rows: Mapping[str, Sequence[HeatCell | None]]
    other_tensors: Mapping[str, HeatCell]
    """The tensors outside the numbered layers."""


class HeatMaps(NamedTuple):
    """The heat maps of one metric, which share a color scale."""

    title: str
    maps: Sequence[HeatMap]
    low: float
    high: float

    def color(self, value: float) -> str:
        return to_hex(colormaps["viridis"]((value - self.low) / (self.high - self.low)))

    @property
    def scale(self) -> list[str]:
        return [to_hex(colormaps["viridis"](tenth / 10)) for tenth in range(11)]


@dataclass
class ReportSection:
    name: str
    title: str
    lead: str = ""
    charts: list[Chart] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    maps: list[HeatMaps] = field(default_factory=list)
    data: list[dict[str, Any]] = field(default_factory=list)
    """What page.js draws in this section."""
    notes: list[str] = field(default_factory=list)
    """What could not be shown, and why."""


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def in_percent(metric: str) -> bool:
    return is_proportion(metric) or metric.startswith("sparsity") or metric.endswith("_share")
