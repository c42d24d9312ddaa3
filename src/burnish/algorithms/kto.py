"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), on responses labeled good or bad."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from burnish.algorithms.common.base import RunSpec
from burnish.algorithms.common.offline import (
    OfflineAlgorithm,
    episodes_of,
    eval_batches,
    require_finite,
)
from burnish.algorithms.common.preference import wins
from burnish.batch import Episode, TokenSequence, to_device
from burnish.config.data import Split
from burnish.config.methods.offline import KtoConfig
from burnish.data import TokenizedRow
from burnish.evaluation.intervals import row_metrics
from burnish.losses.base import Loss, Values, indexed_sums, sequence_sums
from burnish.trainer import ForwardBackwardResult

# The paper wants the desirable responses to weigh 1 to 4/3 times as much as the others. Below 1,
# all log-probabilities fall until the sigmoid saturates, so the default is the far end.
_DESIRABLE_RATIO = 4 / 3


def kto_losses(log_ratios: Tensor, desirable: Tensor, kl: float, method: KtoConfig) -> Tensor:
    """Return each response's loss. `kl` is the point from which gains and losses are measured."""
    gains = method.beta * (log_ratios - kl)
    return torch.where(
        desirable,
        float(method.desirable_weight) * (1 - gains.sigmoid()),
        method.undesirable_weight * (1 - (-gains).sigmoid()),
    )


@dataclass(frozen=True, eq=False)
class KtoLoss(Loss):
    """The mean of `kto_losses` over a batch. A target's `row` is its response's index."""

    method: KtoConfig
    reference: Tensor
    desirable: Tensor
    kl: float

    @property
    def reads(self) -> tuple[str, ...]:
        return ("row",)

    @property
    def whole_episodes(self) -> bool:
        return True

    @property
    def reads_on_host(self) -> tuple[str, ...]:
        return ("row",)

    def __call__(self, logprobs: Tensor, values: Values) -> Tensor:
        rows = values["row"].long()
        sums = indexed_sums(logprobs, rows, len(self.reference))
        columns = self.reference, self.desirable, rows.unique()
        reference, desirable, present = (to_device(column, sums.device) for column in columns)
        losses = kto_losses(sums - reference, desirable, self.kl, self.method)
        return losses[present].sum() / len(losses)


