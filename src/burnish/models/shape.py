"""Measure a model from its config alone, by building it on the meta device."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.config.model import LoraConfig
from burnish.models.fast_path import unsupported_reason
from burnish.models.hf_config import experts_per_token, largest_setting
from burnish.models.lora.targets import (
    adaptable_experts,
    expert_weights,
    matches,
    resolve_experts,
    target_modules,
    target_parameters,
)
from burnish.models.matmul import is_linear, weight_of
from burnish.models.moe.aux_loss import routers
from burnish.models.moe.routing import find_routers
from burnish.models.nf4_targets import Nf4Shape, measure_nf4
from burnish.models.recurrent.interface import is_recurrent
from burnish.models.recurrent.sizes import RecurrentSizes
from burnish.models.spec import ModelSpec, meta_model, new_meta_model
from burnish.models.tiling import tileable_blocks
from burnish.models.vision.tower import frozen_modules, frozen_parts, text_model, tower_parameters
from burnish.utils.errors import InputError

_AFTER_EXPERTS = re.compile("shared_(expert|mlp)|post_feedforward")


@dataclass(frozen=True)
class TowerShape:
    layers: int
    width: int
    inner: int
    patches_per_token: int  # This many of its positions become one of the text model's.
    frozen: bool


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes. The first twelve count parameters."""

    parameters: int
    trainable: int
    adapter: int  # This counts the low-rank factors. DoRA's magnitudes are too few to matter.
    linear: int  # This leaves out the head.
    experts: int
    expert_adapter: int  # This is the part of the adapter that is on the experts.
    outer: int  # These are in neither a layer nor a vision tower.
    in_tower: int
    matrices: int  # These are the trained ones of `hidden_matrices`.
    embeddings: int  # These are the trained ones of `embedding_tables`.
    largest: int  # This is the largest tensor that is not the experts'.
    expert_matrix: int  # This is one expert's larger matrix.
    head: int  # The head has this many outputs.
    layers: int
    width: int
    query_width: int
    key_width: int
    heads: int
    inner: int  # One token passes through this feed-forward width, summed over its experts.
    experts_per_token: int
    expert_count: int  # A layer with experts has this many.
    expert_layers: int
    has_more_after_experts: bool  # Its layers also have shared experts, or a norm of the output.
    gated: bool
    unpackable: str | None  # This says why it must run one sequence at a time.
    fusable: bool  # It packs, and has the RMS norms and gates that are fused.
    cached_width: int  # The sampler keeps this many keys' and values' numbers for a token.
    recurrent: RecurrentSizes
    other_norms: int  # A token has this many inputs to a layer's norms, besides the usual two.
    dropped: int  # And this many to a layer's adapters, if those have dropout.
    tileable: bool  # Its feed-forward blocks can run on some of the tokens at a time.
    stored_bytes: int  # Each weight takes this many in its files.
    stored_format: str | None  # Its files are quantized, so it is loaded one tensor at a time.
    nf4: Nf4Shape
    routing_bytes: int  # A sampled token's experts take this many, if they are replayed.
    tower: TowerShape | None = None


def trainable_meta_model(source: ModelSpec) -> Any:
    """Return the meta model, in which only an adapter's target layers require gradients."""
    model, lora = new_meta_model(source), source.settings.lora
    for layer in _adapted_layers(model.requires_grad_(False), source, lora) if lora else ():
        layer.requires_grad_(True)
    return model


def embedding_tables(model: nn.Module) -> set[Tensor]:
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}


def hidden_matrices(model: Any) -> set[Tensor]:
    """Return the weights of linear layers, their adapters and experts, without the head's."""
    head = model.get_output_embeddings() or model.score
    linear = {m.weight for m in model.modules() if is_linear(m)}
    return {*linear, *expert_weights(model).values()} - {*head.parameters()}


