"""What the methods on preference pairs share. Each gives its own `rewards` and `losses`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.algorithms.common.base import ConfigT, LoadContext
from burnish.algorithms.common.offline import OfflineAlgorithm, eval_batches, require_finite
from burnish.algorithms.common.reference_cache import ReferenceCache
from burnish.batch import Episode
from burnish.config.data import Split
from burnish.data import TokenizedRow
from burnish.evaluation.intervals import row_metrics
from burnish.losses.base import sequence_sums
from burnish.losses.preference import PairFunction, PairLoss, Pairs, margins
from burnish.trainer import ForwardBackwardResult, Trainer


class PreferenceAlgorithm(OfflineAlgorithm[ConfigT]):
    rewards: PairFunction
    """Returns the [pairs, 2] rewards by which the model ranks each pair's responses."""
    losses: PairFunction
    """Returns the [pairs] losses."""
    uses_reference = False
    """Whether `pairs.reference` holds the starting model's log-probabilities, and not zeros."""

    def load(self, context: LoadContext) -> None:
        if self.uses_reference:
            self._reference = ReferenceCache(self.run, context.manifest, context.folder)
            if context.checkpoint and not self._reference.complete:
                # A run that was extended reaches new rows, which need the starting weights again.
                config = replace(context.config, checkpoint=None)
                with Trainer.from_config(config, context.cluster) as untrained:
                    self._reference.fill(partial(pair_logprobs, untrained))
        super().load(context)

    def prepare(self) -> None:
        if self.uses_reference:
            self._reference.fill(partial(pair_logprobs, self.trainer))

    def reference_logprobs(self, split: Split, indices: Sequence[int]) -> Tensor | None:
        return self._reference.logprobs[split][list(indices)] if self.uses_reference else None

    def forward_backward(
        self, rows: Sequence[TokenizedRow], indices: Sequence[int]
    ) -> tuple[ForwardBackwardResult, dict[str, float]]:
        lengths = torch.tensor([row.lengths for row in rows])
        unknown = torch.zeros(len(rows), 2, dtype=torch.float64)
        pairs = Pairs.of(unknown, lengths, self.reference_logprobs("train", indices))
        loss = PairLoss(self.losses, self.method, pairs)
        result = self.trainer.forward_backward(pair_episodes(rows), loss)
        pairs = replace(pairs, logprobs=_sums_by_side(result.target_logprobs, rows))
        rewards = self.rewards(pairs, self.method)
        chosen, rejected = rewards.mean(0).tolist()
        return result, {
            "accuracy": wins(margins(rewards)).mean().item(),
            "margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }

    def evaluate(self, split: Split, step: int) -> dict[str, Any]:
        data, logprobs, lengths = self.run.data[split], [], []
        for indices in eval_batches(len(data)):
            logprobs.append(pair_logprobs(self.trainer, rows := [data[i] for i in indices]))
            lengths += [row.lengths for row in rows]
        reference = self.reference_logprobs(split, range(len(data)))
        pairs = Pairs.of(torch.cat(logprobs), torch.tensor(lengths), reference)
        gaps = margins(self.rewards(pairs, self.method))
        # Pairs that were too long to be scored count as ranked wrongly.
        ranked = [*wins(gaps).tolist(), *[0.0] * self.run.splits.overlong(split, len(data))]
        return {
            "rows": len(data),
            **row_metrics("loss", self.losses(pairs, self.method).tolist()),
            **row_metrics("accuracy", ranked),
            **row_metrics("margin", gaps.tolist()),
        }


def pair_episodes(rows: Sequence[TokenizedRow]) -> list[Episode]:
    """Return each pair as one episode, so that its sides share their prompt and are never split."""
    return [
        Episode.from_sequences(
            (*row.sequences, *row.rejected), side=np.repeat([2 * i, 2 * i + 1], row.lengths)
        )
        for i, row in enumerate(rows)
    ]


def pair_logprobs(trainer: Trainer, rows: Sequence[TokenizedRow]) -> Tensor:
    """Return each response's summed log-probability, as [pairs, 2]."""
    return require_finite(_sums_by_side(trainer.target_logprobs(pair_episodes(rows)), rows))


def wins(gaps: Tensor) -> Tensor:
    """Return 1 where a margin is positive. A tie counts as a half."""
    return (gaps.sign() + 1) / 2


def _sums_by_side(logprobs: Sequence[Tensor], rows: Sequence[TokenizedRow]) -> Tensor:
    sides = [
        side for pair, row in zip(logprobs, rows, strict=True) for side in pair.split(row.lengths)
    ]
    return sequence_sums(sides).view(-1, 2)
