"""Read a transformers config with the user's overrides, and derive the model's class and limits."""

import copy
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification

from burnish.models.files.location import Location
from burnish.models.vision.processor import needs_processor
from burnish.models.vision.tower import has_tower
from burnish.utils.errors import InputError, did_you_mean, first_line

_DROPOUT_KEY = re.compile(r"dropout|pdrop|layerdrop|jitter_noise")


def load_config(location: Location, overrides: Mapping[str, Any], trust_remote_code: bool) -> Any:
    config = AutoConfig.from_pretrained(
        location.name, trust_remote_code=trust_remote_code, **location.hub_kwargs
    )
    if not overrides:
        return config
    stored, _ = PreTrainedConfig.get_config_dict(location.name, **location.hub_kwargs)
    current, overrides = config.to_dict(), _with_current_rope_keys(overrides, config)
    for key in overrides:
        if key not in current and key not in config.attribute_map:
            raise InputError(
                f"model.config.{key}: {config.model_type} models have no such setting. "
                f"{did_you_mean(key, current)}"
            )
    changed = {
        config.attribute_map.get(key, key): _deep_merge(current.get(key), value)
        for key, value in overrides.items()
    }
    if "rope_parameters" in changed:
        stored.pop("rope_scaling", None)
    try:
        # From the stored keys, so that values derived from an overridden one are derived anew.
        result = type(config).from_dict(stored | changed, name_or_path=location.name)
    except Exception as error:  # Each config class validates in its own way.
        cause = " ".join(str(error).split()) or first_line(error)
        raise InputError(f"model.config: {cause}") from None
    for key, value in changed.items():
        if not isinstance(value, dict | list) and getattr(result, key) != value:
            raise InputError(
                f"model.config.{key}: the model's other settings make this "
                f"{getattr(result, key)!r}, so the override would have no effect."
            )
    return result


def _with_current_rope_keys(overrides: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Move `rope_theta` and `rope_scaling`, which config files use, into `rope_parameters`."""
    result = dict(overrides)
    if "rope_type" in (getattr(config, "rope_parameters", None) or {}):
        rope = result.pop("rope_parameters", None) or {}
        if "rope_scaling" in result:
            rope = (result.pop("rope_scaling") or {"rope_type": "default"}) | rope
        if "rope_theta" in result:
            rope = {"rope_theta": result.pop("rope_theta")} | rope
        if "type" in rope:
            rope = {"rope_type": rope["type"]} | rope
        if rope:
            result["rope_parameters"] = rope
    return result


def _deep_merge(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: _deep_merge(base.get(key), value) for key, value in override.items()}
    return override


def without_dropout(config: Any, overrides: Mapping[str, Any]) -> Any:
    """Return a copy with every dropout rate at zero, except those that the recipe sets."""
    config = copy.deepcopy(config)
    requested = {*overrides, *overrides.get("text_config", ()), *overrides.get("vision_config", ())}
    for part in (config, config.get_text_config(), getattr(config, "vision_config", None)):
        _zero_dropout(part, keep=requested | _kept_in_inference(config))
    return config


def disable_dropout(model: nn.Module) -> None:
    """Zero the dropout rates of a model that is already built, except those of its adapter."""
    keep = _kept_in_inference(model.config)
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        _zero_dropout(module, keep)
        _zero_dropout(getattr(module, "config", None), keep)


def _kept_in_inference(config: Any) -> set[str]:
    """Phi-MoE's jitter is also a threshold, on which its experts' weights always depend."""
    return {"router_jitter_noise"} if config.model_type == "phimoe" else set()


def _zero_dropout(owner: object, keep: Collection[str] = ()) -> None:
    for key, value in getattr(owner, "__dict__", {}).items():
        if _DROPOUT_KEY.search(key) and isinstance(value, float) and key not in keep:
            setattr(owner, key, 0.0)


def changes_outputs(config: Any, overrides: Mapping[str, Any]) -> bool:
    """Say whether the overrides that gave this config could change the model's outputs."""
    harmless = {"use_cache", "router_aux_loss_coef", "initializer_range"}
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "default":
        harmless.add("max_position_embeddings")
    harmless |= {*filter(_DROPOUT_KEY.search, overrides)} - _kept_in_inference(config)
    return not harmless.issuperset(overrides)


def largest_setting(config: Any, name: str) -> int | None:
    """Read a size that may differ between layers, as the width of Gemma 4's heads does."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    sizes = (getattr(layer, name, None) for layer in layers)
    return max((size for size in sizes if isinstance(size, int)), default=None)


def working_length(config: Any) -> int:
    """Return the context length, or a default for a model that has no limit."""
    return context_length(config) or 8192


def context_length(config: Any) -> int | None:
    """Return the longest sequence that the model is made for, or None if it has no limit."""
    config = config.get_text_config()
    length: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        original_length = rope.get("original_max_position_embeddings") or length
        return max(length, int(original_length * (rope.get("factor") or 1)))
    return length if length and length > 0 else None  # XLNet's is -1.


def freeze_rope(model: nn.Module, longest: int, device: torch.device) -> None:
    """Freeze length-dependent RoPE at the run's longest sequence.

    Left alone, its frequencies would follow whatever else happens to be in the batch.
    """
    probe, last = torch.zeros(1, device=device), torch.tensor([[longest - 1]], device=device)
    rotary: Any
    for rotary in model.modules():
        rope_types: Any = getattr(rotary, "rope_type", None)
        if rope_types in ("dynamic", "longrope"):
            rotary(probe, last)
            rotary.rope_type = "default"
        for layer_type, kind in rope_types.items() if isinstance(rope_types, dict) else ():
            if kind in ("dynamic", "longrope"):
                rotary(probe, last, layer_type)
                rope_types[layer_type] = "default"


def model_class(config: Any, value_head: bool) -> Any:
    """Return the transformers class that holds the model with the wanted head."""
    if not value_head:
        if has_tower(config):
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM
    classifiers = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if needs_processor(config) and type(config) not in classifiers:
        lm_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        return _with_score(lm_class)
    return transformers.AutoModelForSequenceClassification


@cache
def _with_score(lm_class: Any) -> Any:
    """Build a classifier as transformers does, since most vision-language families have none."""
    family = next(base for base in lm_class.__mro__ if base.__name__.endswith("PreTrainedModel"))

    def from_config(
        cls: Any, /, config: Any, trust_remote_code: bool = False, **options: Any
    ) -> Any:
        return cls._from_config(config, **options)

    name = f"{lm_class.__name__.partition('For')[0]}ForSequenceClassification"
    # Checkpoints may store the weights under older names, which are looked up by class.
    if renamings := conversion_mapping.get_checkpoint_conversion_mapping(lm_class.__name__):
        conversion_mapping.register_checkpoint_conversion_mapping(name, renamings)
    members = {"from_config": classmethod(from_config), "__module__": lm_class.__module__}
    return type(name, (GenericForSequenceClassification, family), members)


def experts_per_token(config: Any) -> int | None:
    names = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")
    return next(filter(None, (largest_setting(config, name) for name in names)), None)