class Kto(OfflineAlgorithm[KtoConfig]):
    # The mismatched responses depend on each step's batch, so they are scored as they come.
    keeps_reference = True

    def __init__(self, run: RunSpec) -> None:
        super().__init__(run)
        self._held_out_reference: dict[tuple[Split, range], Tensor] = {}
        labels = run.data["train"].facts["label"]
        self._label_counts = good, bad = int(labels.sum()), int((~labels).sum())
        if self.method.desirable_weight == "auto":
            ratio = _DESIRABLE_RATIO * bad / good if good and bad else 1.0
            weight = {"desirable_weight": ratio * self.method.undesirable_weight}
            self.method = self.method.model_copy(update=weight)

    @cached_property
    def longest_sequence(self) -> int:
        """A long prompt may be followed by another row's long response."""
        return min(2 * self.longest_row, int(self.run.recipe.train.max_length))

    def forward_backward(
        self, rows: Sequence[TokenizedRow], indices: Sequence[int]
    ) -> tuple[ForwardBackwardResult, dict[str, float]]:
        episodes = [Episode.from_sequences(row.sequences, row=i) for i, row in enumerate(rows)]
        desirable, mismatched = _labels(rows), self._mismatched(rows)
        # One pass, so that a prompt is read once for its own response and for its neighbor's.
        reference = self._logprobs([*episodes, *mismatched], reference=True)
        reference, mismatched_reference = reference[: len(rows)], reference[len(rows) :]
        kl = _kl_estimate(self._logprobs(mismatched) - mismatched_reference)
        loss = KtoLoss(self.method, reference, desirable, kl)
        result = self.trainer.forward_backward(episodes, loss)
        rewards = self.method.beta * (sequence_sums(result.target_logprobs) - reference)
        chosen, rejected = rewards[desirable], rewards[~desirable]
        metrics = {
            "accuracy": wins(chosen[:, None] - rejected).mean().item(),
            "margin": (chosen.mean() - rejected.mean()).item(),
            "reward_chosen": chosen.mean().item(),
            "reward_rejected": rejected.mean().item(),
        }
        # A batch may lack one of the labels.
        return result, {"kl": kl} | {k: v for k, v in metrics.items() if not math.isnan(v)}

    def evaluate(self, split: Split, step: int) -> dict[str, Any]:
        data, log_ratios, losses = self.run.data[split], [], []
        for indices in eval_batches(len(data)):
            rows = [data[index] for index in indices]
            episodes = [*episodes_of(rows), *self._mismatched(rows)]
            if (split, indices) not in self._held_out_reference:
                self._held_out_reference[split, indices] = self._logprobs(episodes, reference=True)
            reference = self._held_out_reference[split, indices]
            # Until the first update, the policy is its own reference.
            logprobs = self._logprobs(episodes) if self.trainer.weight_version else reference
            ratios = logprobs - reference
            kl = _kl_estimate(require_finite(ratios)[len(rows) :])
            losses += kto_losses(ratios[: len(rows)], _labels(rows), kl, self.method).tolist()
            log_ratios.append(ratios[: len(rows)])
        metrics = {"rows": len(data), **row_metrics("loss", losses)}
        rewards = self.method.beta * torch.cat(log_ratios)
        prompts, labels = data.facts["prompt"].tolist(), data.facts["label"].tolist()
        if gaps := list(_margins(rewards, prompts, labels)):
            # Rows that were too long to be scored count as ranked wrongly.
            overlong = math.ceil(self.run.splits.overlong(split, len(data)) * len(gaps) / len(data))
            ranked = [*(wins(gap).mean().item() for gap in gaps), *[0.0] * overlong]
            metrics |= row_metrics("accuracy", ranked)
            metrics |= row_metrics("margin", [gap.mean().item() for gap in gaps])
        return metrics

    def warnings(self) -> Iterator[str]:
        good, bad = self._label_counts
        if not (good and bad):
            yield f"data.train: every response is {'desirable' if good else 'undesirable'}."
        elif float(self.method.desirable_weight) * good < self.method.undesirable_weight * bad:
            yield (
                f"method.desirable_weight: the {bad} undesirable responses outweigh the {good} "
                "desirable ones, which can make every response less likely. Set it to auto."
            )

    def _logprobs(self, episodes: Sequence[Episode], reference: bool = False) -> Tensor:
        if not episodes:
            return torch.empty(0, dtype=torch.float64)
        return sequence_sums(self.trainer.target_logprobs(episodes, reference=reference))

    def _mismatched(self, rows: Sequence[TokenizedRow]) -> list[Episode]:
        """Return each row's prompt with the nearest earlier response to another prompt."""
        sequences, episodes = [row.sequences[0] for row in rows], []
        prompts = [(s.tokens[: s.targets[0]], s.images) for s in sequences]
        for index, (prompt, images) in enumerate(prompts):
            earlier = range(index - 1, index - len(rows), -1)
            if other := next((sequences[i] for i in earlier if prompts[i] != prompts[index]), None):
                response = other.tokens[other.targets[0] : other.targets[-1] + 1]
                response = response[: self.longest_sequence - len(prompt)]
                sequence = TokenSequence.of_response(prompt, response, images)
                episodes.append(Episode.from_sequences([sequence]))
        return episodes


def _labels(rows: Sequence[TokenizedRow]) -> Tensor:
    return torch.tensor([row.label for row in rows])


def _kl_estimate(mismatched_log_ratios: Tensor) -> float:
    return max(0.0, mismatched_log_ratios.mean().item()) if len(mismatched_log_ratios) else 0.0


def _margins(rewards: Tensor, prompts: Sequence[int], labels: Sequence[bool]) -> Iterator[Tensor]:
    """Yield independent sets of margins between desirable and undesirable responses.

    Responses to one prompt are compared with each other. The rest are paired off in order.
    """
    by_prompt: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, (prompt, label) in enumerate(zip(prompts, labels, strict=True)):
        by_prompt[prompt][0 if label else 1].append(index)
    only_good = [good for good, bad in by_prompt.values() if not bad]
    only_bad = [bad for good, bad in by_prompt.values() if not good]
    both = [(good, bad) for good, bad in by_prompt.values() if good and bad]
    for good, bad in (*both, *zip(only_good, only_bad, strict=False)):
        yield rewards[good][:, None] - rewards[bad]
