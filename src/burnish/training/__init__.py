"""Planning a run, and the loop that trains it."""

from burnish.training.report import PlanReport
from burnish.training.result import RunResult

__all__ = ["PlanReport", "RunResult"]
