"""Write a policy as a folder that plain transformers, or PEFT, loads."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from burnish.model.policy import Policy
from burnish.model.source import BASE_FILE, ModelSource


def save_policy(policy: Policy, source: ModelSource, folder: Path) -> None:
    """The weights are written in the dtype that they have now."""
    source.tokenizer.save_pretrained(folder)
    if policy.model is policy.stock:
        _save_whole(policy.stock, policy.hardware.dtype, source, folder)
        return
    adapted: Any = policy.model
    adapted.active_peft_config.base_model_name_or_path = source.base.name
    adapted.active_peft_config.revision = source.base.commit
    adapted.save_pretrained(folder, save_embedding_layers=False)
    base = {"fingerprint": source.base.fingerprint(), "config": source.settings.config}
    (folder / BASE_FILE).write_text(json.dumps(base, indent=2) + "\n")
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card is an empty form.


def _save_whole(model: Any, dtype: torch.dtype, source: ModelSource, folder: Path) -> None:
    # transformers refuses to save some generation defaults that it loads without complaint.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    generation = copy.deepcopy(generation)
    generation.eos_token_id = sorted(source.stop_ids) or None
    generation.to_json_file(folder / "generation_config.json")
    # The live config has its dropout turned off; the saved one is the model's own.
    config = copy.deepcopy(source.config)
    # The policy is its masters rounded to this dtype. Unrounded they are another model, and after
    # many small updates a much worse one, so plain transformers must round them as it loads.
    config.dtype, config.architectures = dtype, [type(model).__name__]
    if hasattr(config, "tie_word_embeddings"):
        config.tie_word_embeddings = model.config.tie_word_embeddings
    config.save_pretrained(folder)
