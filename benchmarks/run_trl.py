"""One TRL run: python -m benchmarks.run_trl WORKLOAD STEPS SETTINGS_AS_JSON"""

import json
import sys
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.measurement import Clock, Measurement, peak_bytes
from benchmarks.trl_settings import TrlSettings
from benchmarks.workloads import (
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    SAMPLES,
    WORKLOADS,
    NeverTies,
    Row,
    Workload,
)

# It holds GSM8K's longest row. SDPA attends across a whole pack, so a longer one would be slower.
_PACK_TOKENS = 640
_GENERATION = {
    "dynamic": {},
    "static": {"cache_implementation": "static"},
    "continuous": {"use_transformers_continuous_batching": True},
    "graphs": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"use_cuda_graph": True},
    },
    # The correction costs a forward pass that the other modes do without.
    "vllm": {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_importance_sampling_correction": False,
    },
}


class _StepClock(Clock, TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.tick()

    on_step_end = on_train_begin


def measure(workload: Workload, settings: TrlSettings) -> Measurement:
    clock, train = _StepClock(), _online if workload.method == "grpo" else _offline
    with TemporaryDirectory() as output:
        common = {
            "output_dir": output,
            "use_cpu": workload.device == "cpu",
            "bf16": settings.dtype == "mixed",
            "model_init_kwargs": {
                "dtype": "bfloat16" if settings.dtype == "bf16" else "float32",
                "attn_implementation": settings.attention,
            },
            "per_device_train_batch_size": settings.micro_batch,
            "gradient_accumulation_steps": workload.sequences // settings.micro_batch,
            "gradient_checkpointing": False,
            "use_liger_kernel": settings.liger,
            "torch_compile": settings.compiled,
            "max_steps": workload.steps + 1,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "report_to": "none",
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
        }
        tokens = train(workload, settings, common, clock)
    return Measurement(clock.seconds, tokens, peak_bytes(workload.device))


def _online(
    workload: Workload, settings: TrlSettings, common: dict[str, Any], clock: Clock
) -> list[int]:
    config = trl.GRPOConfig(
        **common,
        **_GENERATION[settings.generation],
        num_generations=SAMPLES,
        max_completion_length=workload.new_tokens,
        shuffle_dataset=False,
    )
    rows, reward = Dataset.from_list(workload.rows()), NeverTies()
    build = partial(trl.GRPOTrainer, workload.model, args=config, train_dataset=rows)
    if not workload.environment:
        build(reward, callbacks=[clock]).train()
        return reward.tokens
    trainer = build(environment_factory=workload.environment, callbacks=[clock])
    # A reward's `completion_ids` hold the tools' results too, and this metric does not.
    lengths = trainer._metrics["train"]["completions/mean_length"]
    trainer.train()
    return [round(mean * workload.sequences) for mean in lengths]


def _offline(
    workload: Workload, settings: TrlSettings, common: dict[str, Any], clock: Clock
) -> list[int]:
    is_sft, rows = workload.method == "sft", workload.rows()
    config, kind = (trl.SFTConfig, trl.SFTTrainer) if is_sft else (trl.DPOConfig, trl.DPOTrainer)
    options = {"train_sampling_strategy": "sequential", "max_length": workload.max_length}
    if settings.layout == "sorted":
        rows = _sorted_in_steps(rows, workload.batch_size)
    elif settings.layout == "padding-free":
        options["padding_free"] = True
    elif settings.layout == "packed":
        options = _packing(workload, settings)
        rows *= 2  # The last step must not run short of packs.
    trainer = kind(
        workload.model,
        args=config(**common | options),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"),
        callbacks=[clock],
    )
    if settings.bf16_adapter:  # PEFT keeps it in fp32, and copies each layer's input to match.
        for weight in (p for p in trainer.model.parameters() if p.requires_grad):
            weight.data = weight.data.to(torch.bfloat16)
    collate, counts = trainer.data_collator, []

    def counting(examples: list[Row]) -> Any:
        batch = collate(examples)
        counts.append(int((batch["labels"] != -100 if is_sft else batch["completion_mask"]).sum()))
        return batch

    trainer.data_collator = counting
    trainer.train()
    size = common["gradient_accumulation_steps"]
    return [sum(counts[step * size : (step + 1) * size]) for step in range(common["max_steps"])]


def _sorted_in_steps(rows: list[Row], size: int) -> list[Row]:
    def length(row: Row) -> int:
        prompt, *responses = (len(message["content"].split()) for (message,) in row.values())
        return prompt + max(responses)

    steps = (sorted(rows[start : start + size], key=length) for start in range(0, len(rows), size))
    return [row for step in steps for row in step]


def _packing(workload: Workload, settings: TrlSettings) -> dict[str, Any]:
    """Return options for packs of a length at which a micro-batch's rows fill a whole number."""
    chats = [row["prompt"] + row["completion"] for row in workload.rows()]
    encoded = AutoTokenizer.from_pretrained(workload.model).apply_chat_template(chats)
    packs = trl.pack_dataset(Dataset.from_dict({"input_ids": encoded["input_ids"]}), _PACK_TOKENS)
    filled = len(packs) * settings.micro_batch / len(chats)
    length = 8 * round(_PACK_TOKENS * filled / round(filled) / 8)
    return {
        "packing": True,
        "max_length": length,
        "pad_to_multiple_of": length,  # One shape, which is all that its padding is for.
        "per_device_train_batch_size": round(filled),
        "train_sampling_strategy": "random",  # The packs come with the longest rows first.
    }


if __name__ == "__main__":
    name, steps, chosen = sys.argv[1:]
    workload = replace(WORKLOADS[name], steps=int(steps) - 1)
    measure(workload, TrlSettings(**json.loads(chosen))).report()
