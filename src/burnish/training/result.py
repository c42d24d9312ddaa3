"""What a finished run reports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from burnish.evaluation.intervals import Estimate
from burnish.runs import RunFolder

EVAL_PREFIX = "eval_"
BASELINE_PREFIX = "eval_before_"


@dataclass(frozen=True)
class RunResult:
    output: Path
    """The run folder."""
    model: Path
    """The trained model or adapter, with its tokenizer."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of metrics.jsonl."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        return cls(folder.path, folder.model, list(folder.metrics))

    def summary(self) -> str:
        """The held-out score before and after training, and where the model is."""
        lines = []
        for name in ("accuracy", "reward") if self.metrics else ():
            before = Estimate.from_metrics(self.metrics[0], BASELINE_PREFIX + name)
            after = Estimate.from_metrics(self.metrics[-1], EVAL_PREFIX + name)
            if before and after:
                lines.append(f"Held-out {name} before: {before.describe(name == 'accuracy')}")
                lines.append(f"Held-out {name} after:  {after.describe(name == 'accuracy')}")
                break
        return "\n".join([*lines, f"The model is in {self.model}"])
