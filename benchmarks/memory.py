"""Predicted against measured peak memory: python -m benchmarks.memory [CASE ...]

The gpt-oss cases write 14 GB of random weights to the temporary folder, and then delete them. Cases
for a GPU are left out where there is none. They compare what torch reserves, without the context,
and add to those of `make gpu-report`.
"""

import json
import resource
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import burnish
from benchmarks.gpu_report.inputs import QWEN_1_5B, write_models
from benchmarks.measurement import peak_bytes
from benchmarks.workloads import MODEL, WORKLOADS, NeverTies

_LORA = "model.lora.rank=8"
# Each is a method, a workload whose rows it takes or a document's length, and settings.
CASES: dict[str, tuple[str, str | int, list[str]]] = {
    "sft-lora-bf16": ("sft", "sft", [_LORA, "precision=bf16"]),
    "sft-full-fp32": ("sft", "sft", ["precision=fp32"]),
    "sft-4k-checkpointed": (
        "sft",
        4096,
        ["precision=bf16-pure", "train.gradient_checkpointing=true"],
    ),
    "sft-4k-tiled": ("sft", 4096, ["precision=bf16-pure", "train.tiled_feed_forward=true"]),
    "dpo-lora-bf16": ("dpo", "dpo", [_LORA, "precision=bf16"]),
    "reward-full-bf16": ("reward", "dpo", ["precision=bf16"]),
    "grpo-full-bf16": ("grpo", "addition", ["precision=bf16", "sampling.max_new_tokens=32"]),
    "gpt2-1k-fp32": ("sft", 1024, ["model.name=openai-community/gpt2", "precision=fp32"]),
    "360m-qlora-2k": (
        "sft",
        2048,
        [
            _LORA,
            "model.name=HuggingFaceTB/SmolLM2-360M-Instruct",
            "model.quantization=nf4",
            "precision=bf16",
        ],
    ),
    "distilgpt2-dpo": ("dpo", "dpo", ["model.name=distilbert/distilgpt2", "precision=bf16"]),
    "360m-grpo-lora": (
        "grpo",
        "addition",
        [
            _LORA,
            "model.name=HuggingFaceTB/SmolLM2-360M-Instruct",
            "precision=bf16",
            "sampling.max_new_tokens=16",
        ],
    ),
    **{
        f"sft-{name}": ("sft", 128, ["precision=fp32", f"parallel={{processes: {layout}}}"])
        for name, layout in {
            "2-ranks-unsharded": "2, shard: none",
            "2-ranks-zero2": "2, strategy: deepspeed, stage: 2",
            "2-ranks-zero3": "2, strategy: deepspeed, stage: 3",
        }.items()
    },
    "gpt-oss-20b": ("sft", 1024, []),
    "gpu-sft-8k-checkpointed": ("sft", 8192, [_LORA, "train.gradient_checkpointing=true"]),
    "gpu-qlora-4k": ("sft", 4096, [_LORA, "model.quantization=nf4"]),
    "gpu-gpt-oss-20b": ("sft", 1024, ["model.quantization=mxfp4"]),
}
_CHECKPOINT_BYTES = 15 * 10**9


def recipe_of(case: str, folder: Path) -> burnish.Recipe:
    method, rows, settings = CASES[case]
    device = "cuda" if case.startswith("gpu-") else "cpu"
    common = ["train.steps=2", f"device={device}", f"output={folder / 'run'}", *settings]
    if isinstance(rows, int):
        text = " ".join(row["completion"][0]["content"] for row in WORKLOADS["sft"].rows())
        (folder / "rows.json").write_text(json.dumps({"text": text}))
        common += [
            f"data.train={folder / 'rows.json'}",
            f"train.max_length={rows}",
            "train.batch_size=1",
        ]
    if "gpt-oss" in case:
        alone = [
            "data.eval_ratio=0",
            "data.test_ratio=0",
            "data.columns={}",
            "eval={}",
            "showcase={}",
            "sampling={}",
        ]
        return burnish.load_recipe(
            "gpt-oss-20b-reasoning", [f"model.name={folder / 'model'}", *alone, *common]
        )
    model = str(folder / "model") if device == "cuda" else MODEL
    recipe: dict[str, Any] = {"model": {"name": model}, "method": {"name": method}}
    if isinstance(rows, str):
        recipe |= {"data": {"train": WORKLOADS[rows].rows()}, "train": {"batch_size": 4}}
    return burnish.load_recipe(
        recipe | ({"reward": NeverTies()} if method == "grpo" else {}), common
    )


