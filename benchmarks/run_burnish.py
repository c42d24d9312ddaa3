"""One Burnish run of a workload: python -m benchmarks.run_burnish WORKLOAD STEPS PRECISION"""

import sys
from tempfile import TemporaryDirectory

import burnish
from benchmarks.workloads import (
    LEARNING_RATE,
    MODEL,
    PROMPTS,
    SAMPLES,
    WORKLOADS,
    NeverTies,
    report,
)


def main(name: str, steps: str, precision: str, *overrides: str) -> None:
    workload, reward = WORKLOADS[name], NeverTies()
    with TemporaryDirectory() as output:
        recipe = {
            "model": {"name": MODEL},
            "method": {"name": "grpo", "group_size": SAMPLES},
            "data": {"train": workload.rows(), "shuffle": False},
            "reward": reward,
            "sampling": {"max_new_tokens": workload.new_tokens},
            "train": {"steps": int(steps), "batch_size": PROMPTS},
            "optimizer": {"lr": LEARNING_RATE},
            "device": "cpu",
            "precision": precision,
            "output": output,
        }
        metrics = burnish.train(recipe, overrides).metrics
    if any(line["tied_groups"] or line["skipped"] for line in metrics):
        sys.exit("Work was skipped, so the timing would flatter Burnish.")
    report([line["seconds"] for line in metrics], reward)


if __name__ == "__main__":
    main(*sys.argv[1:])
