"""Gradients, the optimizer and precision."""

from burnish.learner.learner import Learner
from burnish.learner.parking import Parking
from burnish.learner.schedule import Schedule
from burnish.learner.setup import Setup
from burnish.learner.updates import Term, Update

__all__ = ["Learner", "Parking", "Schedule", "Setup", "Term", "Update"]
