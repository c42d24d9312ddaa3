"""Gradients, the optimizer and precision."""

from burnish.learner.learner import Learner, Term, Update
from burnish.learner.schedule import Schedule

__all__ = ["Learner", "Schedule", "Term", "Update"]
