"""The `math` reward."""

from burnish.rewards.maths.grader import MathReward

__all__ = ["MathReward"]
