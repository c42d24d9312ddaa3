"""Build a tiny random model of any causal family, by shrinking its default config."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers

from burnish.models.hf_config import model_class
from burnish.models.save import write_model
from tests.helpers import tiny

_MOST_WEIGHTS = 30_000_000

# Windows, chunks and the budgets of sparse attention are shorter than the rows, so that they bind.
_NAMES_BY_SIZE = {
    1: """first_k_dense_replace n_group topk_group num_expert_group depth num_blocks
        num_global_layers conf_num_hidden_layers indexer_kv_heads encoder_layers
        num_encoder_layers""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads n_groups
        num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num o_groups
        max_window_layers num_kv_shared_layers patch_size indexer_compress_ratio
        index_topk_blocks heads_per_ngram split_ngram_parts layer_group_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads n_mamba_heads num_query_groups conf_num_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts num_position_embeddings
        index_block_size num_hidden_layers n_layer n_layers num_layers decoder_layers
        num_decoder_layers""",
    6: "sliding_window sliding_window_size attention_window_size attention_chunk_size window_size",
    8: """chunk_size mamba_chunk_size mamba_d_state ssm_state_size state_size mamba_dt_rank
        time_step_rank qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk indexer_budget
        hc_lowrank laurel_rank adapter_rank loop_gate_rank hidden_size_per_layer_input
        local_attention""",
    16: """head_dim d_head dim_head d_kv kv_channels attention_head_size swa_head_dim v_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim index_head_dim
        indexer_head_dim index_n_heads index_num_heads indexer_n_heads
        query_pre_attn_scalar router_hidden_size""",
    32: """kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size image_size global_head_dim""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        output_embedding_size word_embed_proj_dim lru_width ple_embed_dim out_hidden_size
        output_channels projector_input_dim projector_output_dim vision_output_dim
        hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size
        pronunciation_embed_dim shape_embed_dim ngram_vocab_size_base""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        first_dense_intermediate_size mlp_only_intermediate_size decoder_ffn_dim encoder_ffn_dim
        d_ff d_inner dff dim_ff feed_forward_size mlp_dim""",
    len(tiny.VOCABULARY): """vocab_size vocab_size_per_layer_input decoder_vocab_size
        unpadded_vocab_size""",
    128: "max_position_embeddings n_positions original_max_position_embeddings",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_LAYERS = _SIZES["num_hidden_layers"]
_SETTINGS = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
    "decoder_start_token_id": 1,
    "is_decoder": True,
    "initializer_range": 0.1,
    "init_std": 0.1,
}

# What the tables above cannot know: sizes that depend on each other, and defaults that are unset.
_ASSISTANT = {
    "backbone_hidden_size": 64,
    "text_config": {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "num_hidden_layers": _LAYERS,
        "num_kv_shared_layers": _LAYERS,
    },
}
_DOTS3 = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 8}
_PADDED = {"vocab_size": len(tiny.VOCABULARY) + 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OVERRIDES: dict[str, dict[str, Any]] = {
    "axk2": {"topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "head_dim": 16,
        "sliding_window": 6,
        "per_layer_config": {1: _DOTS3, 3: _DOTS3},
    },
    "emu3": {"vocabulary_map": {"<image>": 3}, "vq_config": {"base_channels": 32}},
    "falcon_h1": {"lm_head_multiplier": 0.5},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "gpt_neo": {"attention_types": [[["global", "local"], _LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "inkling_text": _PADDED,
    "inkling2_text": _PADDED,
    "inkling2_loop_text": _PADDED
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
    | {"initializer_range": 0.03},  # Its loop would magnify bf16's rounding of larger weights.
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"expand": 1},
    "minicpm3": {"dim_model_base": 8, "scale_emb": 2},
    "phimoe": {"router_jitter_noise": 0.1},
    "recurrent_gemma": {"logits_soft_cap": 2.0},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_embds_dim": [32, 32],
        "axial_pos_shape": [8, 16],
    },
    "xlm": {"causal": True},
    "xlstm": {"output_logit_soft_cap": 2.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
_NEVER_UNSET = {
    *("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_group"),
    *(name for name in _SIZES if name.startswith("indexer_")),
}

# transformers cannot build these from their configs: the first needs timm, and the others write
# audio. They are saved without weights, which Burnish must refuse before it looks for those.
_CONFIG_ONLY = ("gemma3n", "musicgen", "musicgen_melody")


def save_model(family: str, folder: Path) -> None:
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**_settings(config_class))
    if family in _CONFIG_ONLY:
        config.save_pretrained(folder)
        return
    auto_class = model_class(config, value_head=False)
    with torch.device("meta"):
        if (size := auto_class.from_config(copy.deepcopy(config)).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # Weights that start at 0 or 1 would hide a fault in their use.
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.1 * torch.randn_like(parameter)
    write_model(model, folder)


def _settings(config_class: Any) -> dict[str, Any]:
    overrides = copy.deepcopy(_OVERRIDES.get(config_class.model_type, {}))
    default = config_class(**copy.deepcopy(overrides) if overrides == _ASSISTANT else {})
    stored, fields = default.to_dict(), {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for name, value in _SETTINGS.items() if name in fields}
    sized = (name for name in fields & _SIZES.keys() if stored.get(name) or name in _NEVER_UNSET)
    settings |= {name: _SIZES[name] for name in sized}
    if "kv_lora_rank" in settings:  # Latent attention has a key for every head.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    # Some configs take these two under other names.
    settings |= {n: _SIZES[n] for n in ("num_local_experts", "n_routed_experts") if stored.get(n)}
    for name in ("layer_types", "mlp_layer_types", "layers_block_type"):
        if name in fields and (kinds := list(dict.fromkeys(stored.get(name) or ()))):
            settings[name] = (kinds * _LAYERS)[:_LAYERS]
    for name in config_class.sub_configs:
        if part := getattr(default, name, None):
            settings[name] = _settings(type(part))
            settings[name] |= {"model_type": part.model_type} if part.model_type else {}
            settings[name] |= overrides.pop(name, {})
    return settings | overrides
