"""Planning a run, and the loop that trains it."""

from burnish.training.api import train
from burnish.training.result import RunResult

__all__ = ["RunResult", "train"]
