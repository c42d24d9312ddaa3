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
SAMPLES = 8
LORA_RANK, LORA_ALPHA = 8, 16
# Small enough that neither model drifts, so both keep writing responses of the same length.
LEARNING_RATE = 1e-7
_GSM8K = Path(os.environ.get("GSM8K", Path(__file__).parents[2] / "shared" / "data" / "gsm8k"))


@dataclass(frozen=True)
class Workload:
    name: str
    method: str
    batch_size: int
    steps: int
    """Timed steps. One more comes first, as a warm-up."""
    micro_batches: tuple[int, ...]
    """The sizes at which TRL is tried."""
    trial_steps: int
    """Steps for each of those trials."""
    new_tokens: int = 0

    def rows(self) -> list[dict[str, Any]]:
        return _ROWS[self.name]()[: self.batch_size * (self.steps + 1)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("addition", "grpo", 4, 6, micro_batches=(8, 4, 16), trial_steps=2, new_tokens=32),
        Workload("gsm8k", "grpo", 4, 3, micro_batches=(4, 2, 8), trial_steps=1, new_tokens=128),
        Workload("sft", "sft", 16, 4, micro_batches=(1, 2, 4), trial_steps=1),
        Workload("dpo", "dpo", 8, 4, micro_batches=(1, 2), trial_steps=1),
    )
}


class NeverTies:
    """A reward that differs for every response, so that no group can be skipped."""

    __name__ = "never_ties"

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def __call__(self, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        self.tokens.append(sum(map(len, completion_ids)))
        return [float(index % SAMPLES) for index in range(len(completion_ids))]


def report(seconds: Sequence[float], tokens: Sequence[int]) -> None:
    """A child process's last line of output."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(json.dumps({"seconds": seconds, "tokens": tokens, "peak_bytes": peak}))


def _turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _addition() -> list[dict[str, Any]]:
    from burnish.data.tasks import addition

    return [{"prompt": _turn("user", row["prompt"])} for row in addition(held_out=False)]


def _solved() -> list[dict[str, Any]]:
    if (_GSM8K / "train.jsonl").exists():
        rows = _lines(_GSM8K / "train.jsonl")
    else:
        import datasets

        rows = datasets.load_dataset("openai/gsm8k", "main", split="train")
    return [
        {"prompt": _turn("user", row["question"]), "completion": _turn("assistant", row["answer"])}
        for row in rows
    ]


def _pairs() -> list[dict[str, Any]]:
    """One for each question, so that no two pairs share a prompt."""
    from burnish import load_recipe
    from burnish.data.download import download

    path = _GSM8K / "example_model_solutions.jsonl"
    pairs = []
    for row in _lines(
        path if path.exists() else download(load_recipe("gsm8k-dpo").data.train.path, "dpo")
    ):
        by_verdict = {v["is_correct"]: v["solution"] for v in row.values() if isinstance(v, dict)}
        if len(by_verdict) == 2:
            chosen, rejected = (_turn("assistant", by_verdict[right]) for right in (True, False))
            pairs.append(
                {"prompt": _turn("user", row["question"]), "chosen": chosen, "rejected": rejected}
            )
    return pairs


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


_ROWS = {
    "addition": _addition,
    "gsm8k": lambda: [{"prompt": row["prompt"]} for row in _solved()],
    "sft": _solved,
    "dpo": _pairs,
}
