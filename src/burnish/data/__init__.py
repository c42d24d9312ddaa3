"""From files to rows, and from rows to prompts as token ids."""

from burnish.data.order import RowOrder
from burnish.data.problems import Problem, ProblemSet, load_problems

__all__ = ["Problem", "ProblemSet", "RowOrder", "load_problems"]
