"""The measurements, which run in a child process. They use only Burnish's public interface."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch

import burnish
from benchmarks import run_burnish
from benchmarks.gpu_report import inputs, kernel_time, weight_sync
from benchmarks.measurement import Clock
from benchmarks.trl_settings import TrlSettings
from benchmarks.workloads import LEARNING_RATE, SAMPLES, Workload

_DECODING_REPEATS = 3
_ONE_LAYER = "model.config={num_hidden_layers: 1, layer_types: [full_attention]}"
_LONGEST_PROMPT = 256
_LEAK_BYTES = 2**29

Result = Mapping[str, Any]


def prepare(size: inputs.Size, folder: Path) -> Result:
    """Write the models, and name the device."""
    if size.device == "cuda" and not torch.cuda.is_available():
        raise burnish.InputError("torch finds no CUDA device. `--size tiny` rehearses on a CPU.")
    inputs.write_models(folder, size.models, size.device)
    return {"device": torch.cuda.get_device_name() if size.device == "cuda" else "a CPU"}


def warm_up(workloads: Sequence[Workload], precision: str) -> Result:
    """Compile the kernels on one layer of each model, which leaves the tests their memory."""
    for workload in workloads:
        run_burnish.measure(replace(workload, steps=0), precision, _ONE_LAYER)
        release_memory()
    return {}


def train(workload: Workload, precision: str) -> Result:
    """Time the steps, and set the peak of memory beside the plan's."""
    if workload.method == "dpo":  # Or the one reference pass would be timed while it compiles.
        run_burnish.measure(replace(workload, steps=0), precision)
        release_memory()
    plan = burnish.plan(run_burnish.recipe_of(workload, precision), samples=0)
    result = asdict(run_burnish.measure(workload, precision))
    on_gpu = workload.device == "cuda"
    return result | {
        # torch's count leaves out the CUDA context, which the plan calls the runtime.
        "predicted_bytes": plan.peak_bytes - plan.memory["runtime"] * on_gpu,
        "tensor_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
        "plan": plan.memory,
    }


def train_trl(workload: Workload, settings: TrlSettings) -> Result:
    from benchmarks import run_trl  # Burnish is measured without TRL in its process.

    return asdict(run_trl.measure(workload, settings))


def decode(workload: Workload, precision: str) -> Result:
    """Time a decoding step as the difference between two lengths, which leaves out the prefill."""
    short, long = workload.new_tokens // 4, workload.new_tokens
    clock, seeds = Clock(), count()
    with _trainer(workload, precision) as trainer:
        sample = _sampling(trainer, workload)
        for length in (short, long) * (1 + _DECODING_REPEATS):
            groups = sample(max_new_tokens=length, seed=next(seeds))
            clock.tick()
            if {len(response.tokens) for group in groups for response in group} != {length}:
                raise RuntimeError("A response stopped early, so the timing would flatter Burnish.")
    seconds = clock.seconds[1:]  # The first pair is a warm-up, and its first half was not timed.
    step = (median(seconds[1::2]) - median(seconds[0::2])) / (long - short)
    return {"step_seconds": step, "rows": workload.sequences}


def profile(workload: Workload, precision: str) -> Result:
    """Profile the two halves of a GRPO step."""
    with _trainer(workload, precision) as trainer:
        sample = partial(_sampling(trainer, workload), max_new_tokens=workload.new_tokens)
        sampling = kernel_time.profile(sample, workload.device)
        weight = 1 / (workload.sequences * workload.new_tokens)
        episodes = [
            burnish.Episode.from_response(response, advantage=index - 0.5, weight=weight)
            for group in sample()
            for index, response in enumerate(group)
        ]

        def learn() -> None:
            trainer.forward_backward(episodes, loss="ppo")
            trainer.optim_step(lr=LEARNING_RATE)

        return {"sampling": sampling, "learning": kernel_time.profile(learn, workload.device)}


def sync(*arguments: Any) -> Result:
    return weight_sync.measure(*arguments)


def _trainer(workload: Workload, precision: str) -> "burnish.Trainer":
    """It is sized for the longest sequence, as a recipe's is, and not for the model's context."""
    length, device = _LONGEST_PROMPT + workload.new_tokens, workload.device
    return burnish.Trainer(workload.model, device=device, precision=precision, max_length=length)


def _sampling(trainer: "burnish.Trainer", workload: Workload) -> Any:
    prompts = [row["prompt"] for row in workload.rows()[: workload.batch_size]]
    return partial(trainer.sampler().sample, prompts, SAMPLES, stop_ids=[])


def release_memory() -> Result:
    """Start the count of memory afresh, and say whether the GPU is clear for the next job."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return {"is_clear": torch.cuda.memory_reserved() < _LEAK_BYTES}
