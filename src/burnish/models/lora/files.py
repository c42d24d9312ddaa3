"""Read a stored PEFT adapter, whichever program trained it: its weights, base and settings."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from burnish.config.model import LoraConfig, ModelConfig
from burnish.models.files.bases import find_kept
from burnish.models.files.fingerprints import check_unchanged
from burnish.models.files.location import BASE_FILE, MODEL_MARKERS, Location, locate
from burnish.models.files.master_weights import HALF_PRECISION, with_trained_rounding
from burnish.models.lora.targets import matches
from burnish.models.vision.tower import paths_of, text_to_multimodal_names, tower_parts
from burnish.utils.errors import InputError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WHOLE_EMBEDDING = re.compile(
    r"\.(embed_tokens|wte|word_embeddings|embed_in|embed_out|lm_head)"
    r"(\.(base_layer|original_module|modules_to_save|token_adapter))*\.(weight|bias)$"
)
_PEFT_NAMES = {
    "rank": "r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "bias": "bias",
    "rslora": "use_rslora",
    "dora": "use_dora",
}


def stored_vocab_size(adapter: Location) -> int | None:
    """Count the rows of the whole embedding that PEFT stores when the vocabulary was resized."""
    if path := adapter.file(ADAPTER_WEIGHTS):
        with safe_open(path, "pt") as file:
            rows = [file.get_slice(k).get_shape()[0] for k in filter(is_embedding, file.keys())]
    elif path := adapter.file("adapter_model.bin"):
        weights = torch.load(path, "cpu", weights_only=True, mmap=True)
        rows = [len(weight) for name, weight in weights.items() if is_embedding(name)]
    else:
        raise InputError(f"model.name: {adapter.name} lacks its weights file {ADAPTER_WEIGHTS}.")
    return max(rows, default=None)


def is_embedding(name: str) -> bool:
    return bool(_WHOLE_EMBEDDING.search(name))


def read_adapter(adapter: Location, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return its PEFT config and its trained weights, under the names that `model` has.

    An adapter of a multimodal model may have been trained on that family's text-only class.
    """
    from peft import PeftConfig, load_peft_weights

    config: Any = PeftConfig.from_pretrained(adapter.name, **adapter.hub_kwargs)
    config.inference_mode, config.base_model_name_or_path = False, None
    stored = load_peft_weights(adapter.name, "cpu", **adapter.hub_kwargs)
    # Of a whole embedding that it trains, PEFT stores a second copy, which it never reads.
    stored = {k: w for k, w in stored.items() if not (is_embedding(k) and ".modules_to_save." in k)}
    rename = text_to_multimodal_names(model)
    names = {key: key.removeprefix(_PREFIX) for key in stored}
    weights = {
        _PREFIX + rename(names[k]): w.to(adapter.rounding, copy=True) for k, w in stored.items()
    }
    check_unchanged(adapter.stamps)
    is_text_only = any(rename(name) != name for name in names.values())
    return _for_multimodal_model(config, model, rename) if is_text_only else config, weights


def adapts_tower(adapter: Location, model: Any) -> bool:
    towers = tuple(f"{_PREFIX}{path}." for path in paths_of(model, tower_parts(model)))
    return any(name.startswith(towers) for name in read_adapter(adapter, model)[1])


def set_adapter_weights(adapted: Any, weights: Mapping[str, Tensor], adapter: Location) -> None:
    """Load the weights, and refuse names that do not match, which PEFT would skip in silence."""
    from peft import set_peft_model_state_dict

    loaded: Any = set_peft_model_state_dict(adapted, dict(weights))
    if mismatched := [*loaded.unexpected_keys, *(k for k in loaded.missing_keys if ".lora_" in k)]:
        raise InputError(
            f"model.name: {adapter.name}: its weights do not match its adapter_config.json and its "
            f"base, starting with {mismatched[0]}. Restore its files."
        )


def _for_multimodal_model(config: Any, model: Any, rename: Callable[[str], str]) -> Any:
    changes: dict[str, Any] = {}
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        if isinstance(names := getattr(config, key), list | set):
            changes[key] = type(names)(map(rename, names))
    for key in ("trainable_token_indices", "rank_pattern", "alpha_pattern"):
        if isinstance(by_name := getattr(config, key), dict):
            changes[key] = {rename(name): value for name, value in by_name.items()}
    towers = paths_of(model, tower_parts(model))
    in_a_tower = "|".join(rf"{re.escape(path)}(\..*)?" for path in towers)
    return replace(config, **changes, exclude_modules=config.exclude_modules or in_a_tower or None)


