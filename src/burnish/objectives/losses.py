"""Per-token losses, and the weights that make their sum an average."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Objective = Callable[[Tensor, Mapping[str, Tensor]], Tensor]
"""Targets' log-probabilities and values in, the sum of their weighted losses out.

The sum over any subset of targets needs no other target. That makes micro-batches and head
chunks free of effect on the result. A `PairLoss` is the exception: it needs whole episodes.
"""

# exp() of more than this is of no use to the loss, and its gradient would overflow.
_MAX_LOG_RATIO = 20.0


def loss_weights(lengths: Tensor, average: Literal["token", "sequence"]) -> Tensor:
    """The weight of one token of each episode, given the target counts of a whole update."""
    lengths = lengths.double()
    if average == "token":
        return (1 / lengths.sum()).expand_as(lengths)
    return 1 / (lengths.clamp(min=1) * (lengths > 0).sum())


def cross_entropy(logprobs: Tensor, values: Mapping[str, Tensor]) -> Tensor:
    """Reads `weight`."""
    return -(logprobs * values["weight"]).sum()


@dataclass(frozen=True)
class ClippedPolicyLoss:
    """PPO's surrogate, with separate low and high clips and the dual clip.

    Reads `advantage`, `weight` and, once the weights have moved since sampling, `old_logprob`.
    """

    low: float
    high: float
    dual: float | None

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        old = values.get("old_logprob", logprobs.detach())
        return (self.per_token(logprobs - old, values["advantage"]) * values["weight"]).sum()

    def per_token(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
        return -advantage * ratio.clamp(*self._bounds(advantage))

    def binds(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """Where a clip takes the token's gradient away."""
        floor, ceiling = self._bounds(advantage)
        return (log_ratio.exp() < floor) | (log_ratio.exp() > ceiling)

    def _bounds(self, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """The pessimistic bound clips only a move in the direction that the advantage favours."""
        good, one = advantage > 0, torch.ones_like(advantage)
        floor = torch.where(good, -1.0, one - self.low)
        return floor, torch.where(good, one + self.high, self.dual or torch.inf)
