"""Stock transformers models, loaded, adapted and run on flat batches."""

from burnish.model.hardware import Hardware, choose_hardware
from burnish.model.loading import load_frozen, load_policy
from burnish.model.policy import Policy, Scores
from burnish.model.source import ModelSource, open_model, open_trained

__all__ = [
    "Hardware",
    "ModelSource",
    "Policy",
    "Scores",
    "choose_hardware",
    "load_frozen",
    "load_policy",
    "open_model",
    "open_trained",
]
