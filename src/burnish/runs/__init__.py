"""The run folder: manifest, metrics, samples, checkpoints and the finished model."""

from burnish.runs.checkpoints import Checkpoint
from burnish.runs.folder import RunFolder, check_starting_point

__all__ = ["Checkpoint", "RunFolder", "check_starting_point"]
