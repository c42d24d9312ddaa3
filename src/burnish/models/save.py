"""Write a model as a folder that plain transformers, or PEFT, loads."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import xxhash
from safetensors.torch import load, save_file
from transformers import GenerationConfig, modeling_utils

from burnish.models.files.location import BASE_FILE
from burnish.models.hf_config import changes_outputs, load_config
from burnish.models.lora.files import ADAPTER_WEIGHTS
from burnish.models.policy import Policy
from burnish.models.spec import ModelSpec
from burnish.models.vision.tower import has_tower
from burnish.utils.cache import cache_root


def save_policy_metadata(policy: Policy, source: ModelSpec, folder: Path) -> None:
    """Save all of the adapter, or else of the full model, except what `SavedWeights` writes."""
    dtype = policy.hardware.dtype
    if policy.model is policy.hf_model:
        write_model(policy.hf_model, folder, weights=False)
        save_metadata(policy.hf_model, dtype, source, folder)
        return
    base: dict[str, Any] = {
        "fingerprint": source.base.fingerprint(),
        "config": source.settings.config,
        "dtype": _dtype_name(dtype),
        "rounding": source.base.rounding and _dtype_name(source.base.rounding),
        "quantization": "nf4" if source.settings.quantization == "nf4" else None,
    }
    base |= {"nf4_experts": source.nf4_experts} if base["quantization"] else {}
    save_adapter(policy.model, source, folder, base, weights=False)


def save_adapter(
    adapted: Any,
    source: ModelSpec,
    folder: Path,
    trained_on: Mapping[str, Any],
    weights: bool = True,
) -> None:
    """Save an adapter, with `trained_on` in `BASE_FILE` unless it is empty."""
    config = adapted.active_peft_config
    config.base_model_name_or_path, config.revision = source.base.name, source.base.commit
    trained_on = {key: value for key, value in trained_on.items() if key != "links"}
    if configured := _configured_base(source):
        config.base_model_name_or_path, config.revision = str(configured), None
        original = {"base_model_name_or_path": source.base.name, "revision": source.base.commit}
        trained_on["links"] = {str(configured): original}
    if has_tower(source.config):
        # PEFT has no task for multimodal models. Without one, it records their class.
        config.task_type = "SEQ_CLS" if source.value_head else None
        # Short names would also fit a text-only class, in which PEFT would load no weights.
        if not isinstance(config.target_modules, str):
            config.target_modules = {*adapted.targeted_module_names}
        config.target_parameters = sorted(adapted.targeted_parameter_names) or None
    write_model(adapted, folder, weights)
    _save_tokenizer(adapted.get_base_model(), source, folder)
    if trained_on:
        (folder / BASE_FILE).write_text(json.dumps(trained_on, indent=2) + "\n")


def save_masters_config(policy: Policy, folder: Path) -> None:
    """Write no more than it takes to load the master weights that will be put in the folder."""
    write_model(policy.model, folder, weights=False)
    if policy.model is policy.hf_model:
        config: Any = copy.deepcopy(policy.hf_model.config)
        config.dtype = policy.hardware.master_dtype
        config.save_pretrained(folder)


def save_metadata(model: Any, dtype: torch.dtype, source: ModelSpec, folder: Path) -> None:
    """Save everything of a full model except its weights."""
    _save_tokenizer(model, source, folder)
    # The live config has its dropout turned off; the saved one is the model's own.
    config = copy.deepcopy(source.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    config.get_text_config().vocab_size = source.vocabulary
    if hasattr(config, "tie_word_embeddings"):
        config.tie_word_embeddings = model.config.tie_word_embeddings
    if quantization := getattr(model.config, "quantization_config", None):
        config.quantization_config = quantization
    config.save_pretrained(folder)


def write_model(model: Any, folder: Path, weights: bool = True) -> None:
    if hasattr(model, "get_base_model"):
        # PEFT writes its config only along with weights, and looks some of them up by name.
        empty = None if weights else {key: torch.empty(0) for key in model.state_dict()}
        model.save_pretrained(folder, save_embedding_layers=False, state_dict=empty)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card is an empty form.
        path = folder / ADAPTER_WEIGHTS
        if not weights:
            path.unlink()
        elif embeddings := getattr(model, "stored_embeddings", None):
            save_file(embeddings | load(path.read_bytes()), path, {"format": "pt"})
        return
    # transformers refuses to save some generation defaults that it loads without complaint.
    generation = getattr(model, "generation_config", None)
    model.generation_config = GenerationConfig()
    try:
        state_dict = model.state_dict() | getattr(model, "unloaded_weights", {}) if weights else {}
        # To unwrap a model, which ours never need, it would import DeepSpeed if that is installed.
        # That takes seconds, writes to standard output, and fixes DeepSpeed's accelerator.
        with patch.object(modeling_utils, "unwrap_model", lambda model, *_: model):
            model.save_pretrained(folder, state_dict=state_dict)
    finally:
        model.generation_config = generation
    (generation or GenerationConfig()).to_json_file(folder / "generation_config.json")


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _save_tokenizer(model: Any, source: ModelSpec, folder: Path) -> None:
    """Save the tokenizer with its template, any processor, and the stop ids."""
    source.tokens.save(folder)
    for name, content in source.tokens.processor_files.items():
        (folder / name).write_bytes(content)
    if source.processor and source.expects_images:
        source.processor.save(folder)
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    generation.eos_token_id = sorted(source.tokens.stop_ids) or None
    generation.to_json_file(folder / "generation_config.json")


def _configured_base(source: ModelSpec) -> Path | None:
    """Return a folder with the overridden config and links to the base's other files.

    PEFT builds a base from its stored config. No folder is needed if the overrides change no
    output.
    """
    base, settings = source.base, source.settings
    if not changes_outputs(source.config, settings.config):
        return None
    key = ascii([base.name, base.fingerprint(), settings.config])
    folder = cache_root().absolute() / "configured" / xxhash.xxh3_64_hexdigest(key.encode())
    # Burnish never reads it, so a failure here must not cost the trained weights.
    with suppress(OSError):
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
                draft = Path(scratch, folder.name)
                config = load_config(base, settings.config, settings.trust_remote_code)
                config.save_pretrained(draft)
                for file in base.marker.parent.iterdir():
                    if not (draft / file.name).exists():
                        (draft / file.name).symlink_to(file)
                draft.rename(folder)
    return folder
