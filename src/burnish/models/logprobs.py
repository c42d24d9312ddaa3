"""Run forward-only passes over episodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.batch import Episode, build_batch, split_episodes
from burnish.models.policy import Policy
from burnish.utils import interrupt


class FrozenModel:
    """A model that only scores, such as a reward model or a teacher."""

    def __init__(self, policy: Policy, micro_batch_tokens: int) -> None:
        self.policy, self.micro_batch_tokens = policy, micro_batch_tokens

    def score(self, episodes: Sequence[Episode], temperature: float = 1.0) -> list[Tensor]:
        return score_each(self.policy, episodes, self.micro_batch_tokens, temperature)

    def close(self) -> None:
        """Free what dropping this object would not."""


def score_each(
    policy: Policy, episodes: Sequence[Episode], budget: int, temperature: float = 1.0
) -> list[Tensor]:
    """Return each episode's log-probabilities or scores on the CPU, in the order of its targets."""
    found: dict[Episode, Tensor] = {}
    policy.eval()
    with policy.reuse_image_features(), torch.no_grad():
        for part in split_episodes(episodes, budget, policy.supports_packing):
            interrupt.check()
            batch = build_batch(part, policy.hardware.device, policy.supports_packing)
            scores = batch.targets.by_episode(policy(batch, temperature).logprobs)
            found.update(zip(part, map(Tensor.cpu, scores), strict=True))
    return [found[episode] for episode in episodes]
