"""The runs that every parallel strategy must repeat as one process makes them."""

from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import burnish
from tests.helpers import reference, tiny, vision
from tests.helpers.ranks import moments_in
from tests.helpers.training import REWARDS, lines, write_rows

RL = ["data.train=prompts.jsonl", "reward=rewards.py:digits", "sampling.max_new_tokens=6"]
RL += ["method.group_size=4", "train.batch_size=3"]
LORA = ["model.lora.rank=2", "optimizer.lr=1e-2"]
CASES = {
    # With 8 tokens a micro-batch and three rows a step, one rank has more passes than the other.
    "sft": ["method.name=sft", "train.batch_size=3", "train.micro_batch_tokens=8"],
    "one-row": ["method.name=sft", "train.batch_size=1", "train.gradient_checkpointing=true"],
    "dpo": [
        "method.name=dpo",
        *LORA,
        "data.eval_ratio=0.2",
        "eval={every: 1, best: eval_loss, goal: max}",
    ],
    "reward": ["method.name=reward"],
    # The ranks' rows differ in their numbers of tiles.
    "tiled": [
        "method.name=sft",
        "data.train=long.jsonl",
        "model.name=long",
        "train.batch_size=2",
        "train.tiled_feed_forward=true",
        "train.gradient_checkpointing=true",
    ],
    "showcase": ["method.name=sft", "showcase.prompts=[hi, there]", "sampling.max_new_tokens=4"],
    "grpo": ["method.name=grpo", *RL, "method.kl.coef=0.1", "method.entropy_bonus=0.1"],
    "ppo": ["method.name=ppo", *RL, "method.updates=2", "method.kl.where=reward"],
    "ppo-lora": ["method.name=ppo", *RL, *LORA, "method.pretrain.data=pairs.jsonl"],
    "distill": [
        "method.name=distill",
        *RL,
        "method.teacher=odd-heads",
        "method.loss=gspo",
        "method.epochs=2",
    ],
    # No response stands out, so the updates have no passes at all, and only decay the weights.
    "no-passes": ["method.name=grpo", *RL, "reward=rewards.py:same", "optimizer.weight_decay=1"],
    "odd-heads": ["method.name=dpo", "model.name=odd-heads"],
    "experts": ["method.name=sft", "model.name=gpt_oss", "model.router_loss=0.1"],
    "replay": ["method.name=grpo", *RL, "model.name=gpt_oss", "method.updates=2"],
    "packed": [
        "method.name=sft",
        "model.name=mxfp4",
        *LORA,
        "model.lora.target_parameters=[down_proj]",
    ],
    "nf4": ["method.name=sft", *LORA, "model.quantization=nf4"],
    "recurrent": ["method.name=grpo", *RL, "model.name=qwen3_5_text"],
    "unpacked": ["method.name=dpo", "model.name=bloom", "train.batch_size=3"],
    "images": [
        "method.name=sft",
        "model.name=idefics3",
        "data.train=mixed.jsonl",
        "train.batch_size=2",
    ],
    "bf16": ["method.name=grpo", *RL, "precision=bf16"],
    "bf16-pure": ["method.name=sft", "precision=bf16-pure"],
    # Its routers are trained in bf16, and widened for each call.
    "bf16-routers": ["method.name=sft", "precision=bf16", "model.name=deepseek_v3"],
    "fp16": ["method.name=sft", "precision=fp16", *LORA],
}
FAMILIES = [kind for kind in tiny.RECENT if kind != "qwen3_5_text"]  # That one is "recurrent".
CASES |= {kind: ["method.name=grpo", *RL, f"model.name={kind}"] for kind in FAMILIES}
SAME = "def same(completions, **_): return [1.0] * len(completions)"
# Stages 1 and 2 differ in when gradients are sent, so both meet uneven and missing ones.
UNEVEN = ["sft", "one-row", "no-passes", "images", "tiled"]
# Between them, these have an adapter, a scalar head, a reference and the sampler's copy.
ZERO3 = ["dpo", "grpo", "ppo", "experts", "recurrent", "unpacked", "bf16", "bf16-pure", "fp16"]
ZERO, PARKING = "strategy: deepspeed, stage", "offload_while_sampling: [reference, optimizer"
STRATEGIES = {
    "full": ("{shard: full}", [case for case in CASES if case != "odd-heads"]),
    "gradients": ("{shard: gradients, cpu_offload: true}", ["sft", "grpo"]),
    "half": ("{shard: full, reduce_dtype: bf16}", ["bf16"]),
    "none": ("{shard: none}", ["sft", "dpo", "ppo", "images", "bf16"]),
    "ulysses": (
        "{shard: full, sequence: 2}",
        ["sft", "one-row", "dpo", "ppo", "odd-heads", "experts"],
    ),
    "ulysses-whole": ("{sequence: 2, shard: none}", ["grpo", "replay"]),
    "zero1": (f"{{{ZERO}: 1}}", [*UNEVEN, "dpo", "grpo", "bf16", "packed"]),
    "zero2": (f"{{{ZERO}: 2}}", [*UNEVEN, "ppo", "fp16", "bf16-pure", "experts", "nf4"]),
    "zero3": (f"{{{ZERO}: 3}}", [*UNEVEN, *ZERO3, "bf16-routers"]),
    "zero1-options": (f"{{{ZERO}: 1, adam_offload: true, sequence: 2}}", ["sft", "bf16"]),
    "zero2-options": (f"{{{ZERO}: 2, adam_offload: true, overlap: true, sequence: 2}}", ["sft"]),
    "zero3-options": (
        f"{{{ZERO}: 3, adam_offload: true, overlap: true, sequence: 2, secondary_size: 2}}",
        ["sft", "grpo"],
    ),
    "zero2-half": (f"{{{ZERO}: 2, accumulate_dtype: bf16, reduce_dtype: bf16}}", ["bf16"]),
    "full-parked": (f"{{shard: full, {PARKING}, weights]}}", ["ppo"]),
    "zero2-parked": (f"{{{ZERO}: 2, {PARKING}]}}", ["ppo"]),
    "zero3-parked": (f"{{{ZERO}: 3, {PARKING}, weights]}}", ["ppo"]),
}
BASE = {
    "model": {"name": "llama"},
    "data": {"train": "pairs.jsonl", "shuffle": False},
    "train": {"steps": 2, "batch_size": 4, "save_every": 1},
    "optimizer": {"lr": 1e-3, "eps": 1e-3},
    "device": "cpu",
    "precision": "fp32",
}


