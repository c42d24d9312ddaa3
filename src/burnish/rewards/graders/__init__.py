"""Graders that only read text: exact match, multiple choice and format."""

from burnish.rewards.graders.choice import ChoiceReward
from burnish.rewards.graders.exact import ExactReward
from burnish.rewards.graders.format import FormatReward

__all__ = ["ChoiceReward", "ExactReward", "FormatReward"]
