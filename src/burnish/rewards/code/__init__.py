"""The `code` reward."""

from burnish.rewards.code.grader import CodeReward

__all__ = ["CodeReward"]
