"""Advantages and losses: pure tensor functions, with no I/O and no ranks."""

from burnish.objectives.advantages import group_advantages, has_signal, overlong_penalties
from burnish.objectives.losses import ClippedPolicyLoss, Objective, loss_weights

__all__ = [
    "ClippedPolicyLoss",
    "Objective",
    "group_advantages",
    "has_signal",
    "loss_weights",
    "overlong_penalties",
]
