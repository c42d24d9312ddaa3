"""A step through Tinker's SDK, against the same on `burnish.Trainer`:
python -m benchmarks.tinker_overhead [--repeats 3]

The two sides take turns, with the same adapter, tokens and optimizer.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory

import tinker
from tinker import types

import burnish
from benchmarks.workloads import MODEL

RANK, LR = 32, 1e-5
ROWS, PROMPT, REPLY = 8, 48, 80
GROUPS, GROUP_SIZE, NEW_TOKENS = 4, 8, 32

Rows = list[list[int]]


class Direct:
    def __init__(self, model: str) -> None:
        lora = {"rank": RANK, "alpha": 32, "target_modules": ["all-linear", "lm_head"]}
        adam = {"betas": (0.9, 0.95), "eps": 1e-12, "max_grad_norm": None}
        self._trainer = burnish.Trainer(model, lora=lora | {"train_tokens": []}, optimizer=adam)
        self._sampler = self._trainer.sampler()

    def sft(self, rows: Rows) -> None:
        weights = [0] * PROMPT + [1] * REPLY
        self._trainer.forward_backward([burnish.Episode(row, weights) for row in rows])
        self._trainer.optim_step(LR)

    def rl(self, rows: Rows) -> None:
        prompts = [row[:PROMPT] for row in rows[:GROUPS]]
        groups = self._sampler.sample(prompts, GROUP_SIZE, max_new_tokens=NEW_TOKENS, stop_ids=[])
        episodes = [
            burnish.Episode.from_response(response, advantage=(-1) ** index)
            for group in groups
            for index, response in enumerate(group)
        ]
        self._trainer.forward_backward(episodes, "importance_sampling")
        self._trainer.optim_step(LR)


class ThroughSdk:
    def __init__(self, service: tinker.ServiceClient) -> None:
        self._client = service.create_lora_training_client("model", RANK).result()

    def sft(self, rows: Rows) -> None:
        weights = [0.0] * (PROMPT - 1) + [1.0] * REPLY
        self._learn([_datum(row, weights=weights) for row in rows], "cross_entropy")

    def rl(self, rows: Rows) -> None:
        sampler = self._client.save_weights_and_get_sampling_client().result()
        params = types.SamplingParams(max_tokens=NEW_TOKENS, stop=[])
        prompts, masked = [row[:PROMPT] for row in rows[:GROUPS]], [0.0] * (PROMPT - 1)
        groups = [
            sampler.sample(types.ModelInput.from_ints(p), GROUP_SIZE, params) for p in prompts
        ]
        data = [
            _datum(
                prompt + response.tokens,
                logprobs=masked + response.logprobs,
                advantages=masked + [(-1.0) ** index] * NEW_TOKENS,
            )
            for prompt, group in zip(prompts, groups, strict=True)
            for index, response in enumerate(group.result().sequences)
        ]
        self._learn(data, "importance_sampling")

    def _learn(self, data: list[types.Datum], loss: str) -> None:
        passed = self._client.forward_backward(data, loss)
        stepped = self._client.optim_step(types.AdamParams(learning_rate=LR))
        passed.result()
        stepped.result()


def _datum(tokens: list[int], **inputs: list[float]) -> types.Datum:
    model_input = types.ModelInput.from_ints(tokens[:-1])
    return types.Datum(model_input, {"target_tokens": tokens[1:], **inputs})


@contextmanager
def served(model: str) -> Iterator[tinker.ServiceClient]:
    with TemporaryDirectory() as folder:
        flags = ["--dir", folder, "--model", f"model={model}", "--port", "0", "--nice", "0"]
        command = [sys.executable, "-m", "burnish", "serve", *flags]
        server = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        try:
            url = next(m[0] for line in server.stdout if (m := re.search(r"http://\S+", line)))
            os.environ.update(TINKER_BASE_URL=url, TINKER_TELEMETRY="0")
            with tinker.ServiceClient(api_key="tml-none") as service:
                yield service
        finally:
            server.terminate()
            server.communicate()


def seconds(step: Callable[[Rows], None], rows: Rows) -> float:
    start = time.perf_counter()
    step(rows)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3, help="after one step to warm up")
    options, generator = parser.parse_args(), random.Random(0)
    with served(options.model) as service:
        sides = Direct(options.model), ThroughSdk(service)
        for name in ("sft", "rl"):
            times = []
            for _ in range(1 + options.repeats):
                rows = [generator.choices(range(4, 40), k=PROMPT + REPLY) for _ in range(ROWS)]
                times.append([seconds(getattr(side, name), rows) for side in sides])
            direct, sdk = map(median, zip(*times[1:], strict=True))
            print(
                f"{name}: {direct:.2f} s on the trainer and {sdk:.2f} s through the SDK, a ratio "
                f"of {sdk / direct:.2f}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
