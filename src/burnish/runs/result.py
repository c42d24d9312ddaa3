"""What a finished run reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from burnish.evaluation.intervals import Estimate
from burnish.storage import RunDir
from burnish.storage.run_dir import RESTARTS
from burnish.storage.summary import REWARD_CHANGES, STOPPED_EARLY, find_run, held_out_scores


@dataclass(frozen=True)
class RunResult:
    output: Path
    """The run folder."""
    model: Path
    """The trained model or adapter, with its tokenizer."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of metrics.jsonl."""
    notes: list[str] = field(default_factory=list, repr=False)
    """Why the run ended early, where its reward changed, and where it lost a rank."""

    @classmethod
    def read(cls, folder: RunDir) -> Self:
        manifest = run.manifest if (run := find_run(folder.path)) else {}
        notes = [
            f"The reward changed after step {change['step']}, so earlier scores do not compare."
            for change in manifest.get(REWARD_CHANGES, ())
        ]
        notes += [
            f"The run was restarted after step {restart['step']}. {restart['cause']}"
            for restart in manifest.get(RESTARTS, ())
        ]
        if cause := manifest.get(STOPPED_EARLY):
            notes.append(f"The run stopped early: {cause}")
        return cls(folder.path, folder.model, list(folder.metrics), notes)

    def summary(self) -> str:
        """Return the held-out scores before and after training, and where the model is."""
        lines = []
        if self.metrics:
            scores = held_out_scores(self.metrics)
            # A reward with partial credit may give only 0 and 1 in one of the two evaluations.
            both = "accuracy" in scores.after and "accuracy" in (scores.before or scores.after)
            before = headline(scores.before, both)
            for name, after in headline(scores.after, both).items():
                lines += [f"Held-out {name} before: {before[name]}"] if name in before else []
                lines += [f"Held-out {name} after:  {after}"]
            lines += [f"Test {name}: {text}" for name, text in headline(scores.test).items()]
            if scores.step != self.metrics[-1]["step"]:
                lines += [f"The result has the weights of step {scores.step}, which was best."]
        return "\n".join([*lines, *self.notes, f"The model is in {self.model}"])


def headline(scores: Mapping[str, Any], accuracy: bool = True) -> dict[str, str]:
    """Return an evaluation's main figures, in words."""
    main = "accuracy" if accuracy and "accuracy" in scores else "reward"
    names = ("loss", "teacher_divergence", main)
    estimates = {name: Estimate.from_metrics(scores, name) for name in names}
    return {n.replace("_", " "): e.describe(n == "accuracy") for n, e in estimates.items() if e}
