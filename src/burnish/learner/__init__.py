"""Gradients, the optimizer and precision."""

from burnish.learner.learner import Learner, Term, Update
from burnish.learner.schedule import Schedule
from burnish.learner.setup import Setup

__all__ = ["Learner", "Schedule", "Setup", "Term", "Update"]
