"""Models with random weights, built on first use."""

from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "build" / "random-models"
QWEN3_5_135M: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
"""Qwen3.5-0.8B at half its width. Three layers of four are gated DeltaNet, with heads of 128."""
_WIDE = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_SHAPES = {
    "hybrid": QWEN3_5_135M,
    # Attention in every layer, and a feed-forward block that makes up the difference in weights.
    "dense": {name: size for name, size in QWEN3_5_135M.items() if "linear" not in name}
    | {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"intermediate_size": 2352},
    "dense-400m": _WIDE
    | {"model_type": "qwen3", "num_hidden_layers": 24, "intermediate_size": 3072},
    "moe-400m": _WIDE
    | {"model_type": "qwen3_moe", "num_hidden_layers": 11, "moe_intermediate_size": 256}
    | {"num_experts": 32, "num_experts_per_tok": 4},
}


def write_if_missing(model: str, tokenizer_of: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder = Path(model)
    if folder.parent != FOLDER or (folder / "tokenizer.json").exists():
        return
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    config = AutoConfig.for_model(**_SHAPES[folder.name], eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
