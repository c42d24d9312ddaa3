"""Predictions for the bundled GPU recipes, without a GPU: python -m benchmarks.cluster_plans"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

import burnish
from benchmarks.gpu_report.inputs import QWEN_7B
from benchmarks.workloads import MODEL

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
SHAPES: dict[str, dict[str, Any]] = {
    "7b": QWEN_7B | {"model_type": "qwen2", "max_position_embeddings": 4096},
    "8b": {
        **_QWEN3,
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "30b-a3b": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "32b": {
        **_QWEN3,
        "model_type": "qwen3",
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}
RECIPES = {
    "dapo-7b-1gpu": ("7b", "H100"),
    "dapo-7b-8gpu": ("7b", "8xH100"),
    "dapo-7b-64gpu": ("7b", "64xH100"),
    "dapo-8b-8gpu": ("8b", "8xH100"),
    "dapo-30b-a3b-8gpu": ("30b-a3b", "8xH100"),
    "dapo-32b-32gpu": ("32b", "32xH100"),
}
"""Each recipe's shape and target."""
_SAVINGS = {
    "tiled_feed_forward": "tiled",
    "gradient_checkpointing": "checkpointed",
    "offload_activations": "offloaded",
}


def stand_ins(folder: Path, shape: str, tokenizer: Any, prompt: str) -> list[str]:
    """Return overrides that put a config in the model's place, and one prompt in the data's."""
    folder /= shape
    transformers.AutoConfig.for_model(**SHAPES[shape], dtype="bfloat16").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = "".join(f'{{"prompt": "{n}: {prompt}", "solution": 1}}\n' for n in range(100))
    (folder / "rows.jsonl").write_text(rows)
    return [f"model.name={folder}", f"data.train={folder / 'rows.jsonl'}"]


def plans(folder: Path, tokenizer: Any, prompt: str) -> dict[str, burnish.PlanReport]:
    return {
        name: burnish.plan(name, stand_ins(folder, shape, tokenizer, prompt), target=target)
        for name, (shape, target) in RECIPES.items()
    }


def main() -> None:
    with TemporaryDirectory() as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        reports = plans(Path(folder), tokenizer, "Find the sum. " * 50)
    times = "Sampling, s | Compute, s | Communication, s"
    print(f"| Recipe | Layout | Micro-batch | Peak, GiB | Sent, GiB | {times} |")
    print("|---" * 8 + "|")
    for name, report in reports.items():
        seconds = (report.step_parts[part] for part in ("sampling", "compute", "communication"))
        sizes = f"{report.peak_bytes / 2**30:.1f}", f"{report.traffic_bytes / 2**30:,.0f}"
        cells = (
            f"`{name}`",
            _layout(report),
            _micro_batch(report),
            *sizes,
            *map("{:.0f}".format, seconds),
        )
        print(f"| {' | '.join(cells)} |")


def _layout(report: burnish.PlanReport) -> str:
    parallel, engine = report.recipe["parallel"], report.recipe["engine"]
    words = [f"`shard: {parallel['shard']}`"] * (parallel["processes"] > 1)
    words += [f"`group: {parallel['group']}`"] * (parallel["group"] != "auto")
    words += [f"`expert: {parallel['expert']}`"] * (parallel["expert"] not in ("auto", 1))
    words += [f"{part} offloaded" for part in parallel["offload_while_sampling"]]
    servers = f"{engine['replicas']} x vLLM on {engine['tensor_parallel']}"
    if engine["url"]:
        servers = f"{len(engine['url'])} x vLLM on nodes of their own, with a lag"
    return ", ".join([*words, "local engine" if engine["name"] == "local" else servers])


def _micro_batch(report: burnish.PlanReport) -> str:
    train = report.recipe["train"]
    savings = (word for name, word in _SAVINGS.items() if train[name])
    return ", ".join([f"{train['micro_batch_tokens']:,}", *savings])


if __name__ == "__main__":
    main()
