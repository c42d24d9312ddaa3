"""Supervised fine-tuning: the mean cross-entropy of the trained tokens."""

from collections.abc import Sequence
from typing import Any

from burnish.algorithms.common.base import RunSpec
from burnish.algorithms.common.offline import (
    OfflineAlgorithm,
    episodes_of,
    eval_batches,
    require_finite,
)
from burnish.algorithms.common.plugins import checked_token_loss
from burnish.config.data import Split
from burnish.config.methods.offline import SftConfig
from burnish.data import TokenizedRow
from burnish.evaluation.intervals import BY_ROW, influences, ratio_estimate
from burnish.losses.base import CrossEntropy, Loss, TokenLoss, sequence_sums
from burnish.trainer import ForwardBackwardResult


class Sft(OfflineAlgorithm[SftConfig]):
    def __init__(self, run: RunSpec) -> None:
        super().__init__(run)
        self.loss: Loss = CrossEntropy()
        if self.method.loss != "cross_entropy":
            code = self.load_user_code("method.loss", self.method.loss)
            self.loss = TokenLoss(checked_token_loss(code, self.method), self.method)

    def forward_backward(
        self, rows: Sequence[TokenizedRow], indices: Sequence[int]
    ) -> tuple[ForwardBackwardResult, dict[str, float]]:
        tokens = sum(sum(row.lengths) for row in rows)
        return self.trainer.forward_backward(episodes_of(rows, weight=1 / tokens), self.loss), {}

    def evaluate(self, split: Split, step: int) -> dict[str, Any]:
        rows, losses, lengths = self.run.data[split], list[float](), list[int]()
        for indices in eval_batches(len(rows)):
            logprobs = self.trainer.target_logprobs(episodes_of([rows[i] for i in indices]))
            losses += require_finite(-sequence_sums(logprobs)).tolist()
            lengths += map(len, logprobs)
        loss = ratio_estimate(losses, lengths).as_metrics("loss")
        by_row = {"loss" + BY_ROW: influences(losses, lengths)}
        return {"rows": len(rows), "tokens": sum(lengths), **loss, **by_row}
