"""What answers the model between its turns."""

from burnish.rewards.environments.hosting import Environment, Reaction

__all__ = ["Environment", "Reaction"]
