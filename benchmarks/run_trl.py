"""One TRL run: python -m benchmarks.run_trl WORKLOAD STEPS DTYPE MICRO_BATCH GENERATION"""

import sys
import time
from itertools import pairwise
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workloads import (
    LEARNING_RATE,
    MODEL,
    PROMPTS,
    SAMPLES,
    WORKLOADS,
    NeverTies,
    report,
)


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def main(name: str, steps: str, dtype: str, micro_batch: str, generation: str) -> None:
    workload, reward, clock = WORKLOADS[name], NeverTies(), Clock()
    with TemporaryDirectory() as output:
        config = GRPOConfig(
            output_dir=output,
            use_cpu=True,
            bf16=dtype == "mixed",
            model_init_kwargs={"dtype": "bfloat16" if dtype == "bf16" else "float32"},
            per_device_train_batch_size=int(micro_batch),
            gradient_accumulation_steps=PROMPTS * SAMPLES // int(micro_batch),
            gradient_checkpointing=False,
            cache_implementation="static" if generation == "static" else None,
            use_transformers_continuous_batching=generation == "continuous",
            num_generations=SAMPLES,
            max_completion_length=workload.new_tokens,
            max_steps=int(steps),
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        rows = Dataset.from_list(workload.rows())
        GRPOTrainer(MODEL, reward, config, train_dataset=rows, callbacks=[clock]).train()
    report([end - start for start, end in pairwise(clock.times)], reward)


if __name__ == "__main__":
    main(*sys.argv[1:])
