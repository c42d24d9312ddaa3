"""Describe a model's architecture in the terms of llama.cpp, or say why that cannot be done."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
"""llama.cpp's name for each type of text model."""

_NO_ROTATION = 1e30
_YARN_KEYS = {"type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings"}


def unsupported(reason: str) -> InputError:
    return InputError(
        f"gguf: {reason}. Export it with --merge instead, and try llama.cpp's "
        "convert_hf_to_gguf.py on that folder."
    )


def architecture(config: Any) -> str:
    if config.model_type not in ARCHITECTURES:
        raise unsupported(
            f"this is a {config.model_type} model, and Burnish writes GGUF for Llama, Mistral, "
            "Qwen2, Qwen3, Qwen3.5, Gemma 3 and Gemma 4"
        )
    return ARCHITECTURES[config.model_type]


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def hyperparameters(config: Any) -> dict[str, Any]:
    """Return the file's settings, by their keys without the architecture's name."""
    arch = architecture(config)
    _check_layers(config, arch)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    settings |= _gemma4(config) if arch == "gemma4" else _uniform_layers(config, arch)
    if arch.startswith("gemma"):
        settings |= _gemma(config, arch)
    elif (window := getattr(config, "sliding_window", None)) and _has_sliding_layers(config):
        settings["context_length"] = min(window, config.max_position_embeddings)
        log.warning("llama.cpp has no sliding window here, so the context ends at %d.", window)
    if arch.startswith("qwen35"):
        settings |= _qwen35(config)
    if arch.endswith("moe") or getattr(config, "enable_moe_block", False):
        used = config.top_k_experts if arch == "gemma4" else config.num_experts_per_tok
        settings |= {
            "expert_count": config.num_experts,
            "expert_used_count": used,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
    if arch == "qwen35moe":
        settings["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    return settings | _rope(_global_rope(config), arch)


def rope_divisors(config: Any) -> Tensor | None:
    """Return what llama.cpp must divide the plain rotary frequencies by, if anything."""
    rope = _global_rope(config)
    if rope["rope_type"] == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]
        return rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    if architecture(config) != "gemma4":
        return None
    pairs = config.per_layer_config[config.layer_types.index("full_attention")].head_dim // 2
    share = rope.get("partial_rotary_factor", 1) if rope["rope_type"] == "proportional" else 1
    return torch.where(torch.arange(pairs) < int(pairs * share), 1.0, _NO_ROTATION)


def query_scale(config: Any) -> float:
    """Return Gemma 3's attention scale over llama.cpp's, which goes by the number of layers."""
    is_27b = config.num_hidden_layers == 62
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_dim(config)
    return (assumed / config.query_pre_attn_scalar) ** 0.5


def _check_layers(config: Any, arch: str) -> None:
    """Refuse the settings that llama.cpp has one fixed value for."""
    fixed: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu",),
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": (None, False, "vision"),
        "norm_topk_prob": (True,),
        "mlp_only_layers": (None, []),
        "decoder_sparse_step": (1,),
    }
    if arch.startswith("gemma"):
        fixed["hidden_activation"] = ("gelu_pytorch_tanh",)
        del fixed["hidden_act"]
    if arch not in ("llama", "qwen2"):
        fixed["attention_bias"] = (False,)
    for key, allowed in fixed.items():
        if (value := getattr(config, key, allowed[0])) not in allowed:
            raise unsupported(f"llama.cpp cannot run a {config.model_type} with {key}={value}")
    if arch.startswith("qwen35") and config.linear_key_head_dim != config.linear_value_head_dim:
        raise unsupported("llama.cpp needs recurrent keys and values of the same width")


def _has_sliding_layers(config: Any) -> bool:
    return "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])


def _uniform_layers(config: Any, arch: str) -> dict[str, Any]:
    width = config.moe_intermediate_size if arch == "qwen35moe" else config.intermediate_size
    rotated = int(head_dim(config) * _global_rope(config).get("partial_rotary_factor", 1))
    return {
        "feed_forward_length": width,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "rope.dimension_count": rotated if arch.startswith("qwen35") else head_dim(config),
    }


def _full_attention_period(config: Any) -> int:
    """Return n, where llama.cpp takes every nth layer to have full attention."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    period = [*is_full, True].index(True) + 1
    if is_full != [(layer + 1) % period == 0 for layer in range(len(is_full))]:
        raise unsupported("llama.cpp needs its layers of full attention at even intervals")
    return period


def _gemma(config: Any, arch: str) -> dict[str, Any]:
    local = config.rope_parameters["sliding_attention"]
    if local["rope_type"] != "default":
        raise unsupported("llama.cpp does not scale the positions of sliding layers")
    settings = {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(local["rope_theta"]),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
    if arch == "gemma3":
        settings["attention.sliding_window_pattern"] = _full_attention_period(config)
    return settings


def _gemma4(config: Any) -> dict[str, Any]:
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    first_shared = len(layers) - config.num_kv_shared_layers
    settings = {
        "feed_forward_length": [
            config.intermediate_size * (1 + (config.use_double_wide_mlp and 0 < first_shared <= n))
            for n in range(len(layers))
        ],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
    }
    for layer, slides in zip(layers, is_sliding, strict=True):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            settings[key + "_swa" * slides] = layer.head_dim
    return settings


def _qwen35(config: Any) -> dict[str, Any]:
    return {
        "full_attention_interval": _full_attention_period(config),
        "rope.dimension_sections": [*config.rope_parameters.get("mrope_section", [11, 11, 10]), 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _global_rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _rope(rope: dict[str, Any], arch: str) -> dict[str, Any]:
    kind = rope["rope_type"]
    settings: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind == "linear" or (kind == "yarn" and rope.keys() <= _YARN_KEYS | {"mrope_section"}):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind == "yarn":
            length = rope["original_max_position_embeddings"]
            settings["rope.scaling.original_context_length"] = length
    elif kind != "default" and (arch, kind) not in (
        ("llama", "llama3"),
        ("gemma4", "proportional"),
    ):
        raise unsupported(f"Burnish cannot describe its {kind} rotary positions to llama.cpp")
    return settings
