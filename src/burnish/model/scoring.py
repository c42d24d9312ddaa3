"""Forward-only passes over episodes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from burnish.batch import Episode, Targets, build_batch, split_episodes
from burnish.model.policy import Policy


def score_episodes(
    policy: Policy,
    episodes: Sequence[Episode],
    budget: int,
    check: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Targets, Tensor]]:
    """Each micro-batch's targets, with their log-probabilities or a reward model's scores."""
    policy.eval()
    for part in split_episodes(episodes, budget, policy.packs):
        check()
        batch = build_batch(part, policy.hardware.device, policy.packs)
        with torch.no_grad():
            scores = policy(batch).logprobs
        yield batch.targets, scores
