"""The run folder: manifest, metrics, samples, checkpoints and the finished model."""

from burnish.runs.checkpoints import Checkpoint, verify_if_checkpoint
from burnish.runs.folder import RunFolder

__all__ = ["Checkpoint", "RunFolder", "verify_if_checkpoint"]