def recipe_of(case, output, *others):
    return burnish.load_recipe(BASE, [*CASES[case], f"output={output}", *others])


@contextmanager
def case_folder(path):
    """Work in a folder with the models and rows of every case."""
    with chdir(path):
        for kind in ("llama", "gpt_oss", "mxfp4", "bloom", *tiny.RECENT):
            Path(kind).mkdir()
            tiny.save_model(Path(kind), kind)
        tiny.save_model(
            "odd-heads", "qwen2", hidden_size=72, num_attention_heads=9, num_key_value_heads=3
        )
        tiny.save_model("long", max_position_embeddings=1024)
        write_rows("long.jsonl", [{"text": "ab c" * count} for count in (150, 9)])
        vision.save_model(Path("idefics3"), "idefics3")
        vision.noise(0).save("noise.png")
        shown = {"prompt": "<image>what?", "images": ["noise.png"], "completion": "noise"}
        write_rows("mixed.jsonl", [shown, {"prompt": "and?", "completion": "text"}])
        rows = [
            {"prompt": f"row {n}", "chosen": "yes" + " yes" * (n % 3), "rejected": f"no {n * 7}"}
            for n in range(20)
        ]
        write_rows("pairs.jsonl", rows)
        write_rows("prompts.jsonl", [{"prompt": row["prompt"]} for row in rows])
        Path("rewards.py").write_text(REWARDS + SAME)
        yield path


def assert_like_one_process(case, output):
    assert not Path(f"{output}.error").exists(), Path(f"{output}.error").read_text()
    expected, tolerance = f"one-{case}", 1e-4 if "16" not in case else 0.05
    metrics = burnish.train(recipe_of(case, expected)).metrics
    for ours, theirs in zip(lines(f"{output}/metrics.jsonl"), metrics, strict=True):
        keys = {"loss", "grad_norm", "critic_loss", "kl", "eval_loss", "router_loss", "best_step"}
        for key in keys & theirs.keys() if ours["step"] == 1 or "16" not in case else ():
            assert ours[key] == pytest.approx(theirs[key], rel=tolerance, abs=tolerance / 10), key
    for part in ("", "/critic")[: 1 + ("ppo" in case)] if case != "no-passes" else ():
        first, own = (f"{run}/checkpoints/step-1{part}" for run in (expected, output))
        reference.assert_gradients_close(
            moments_in(own, first), moments_in(first, first), tolerance
        )
    ours, theirs = (
        load_file(next(Path(run, "model").glob("*.safetensors"))) for run in (output, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=tolerance / 10, rtol=tolerance)
