"""What is done to episodes' scores before advantages are made of them."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def overlong_penalties(lengths: Tensor, limit: int, buffer: int, factor: float) -> Tensor:
    """DAPO's length penalty: 0 until `buffer` tokens before the limit, and -factor at it."""
    if buffer == 0:
        return torch.zeros_like(lengths, dtype=torch.float64)
    return -factor * (lengths.double() - (limit - buffer)).clamp(min=0) / buffer


@dataclass(frozen=True)
class RunningMoments:
    """The mean and deviation of every score so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the squared distances from the mean."""

    def including(self, scores: Tensor) -> Self:
        """By Welford's update, in which equal scores leave the deviation at exactly 0."""
        count, mean, squares = self.count, self.mean, self.squares
        for score in scores[~scores.isnan()].tolist():
            count, distance = count + 1, score - mean
            mean += distance / count
            squares += distance * (score - mean)
        return type(self)(count, mean, squares)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(1, self.count - 1))

    def normalise(self, scores: Tensor, centre: bool) -> Tensor:
        return (scores - self.mean * centre) / (self.deviation or 1.0)
