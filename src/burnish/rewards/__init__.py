"""Graders and users' functions that score responses."""

from burnish.rewards.protocol import Attempt, Context, Scene
from burnish.rewards.total import Rewards, Scored

__all__ = ["Attempt", "Context", "Rewards", "Scene", "Scored"]
