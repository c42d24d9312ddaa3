"""One self-contained HTML page for a run, several runs or a study."""

from burnish.analysis.reports.api import report

__all__ = ["report"]
