"""The HTTP APIs through which an agent calls the model that is being trained."""

from burnish.rollouts.agents.endpoint.server import Endpoint

__all__ = ["Endpoint"]