def measure_shape(source: ModelSpec) -> ModelShape:
    """Return the model's sizes, and refuse settings that name parts which it does not have."""
    settings, config = source.settings, source.config.get_text_config()
    model = meta_model(source)
    if settings.router_loss and not routers(model):
        raise InputError("model.router_loss: this model has no router that Burnish knows.")
    replayable = find_routers(model)
    if settings.router_replay is True and not replayable:
        raise InputError("model.router_replay: this model has no router that Burnish knows.")
    experts, head = list(expert_weights(model).values()), model.get_output_embeddings()
    total = sum(parameter.numel() for parameter in model.parameters())
    frozen = {p for name, p in model.named_parameters() if name in source.frozen}
    frozen.update(
        p for part in frozen_parts(model, source.freezes_tower) for p in part.parameters()
    )
    adapters = _adapter_sizes(model, source, settings.lora) if settings.lora else (0, 0)
    adapter, in_tower = sum(adapters), sum(p.numel() for p in tower_parameters(model))
    blocks = [m for m in text_model(model).modules() if isinstance(m, GradientCheckpointingLayer)]
    in_layers = sum(p.numel() for p in nn.ModuleList(blocks).parameters())
    width = model.get_input_embeddings().weight.shape[1]
    heads = largest_setting(config, "num_attention_heads") or 1
    head_dim = largest_setting(config, "head_dim") or width // heads
    routed = (experts_per_token(config) or 1) if experts else 0
    inner = largest_setting(config, "intermediate_size")
    layers = getattr(config, "num_hidden_layers", 1)
    key_width = (largest_setting(config, "num_key_value_heads") or heads) * head_dim
    gated = any(name.endswith("gate_proj") for name, _ in model.named_modules())
    norms = [
        n for n, m in text_model(model).named_modules() if type(m).__name__.endswith("RMSNorm")
    ]
    by_head = {"q_norm": heads * head_dim, "k_norm": key_width, "v_norm": key_width}
    normed = sum(by_head.get(name.rpartition(".")[2], width) for name in norms)
    lora, (unpackable, recurrent) = settings.lora, _measure_recurrent(model, width)
    with_dropout = _adapted_layers(model, source, lora) if lora and lora.dropout else ()
    replays = source.replays_routing and not unpackable
    may_be_nf4 = "nf4" in (settings.quantization, source.packing)
    return ModelShape(
        parameters=total,
        trainable=adapter or total - sum(parameter.numel() for parameter in frozen),
        adapter=adapter,
        linear=sum(m.weight.numel() for m in model.modules() if is_linear(m) and m is not head),
        experts=sum(weight.numel() for weight in experts),
        expert_adapter=adapters[1],
        outer=total - in_tower - in_layers,
        in_tower=in_tower,
        matrices=adapter or sum(p.numel() for p in hidden_matrices(model) - frozen),
        embeddings=0 if adapter else sum(p.numel() for p in embedding_tables(model) - frozen),
        largest=max(p.numel() for p in model.parameters() if p.ndim < 3),
        head=1 if source.value_head else source.vocabulary,
        layers=layers,
        width=width,
        query_width=heads * head_dim,
        key_width=key_width,
        heads=heads,
        inner=routed * experts[1][0].numel() // width if experts else inner or 4 * width,
        experts_per_token=routed,
        expert_count=len(experts[0]) if experts else 0,
        expert_layers=len(experts) // 2,
        has_more_after_experts=any(map(_AFTER_EXPERTS.search, dict(model.named_modules()))),
        expert_matrix=experts[0][0].numel() if experts else 0,
        gated=gated,
        unpackable=unpackable,
        fusable=gated and bool(norms) and not unpackable,
        cached_width=_cached_width(
            text_model(model), bool(lora and lora.dora), 2 * key_width * layers
        ),
        recurrent=recurrent,
        other_norms=max(0, (normed - width) // layers - 2 * width),
        dropped=sum(weight_of(m).shape[1] for m in with_dropout if is_linear(m)) // layers,
        tileable=bool(tileable_blocks(text_model(model))),
        stored_bytes=(source.config.dtype or torch.float32).itemsize,
        stored_format=source.stored_format,
        nf4=measure_nf4(model, source) if may_be_nf4 else Nf4Shape(0, 0, 0),
        routing_bytes=replayable[1].token_bytes if replayable and replays else 0,
        tower=_measure_tower(source) if source.expects_images else None,
    )


def _measure_recurrent(model: Any, width: int) -> tuple[str | None, RecurrentSizes]:
    """Return any reason that the model cannot pack, and else its recurrent layers' sizes."""
    if reason := unsupported_reason(model):
        return reason, RecurrentSizes()
    try:
        return None, RecurrentSizes.of(text_model(model), width)
    except NotImplementedError as error:
        return str(error), RecurrentSizes()


def _cached_width(text: nn.Module, dora: bool, usual: int) -> int:
    """Layers may differ in their heads, share another's keys, keep a latent, or have none."""
    modules: list[Any] = [module for module in text.modules() if not is_recurrent(module)]
    keys = [
        2 * m.k_proj.out_features
        for m in modules
        if isinstance(getattr(m, "k_proj", None), nn.Linear)
    ]
    for layer in (module for module in modules if hasattr(module, "expand_kv")):
        expanded = layer.kv_b_proj.out_features + layer.num_heads * layer.qk_rope_head_dim
        keys.append(expanded if dora else layer.kv_b_proj.in_features + layer.qk_rope_head_dim)
    return sum(keys) if keys or any(map(is_recurrent, text.modules())) else usual


def _measure_tower(source: ModelSpec) -> TowerShape:
    def size(*names: str, default: int = 1) -> int:
        found = (getattr(part, name, None) for name in names for part in (vision, source.config))
        return next(filter(None, found), default)

    vision = source.config.vision_config
    width = size("embed_dim", "hidden_size")
    merged = size("spatial_merge_size", "scale_factor", "pooling_kernel_size")
    pooled = size("mm_tokens_per_image", default=0)  # Gemma 3 pools each image to this many tokens.
    patches = pooled and (size("image_size") // size("patch_size")) ** 2
    return TowerShape(
        layers=size("depth", "num_hidden_layers"),
        width=width,
        inner=size("intermediate_size", default=4 * width),
        patches_per_token=(patches // pooled if pooled else merged**2),
        frozen=source.freezes_tower,
    )


def _adapter_sizes(model: Any, source: ModelSpec, lora: LoraConfig) -> tuple[int, int]:
    """Return the adapter's parameters on layers, and on experts."""
    sides = sum(sum(layer.weight.shape) for layer in _adapted_layers(model, source, lora))
    parameters = [*lora.target_parameters] if source.adapter else target_parameters(model, lora)
    stacks = (w for name, w in adaptable_experts(model).items() if matches(name, parameters))
    expert_rank = resolve_experts(model, lora).expert_rank or lora.rank
    on_experts = expert_rank * sum(len(w) * sum(w.shape[1:]) for w in stacks)
    return max(lora.rank * sides, 1 - on_experts), on_experts


def _adapted_layers(model: Any, source: ModelSpec, lora: LoraConfig) -> list[Any]:
    # A stored adapter may name its layers by a pattern, and is not the recipe's to correct.
    frozen, modules = source.freezes_tower, lora.target_modules
    if not source.adapter:
        modules = target_modules(model, lora, frozen, source.unserved)
    untrained = frozen_modules(model, frozen)

    def is_target(name: str) -> bool:
        by_pattern = source.adapter and any(re.fullmatch(target, name) for target in modules)
        return matches(name, modules) or bool(by_pattern)

    layers = (m for name, m in model.named_modules() if is_target(name) and m not in untrained)
    return [m for m in layers if is_linear(m) or isinstance(m, nn.Embedding)]
