"""Environments, which answer the model between its turns."""

from burnish.rewards.environments.episode import EnvEpisode, EnvStep
from burnish.rewards.environments.runner import EnvRunner

__all__ = ["EnvEpisode", "EnvRunner", "EnvStep"]
