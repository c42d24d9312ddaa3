"""Advantages and losses: pure tensor functions, with no I/O and no ranks."""

from burnish.objectives.advantages import group_advantages, has_signal, overlong_penalties
from burnish.objectives.losses import ClippedPolicyLoss, Objective, cross_entropy, loss_weights
from burnish.objectives.pairs import PairLoss, side_totals

__all__ = [
    "ClippedPolicyLoss",
    "Objective",
    "PairLoss",
    "cross_entropy",
    "group_advantages",
    "has_signal",
    "loss_weights",
    "overlong_penalties",
    "side_totals",
]