def locate_base(adapter: Location, base: Location | None = None) -> tuple[Location, dict[str, Any]]:
    """Return an adapter's base, unless that is given, and the content of its `BASE_FILE`."""
    if not (trained_on := adapter.json(BASE_FILE)):
        return with_trained_rounding(base or _named_base(adapter)), {}
    base = base or _base_by_fingerprint(trained_on["fingerprint"], adapter)
    rounding = HALF_PRECISION.get(trained_on.get("rounding") or trained_on.get("dtype", ""))
    return replace(base, rounding=rounding), trained_on


def _base_settings(adapter: Location) -> dict[str, Any]:
    """Return the settings that name the base, looking through any folder of links to it."""
    stored, links = adapter.json(adapter.marker.name), adapter.json(BASE_FILE).get("links", {})
    return dict(links.get(stored.get("base_model_name_or_path"), stored))


def _named_base(adapter: Location) -> Location:
    stored, key = _base_settings(adapter), f"the base model of {adapter.name}"
    if not (name := stored.get("base_model_name_or_path")):
        raise InputError(
            f"model.name: the adapter {adapter.name} names no base model. Give its folder or Hub "
            "id as base_model_name_or_path, in adapter_config.json."
        )
    return locate(name, stored.get("revision"), MODEL_MARKERS[:1], key)


def _base_by_fingerprint(fingerprint: str, adapter: Location) -> Location:
    name = _base_settings(adapter).get("base_model_name_or_path")
    location = (name and find_kept(name, fingerprint)) or _named_base(adapter)
    if not location.matches(fingerprint):
        raise InputError(
            f"model.name: {location.name} has changed since the adapter {adapter.name} was trained "
            "on it. Restore it."
        )
    return location


def with_base_settings(settings: ModelConfig, trained_on: Mapping[str, Any]) -> ModelConfig:
    updates: dict[str, Any] = {"config": trained_on.get("config", {}) | settings.config}
    if settings.quantization == "auto" and trained_on.get("quantization"):
        updates["quantization"] = trained_on["quantization"]
    return settings.model_copy(update=updates)


def resolve_lora(lora: LoraConfig, stored: dict[str, Any], tokenizer: Any) -> LoraConfig:
    """Fill in the settings. A stored adapter brings its own, which the recipe may only repeat."""
    if not stored:
        return lora.model_copy(update={"alpha": lora.alpha or 2.0 * lora.rank})
    if stored.get("peft_type") != "LORA":
        raise InputError(f"model.name: this is a {stored.get('peft_type')} adapter, not LoRA.")
    saved = {name: stored.get(k, getattr(LoraConfig(), name)) for name, k in _PEFT_NAMES.items()}
    parameters = sorted(stored.get("target_parameters") or ())
    ranks = (parameters and stored.get("rank_pattern")) or {}
    saved["expert_rank"] = max(ranks.values(), default=lora.expert_rank and saved["rank"])
    tokens = tokenizer.convert_ids_to_tokens(sorted(trained_token_ids(stored)))
    has_tokens = lora.train_tokens == "auto" or {*lora.train_tokens} <= {*tokens}
    for name, value in (saved if has_tokens else saved | {"train_tokens": tokens}).items():
        if name in lora.model_fields_set and getattr(lora, name) not in (None, value):
            raise InputError(
                f"model.lora.{name}: the adapter that training continues has {value!r}. "
                "Remove the setting, or omit model.lora to merge the adapter and train all weights."
            )
    saved["target_parameters"] = parameters
    if lora.target_parameters != "auto" and not _same_weights(lora.target_parameters, parameters):
        raise InputError(
            "model.lora.target_parameters: the adapter that training continues has "
            f"{parameters}. Remove the setting."
        )
    if "target_modules" not in lora.model_fields_set:
        saved["target_modules"] = stored_targets(stored)
    return lora.model_copy(update=saved)


def _same_weights(targets: list[str], stored: list[str]) -> bool:
    """A multimodal model's adapter spells out the names that a recipe gives by their ends."""
    is_used = all(any(matches(name, [target]) for name in stored) for target in targets)
    return is_used and all(matches(name, targets) for name in stored)


def stored_targets(adapter: Mapping[str, Any]) -> list[str]:
    targets = adapter.get("target_modules") or []
    return [targets] if isinstance(targets, str) else sorted(targets)


def trained_token_ids(adapter: Mapping[str, Any]) -> set[int]:
    indices = adapter.get("trainable_token_indices") or []
    return set(chain(*indices.values()) if isinstance(indices, dict) else indices)
