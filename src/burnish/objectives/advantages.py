"""From rewards to advantages. Rewards are [groups, samples], and NaN marks an unscored one."""

import torch
from torch import Tensor


def has_signal(rewards: Tensor) -> Tensor:
    """Whether each group holds two scored responses with different rewards."""
    return rewards.nan_to_num(-torch.inf).amax(-1) > rewards.nan_to_num(torch.inf).amin(-1)


def group_advantages(rewards: Tensor, normalise: bool = True, eps: float = 1e-6) -> Tensor:
    """(reward - mean) / (sample deviation + eps), over the group's scored responses."""
    rewards = rewards.double()
    scored = ~rewards.isnan()
    # The mean of equal rewards can be off by a rounding error, which must not count as signal.
    counted = scored & has_signal(rewards)[..., None]
    centred = torch.where(counted, rewards - rewards.nanmean(-1, keepdim=True), 0.0)
    if not normalise:
        return centred
    degrees = (scored.sum(-1, keepdim=True) - 1).clamp(min=1)
    return centred / ((centred.square().sum(-1, keepdim=True) / degrees).sqrt() + eps)


def overlong_penalties(lengths: Tensor, limit: int, buffer: int, factor: float) -> Tensor:
    """DAPO's length penalty: 0 until `buffer` tokens before the limit, and -factor at it."""
    if buffer == 0:
        return torch.zeros_like(lengths, dtype=torch.float64)
    return -factor * (lengths.double() - (limit - buffer)).clamp(min=0) / buffer
