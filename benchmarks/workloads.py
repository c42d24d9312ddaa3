"""The work that both systems are given."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import corridor
from benchmarks.random_models import FOLDER

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
LORA_RANK, LORA_ALPHA = 8, 16
# Small enough that neither model drifts, so both keep writing responses of the same length.
LEARNING_RATE = 1e-7
_LONG_PROMPT_TOKENS = 1024
_GSM8K = Path(os.environ.get("GSM8K", Path(__file__).parents[2] / "shared" / "data" / "gsm8k"))

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    method: str
    source: Callable[[], Iterable[Row]]
    batch_size: int
    steps: int
    """Timed steps. One more comes first, as a warm-up."""
    new_tokens: int = 0
    max_length: int | None = None
    model: str = MODEL
    device: str = "cpu"
    environment: type | None = None
    """It also gives the reward. `new_tokens` then limits all that follows the prompt."""

    @property
    def sequences(self) -> int:
        """In a step, as TRL counts them: a pair is one."""
        return self.batch_size * (SAMPLES if self.method == "grpo" else 1)

    def rows(self) -> list[Row]:
        rows = islice(self.source(), self.batch_size * (self.steps + 1))
        prompts_only = self.method == "grpo" and not self.environment
        return [{"prompt": row["prompt"]} if prompts_only else row for row in rows]


class NeverTies:
    """A reward that differs for every response, so that no group can be skipped."""

    __name__ = "never_ties"

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def __call__(self, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        self.tokens.append(sum(map(len, completion_ids)))
        return [float(index % SAMPLES) for index in range(len(completion_ids))]


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _addition() -> list[Row]:
    from burnish.data.synthetic.tasks import addition

    return [{"prompt": turn("user", row["prompt"])} for row in addition(held_out=False)]


def gsm8k_solutions() -> list[Row]:
    if (_GSM8K / "train.jsonl").exists():
        rows = _lines(_GSM8K / "train.jsonl")
    else:
        import datasets

        rows = datasets.load_dataset("openai/gsm8k", "main", split="train")
    return [
        {"prompt": turn("user", row["question"]), "completion": turn("assistant", row["answer"])}
        for row in rows
    ]


def _long_prompts() -> Iterator[Row]:
    """Worked examples and then a question. No two prompts share an example."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), iter(gsm8k_solutions())
    frame = tokenizer.apply_chat_template(turn("user", ""), add_generation_prompt=True)
    for question in rows:
        ending = tokenizer.encode("\n\n" + question["prompt"][0]["content"])
        room, examples = _LONG_PROMPT_TOKENS - len(frame["input_ids"]) - len(ending), []
        while len(examples) < room:
            turns = (message["content"] for (message,) in next(rows).values())
            examples += tokenizer.encode("\n".join(turns) + "\n\n")
        yield {"prompt": turn("user", tokenizer.decode(examples[:room] + ending))}


def gsm8k_pairs() -> list[Row]:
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
            chosen, rejected = (turn("assistant", by_verdict[right]) for right in (True, False))
            pairs.append(
                {"prompt": turn("user", row["question"]), "chosen": chosen, "rejected": rejected}
            )
    return pairs


def _lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("addition", "grpo", _addition, batch_size=4, steps=6, new_tokens=32),
        Workload("gsm8k", "grpo", gsm8k_solutions, batch_size=4, steps=3, new_tokens=128),
        Workload("long", "grpo", _long_prompts, batch_size=1, steps=3, new_tokens=64),
        Workload("sft", "sft", gsm8k_solutions, batch_size=16, steps=4),
        Workload("dpo", "dpo", gsm8k_pairs, batch_size=8, steps=4),
        *(
            Workload(name, "grpo", gsm8k_solutions, 4, 3, new_tokens=64, model=str(FOLDER / name))
            for name in ("hybrid", "dense")
        ),
        Workload(
            "tools",
            "grpo",
            partial(corridor.rows, 4, SAMPLES),
            batch_size=4,
            steps=1,
            new_tokens=384,
            model=str(corridor.MODEL_FOLDER),
            environment=corridor.Corridor,
        ),
    )
}
