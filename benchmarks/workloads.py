"""The work that both systems are given."""

import json
import os
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES = 4, 8
# Small enough that neither model drifts, so both keep writing responses of the same length.
LEARNING_RATE = 1e-7
_LOCAL_GSM8K = Path(__file__).parents[2] / "shared" / "data" / "gsm8k" / "train.jsonl"


@dataclass(frozen=True)
class Workload:
    name: str
    new_tokens: int
    steps: int
    """Timed steps. One more comes first, as a warm-up."""
    micro_batches: tuple[int, ...]
    """The sizes at which TRL is tried."""
    trial_steps: int
    """Steps for each of those trials."""

    def rows(self) -> list[dict[str, Any]]:
        questions = _addition() if self.name == "addition" else _gsm8k()
        count = PROMPTS * (self.steps + 1)
        return [{"prompt": [{"role": "user", "content": text}]} for text in questions[:count]]


WORKLOADS = {
    "addition": Workload("addition", 32, steps=6, micro_batches=(8, 4, 16), trial_steps=2),
    "gsm8k": Workload("gsm8k", 128, steps=3, micro_batches=(4, 2, 8), trial_steps=1),
}


class NeverTies:
    """A reward that differs for every response, so that no group can be skipped."""

    __name__ = "never_ties"

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def __call__(self, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        self.tokens.append(sum(map(len, completion_ids)))
        return [float(index % SAMPLES) for index in range(len(completion_ids))]


def report(seconds: Sequence[float], reward: NeverTies) -> None:
    """A child process's last line of output."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(json.dumps({"seconds": seconds, "tokens": reward.tokens, "peak_bytes": peak}))


def _addition() -> list[str]:
    from burnish.data.tasks import addition

    return [row["prompt"] for row in addition(held_out=False)]


def _gsm8k() -> list[str]:
    path = Path(os.environ.get("GSM8K_TRAIN", _LOCAL_GSM8K))
    if path.exists():
        return [json.loads(line)["question"] for line in path.read_bytes().splitlines()]
    import datasets

    return list(datasets.load_dataset("openai/gsm8k", "main", split="train")["question"])