def train(case: str, folder: Path) -> None:
    """In a process of its own. Its last line of output is what it measured."""
    routed = _watch_routers() if "gpt-oss" in case else {}
    result = burnish.train(recipe_of(case, folder))
    whose = resource.RUSAGE_CHILDREN if "ranks" in case else resource.RUSAGE_SELF  # The largest.
    peak = peak_bytes("cuda" if case.startswith("gpu-") else "cpu", whose)
    if "gpt-oss" in case:
        _report_gpt_oss(result, routed)
    print(peak)


def _watch_routers() -> dict[Any, set[int]]:
    routed: dict[Any, set[int]] = defaultdict(set)

    def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if module.training and type(module).__name__.endswith("Router"):
            routed[module].update(output[2].flatten().tolist())

    torch.nn.modules.module.register_module_forward_hook(note)
    return routed


def _report_gpt_oss(result: burnish.RunResult, routed: dict[Any, set[int]]) -> None:
    from safetensors.torch import load_file

    adapter = load_file(result.model / "adapter_model.safetensors")
    ups = {name: weight for name, weight in adapter.items() if "lora_B" in name}
    parts = [
        p
        for name, w in ups.items()
        for p in (w.view(len(w), -1, 32).unbind(2) if "experts" in name else [w])
    ]
    for line in result.metrics:
        print("Step {step}: {tokens} tokens, loss {loss}, {seconds:.3g} s".format(**line))
    print(f"Experts routed to: {sum(map(len, routed.values()))} of {32 * len(routed)}")
    print(f"Adapters that left zero: {sum(bool(part.any()) for part in parts)} of {len(parts)}")
    print(f"Adapter parameters: {sum(weight.numel() for weight in adapter.values()):,}")


def _write_gpt_oss(folder: Path) -> None:
    from transformers import AutoTokenizer

    from benchmarks.gpt_oss_checkpoint import write_checkpoint

    if shutil.disk_usage(folder).free < _CHECKPOINT_BYTES:
        sys.exit(f"The gpt-oss case needs 15 GB in {folder.parent}. Point TMPDIR elsewhere.")
    write_checkpoint(folder / "model", AutoTokenizer.from_pretrained(MODEL))


def main(cases: list[str]) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"No case {min(unknown)!r}. Choose from: {', '.join(CASES)}.")
    print("| Case | Predicted, GiB | Measured, GiB | Error |\n|---|---|---|---|")
    for case in cases or (c for c in CASES if torch.cuda.is_available() or "gpu-" not in c):
        with TemporaryDirectory() as name:
            if "gpt-oss" in case:
                _write_gpt_oss(Path(name))
            elif case.startswith("gpu-"):
                write_models(Path(name), {"model": QWEN_1_5B}, "cuda")
                torch.cuda.empty_cache()
            plan = burnish.plan(recipe_of(case, Path(name)))
            predicted = plan.peak_bytes - plan.memory["runtime"] * case.startswith("gpu-")
            command = [sys.executable, "-m", "benchmarks.memory", "--train", case, name]
            *notes, peak = subprocess.check_output(command, text=True).splitlines()
        error = predicted / int(peak) - 1
        print(
            f"| {case} | {predicted / 2**30:.2f} | {int(peak) / 2**30:.2f} | {error:+.0%} |",
            *notes,
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], Path(sys.argv[3]))
    else:
        main(sys.argv[1:])
