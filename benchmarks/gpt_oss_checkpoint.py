"""Write a gpt-oss checkpoint in MXFP4 with random weights: gpt-oss-20b's shapes by default."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GptOssConfig

GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}


def write_checkpoint(folder: Path, tokenizer: Any, deviation: float = 0.02, **shapes: Any) -> None:
    """One file for each layer, so that only one layer is ever in memory."""
    config = GptOssConfig(**GPT_OSS_20B | shapes, eos_token_id=tokenizer.eos_token_id)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    files: dict[str, dict[str, torch.Size]] = {}
    for name, weight in model.named_parameters():
        layer = name.split(".")[2] if ".layers." in name else name.replace(".", "-")
        files.setdefault(f"model-{layer}.safetensors", {})[name] = weight.shape
    folder.mkdir(parents=True, exist_ok=True)
    generator, index = torch.Generator().manual_seed(0), {}
    for file, weights in files.items():
        tensors = {}
        for name, shape in weights.items():
            tensors |= _random(name, shape, deviation, generator)
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    config.architectures = [type(model).__name__]
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _random(
    name: str, shape: torch.Size, deviation: float, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    if len(shape) < 3:
        # Large embeddings keep tokens apart through the random layers, so that routing varies.
        spread = (
            1.0 if name.endswith("sinks") else 500 * deviation if "embed" in name else deviation
        )
        values = torch.empty(shape, dtype=torch.bfloat16).normal_(0, spread, generator=generator)
        return {name: values + 1 if "norm" in name else values}
    experts, inputs, outputs = shape
    size = experts, outputs, inputs // 32
    words = torch.empty(*size, 2, dtype=torch.int64).random_(-(2**63), None, generator=generator)
    usual = 127 + round(math.log2(deviation / 3))  # Random codes have a deviation of about 3.
    scales = torch.randint(usual - 1, usual + 2, size, dtype=torch.uint8, generator=generator)
    return {f"{name}_blocks": words.view(torch.uint8), f"{name}_scales": scales}
