"""One Burnish run: python -m benchmarks.run_burnish WORKLOAD STEPS PRECISION [OVERRIDE ...]"""

import logging
import sys
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import burnish
from benchmarks.measurement import Clock, Measurement, peak_bytes
from benchmarks.workloads import (
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    SAMPLES,
    WORKLOADS,
    NeverTies,
    Workload,
)


class _Finished(BaseException):
    """Ends a run unsaved. After an `Exception` or `Event.stop`, it would write gigabytes."""


class _Recorder(logging.Handler):
    """A run's callback. From the log, it also takes the time of DPO's reference pass."""

    def __init__(self) -> None:
        super().__init__()
        self.clock, self.reference_seconds = Clock(), 0.0
        self.metrics: list[Any] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.reference_seconds += getattr(record, "reference_seconds", 0.0)

    def on_start(self, event: "burnish.Event") -> None:
        self.clock.tick()

    def on_step(self, event: "burnish.Event") -> None:
        self.clock.tick()
        self.metrics.append(event.metrics)
        if event.step == event.steps:
            raise _Finished


def recipe_of(workload: Workload, precision: str) -> dict[str, Any]:
    recipe: dict[str, Any] = {
        "model": {"name": workload.model},
        "method": {"name": workload.method},
        "data": {"train": workload.rows(), "shuffle": False},
        "train": {"steps": workload.steps + 1, "batch_size": workload.batch_size},
        "optimizer": {"lr": LEARNING_RATE},
        "device": workload.device,
        "precision": precision,
    }
    if workload.max_length:
        recipe["train"] |= {"max_length": workload.max_length}
    if workload.method == "grpo":
        recipe["method"] |= {"group_size": SAMPLES}
        recipe["sampling"] = {"max_new_tokens": workload.new_tokens}
        if workload.environment:
            environment = {"name": workload.environment, "max_tokens": workload.new_tokens}
            return recipe | {"environment": environment}
        return recipe | {"reward": NeverTies()}
    recipe["model"] |= {"lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA}}
    return recipe


def measure(workload: Workload, precision: str, *overrides: str) -> Measurement:
    recorder, log = _Recorder(), logging.getLogger("burnish")
    log.addHandler(recorder)
    with TemporaryDirectory() as output, suppress(_Finished):
        recipe = recipe_of(workload, precision) | {"output": output}
        burnish.train(recipe, overrides, callbacks=[recorder])
    log.removeHandler(recorder)
    if any(line.get("tied_groups") or line["skipped"] for line in recorder.metrics):
        sys.exit("Work was skipped, so the timing would flatter Burnish.")
    if workload.method == "dpo" and not recorder.reference_seconds:
        sys.exit("The reference pass was not timed, so the timing would flatter Burnish.")
    tokens = [line["tokens"] for line in recorder.metrics]
    # The reference pass comes before the first step, but is part of every step's work.
    seconds = [
        step + recorder.reference_seconds * count / sum(tokens)
        for step, count in zip(recorder.clock.seconds, tokens, strict=True)
    ]
    return Measurement(seconds, tokens, peak_bytes(workload.device))


if __name__ == "__main__":
    name, steps, *settings = sys.argv[1:]
    measure(replace(WORKLOADS[name], steps=int(steps) - 1), *settings).report()
