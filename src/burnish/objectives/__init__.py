"""Advantages and losses: pure tensor functions, with no I/O and no ranks."""

from burnish.objectives.advantages import (
    Estimator,
    Experience,
    estimator_of,
    gae,
    group_advantages,
    has_signal,
    whitened,
)
from burnish.objectives.divergences import adapted_coefficient, kl_estimate, teacher_terms
from burnish.objectives.losses import (
    Objective,
    PolicyLoss,
    ValueLoss,
    cross_entropy,
    loss_weights,
    needs_of,
)
from burnish.objectives.pairs import PairLoss, side_totals
from burnish.objectives.shaping import RunningMoments, overlong_penalties
from burnish.objectives.surrogates import SURROGATES, Actions, Surrogate, is_clipped

__all__ = [
    "SURROGATES",
    "Actions",
    "Estimator",
    "Experience",
    "Objective",
    "PairLoss",
    "PolicyLoss",
    "RunningMoments",
    "Surrogate",
    "ValueLoss",
    "adapted_coefficient",
    "cross_entropy",
    "estimator_of",
    "gae",
    "group_advantages",
    "has_signal",
    "is_clipped",
    "kl_estimate",
    "loss_weights",
    "needs_of",
    "overlong_penalties",
    "side_totals",
    "teacher_terms",
    "whitened",
]
