"""Load a model's weights and build a `Policy` on them."""

import re
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.config.schema import Precision
from burnish.models import nf4
from burnish.models.dropout import add_dropout
from burnish.models.eval_mode import keep_in_eval_mode
from burnish.models.fast_path import enable_fast_path
from burnish.models.files.fingerprints import check_unchanged
from burnish.models.files.location import Location, report_load_errors, stored_dtype
from burnish.models.files.master_weights import with_trained_rounding
from burnish.models.files.readers import stored_weights
from burnish.models.fp32_weights import compute_in_fp32, frozen_in_fp32, stays_in_fp32
from burnish.models.hardware import Hardware, choose_hardware
from burnish.models.hf_config import (
    context_length,
    disable_dropout,
    freeze_rope,
    without_dropout,
)
from burnish.models.lazy_load import converts_experts, load_lazily
from burnish.models.loaded import share_parameters
from burnish.models.lora.adapters import load_adapter, merge_adapter, new_adapter
from burnish.models.lora.files import read_adapter, set_adapter_weights
from burnish.models.lora.targets import expert_weights
from burnish.models.memory import MemoryEstimate
from burnish.models.moe.dispatch import patch_experts, unpack_nf4_experts
from burnish.models.moe.routing import Routers
from burnish.models.new_tokens import init_new_tokens, patch_trainable_tokens
from burnish.models.nf4_targets import unquantized_modules
from burnish.models.policy import Policy
from burnish.models.projections import patch_linears
from burnish.models.runtime import seeded, without_transformers_warnings
from burnish.models.shape import measure_shape, meta_model
from burnish.models.spec import ModelSpec
from burnish.models.vision.tower import frozen_parts, has_tower, paths_of, tower_parts
from burnish.utils.errors import InputError

_CPU = torch.device("cpu")
_SCORE = "score.weight"
_FROZEN_PRECISION: dict[torch.dtype, Precision] = {
    torch.bfloat16: "bf16-pure",
    torch.float16: "fp16",
}


def load_policy(
    source: ModelSpec, hardware: Hardware, longest: int, seed: int = 0, base: Any = None
) -> tuple[Policy, dict[str, Tensor]]:
    """Return the policy in the hardware's dtype, and any fp32 masters of its trainable weights.

    `longest` is the length of the longest sequence that it will see. `seed` initializes new
    weights. An adapter shares the weights of a `base` from `load_base`, if one is given.
    """
    loaded = source.loaded.take() if source.loaded else None
    policy = _build_policy(source, hardware, seed, hardware.master_dtype, loaded, base)
    masters = {
        name: parameter.detach().to(hardware.device, torch.float32, copy=True)
        for name, parameter in policy.named_parameters()
        if hardware.has_master_weights and parameter.requires_grad
    }
    _move_to_device(policy, longest, copy_frozen=base is None)
    add_dropout(policy, source.settings.dropout)
    return policy, masters


def load_base(source: ModelSpec, hardware: Hardware) -> Any:
    """Load a frozen, unpatched model on the device, whose weights several policies can share."""
    with report_load_errors(source.settings.name):
        model = _load_hf_model(source, hardware.dtype, hardware.device).requires_grad_(False)
    _move_parameters(model, hardware, copy_frozen=True)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(hardware.device)
    return model


def load_frozen_on(base: Any, source: ModelSpec, hardware: Hardware, longest: int) -> Policy:
    """Return a policy for inference on the weights of `load_base`, with any stored adapter."""
    with report_load_errors(source.settings.name):
        model = _with_adapter(_sharing_weights(base), source).requires_grad_(False)
    return _move_to_device(Policy(model, hardware, source.processor), longest, copy_frozen=False)


def load_mapped(source: ModelSpec, hardware: Hardware, seed: int, defers: bool = False) -> Policy:
    """Load a policy whose weights stay memory-mapped until the caller moves them to a device.

    transformers maps the files' tensors if it need not convert them. New tokens' rows are averages,
    though, which must not be rounded. With `defers`, experts that cannot be mapped are left unread,
    and the caller must get each weight with `take_values`.
    """
    stored = None if source.tokens.new else stored_dtype(source.base)
    return _build_policy(source, hardware, seed, stored or hardware.master_dtype, defers=defers)


def frozen_hardware(source: ModelSpec, device: str) -> Hardware:
    return choose_hardware(device, _FROZEN_PRECISION.get(source.trained_dtype, "fp32"))


def frozen_estimate(source: ModelSpec, hardware: Hardware) -> MemoryEstimate:
    return MemoryEstimate(measure_shape(source), hardware, source.settings.quantization)


def load_frozen(source: ModelSpec, device: str) -> Policy:
    """Load a policy for inference only, in the dtype that it was trained in."""
    hardware = frozen_hardware(source, device)
    with report_load_errors(source.settings.name):
        model = _load_with_adapter(source, hardware.dtype, hardware)
    policy = Policy(model.requires_grad_(False), hardware, source.processor)
    config = source.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    longest = rope.get("original_max_position_embeddings") or context_length(config) or 1
    return _move_to_device(policy, longest)


def load_fp32(source: ModelSpec) -> Any:
    """Load a transformers or PEFT model on the CPU in fp32. Packed experts stay packed."""
    with report_load_errors(source.settings.name):
        is_quantized = source.stored_format or source.settings.quantization == "nf4"
        dtype = source.trained_dtype if is_quantized else torch.float32
        model = _load_hf_model(source, dtype, _CPU)
        if source.settings.quantization == "nf4":
            nf4.unpack(model)
        if source.adapter:
            model = load_adapter(model, source.adapter, None)
    if source.settings.quantization != "none":
        patch_experts(model, choose_hardware("cpu", "fp32").matmul)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model.eval()


def to_stock_model(model: Any) -> Any:
    """Turn the result of `load_fp32` into a stock model, with any adapter merged in."""
    unpack_nf4_experts(model)
    return merge_adapter(model) if hasattr(model, "get_base_model") else model


@torch.no_grad()
def load_weights(policy: Policy, source: ModelSpec) -> None:
    """Overwrite a policy's trainable weights with those of one of its checkpoints."""
    if source.adapter:
        _, weights = read_adapter(source.adapter, policy.hf_model)
        set_adapter_weights(policy.model, weights, source.adapter)
        return
    trained = {name: p for name, p in policy.hf_model.named_parameters() if p.requires_grad}
    saved = _load_hf_model(source, next(iter(trained.values())).dtype, _CPU)
    for name, parameter in trained.items():
        parameter.copy_(saved.get_parameter(name))


def prepare_policy(policy: Policy, longest: int) -> None:
    """Enable the fast paths of a policy whose weights are on their device."""
    policy.eval()
    freeze_rope(policy, longest, policy.hardware.device)
    patch_trainable_tokens(policy, policy.hardware.device)
    patch_linears(policy, policy.hardware.matmul)
    if policy.hardware.dtype.itemsize < 4:
        compute_in_fp32(policy.hf_model)
    keep_in_eval_mode(policy)
    enable_fast_path(policy)


def _build_policy(
    source: ModelSpec,
    hardware: Hardware,
    seed: int,
    load_dtype: torch.dtype,
    loaded: Any = None,
    base: Any = None,
    defers: bool = False,
) -> Policy:
    """Build a policy from the spec's files, on the caller's `loaded` model, or on a `base`."""
    with report_load_errors(source.settings.name), seeded(seed, _CPU):
        if base is not None:
            model = _with_adapter(_sharing_weights(base), source)
        elif loaded is None:
            model = _load_with_adapter(source, load_dtype, hardware, defers)
        else:
            model = _adopt(loaded, source, load_dtype, hardware)
        hf_model = model.get_base_model() if source.settings.lora else model
        for part in frozen_parts(hf_model, source.freezes_tower):
            part.requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= name not in source.frozen
        policy = Policy(model, hardware, source.processor)
    policy.routers = Routers.of(policy.hf_model) if source.replays_routing else None
    return policy


def _move_to_device(policy: Policy, longest: int, copy_frozen: bool = True) -> Policy:
    hardware = policy.hardware
    patch_experts(policy, hardware.matmul)
    _move_parameters(policy.hf_model, hardware, copy_frozen)
    prepare_policy(policy.to(hardware.device), longest)
    return policy


def _move_parameters(hf_model: Any, hardware: Hardware, copy_frozen: bool) -> None:
    exact = frozen_in_fp32(hf_model)
    for parameter in hf_model.parameters():
        # Packed experts leave a parameter with no memory, which a conversion would give it.
        if nf4.is_packed(parameter) or (parameter.numel() and not all(parameter.stride())):
            continue
        dtype = torch.float32 if parameter in exact else hardware.dtype
        # Copy once: weights mapped from a file are aligned by chance, and BLAS rounds
        # differently for different alignments.
        copy = copy_frozen or parameter.requires_grad
        parameter.data = parameter.data.to(hardware.device, dtype, copy=copy)


def _sharing_weights(base: Any) -> Any:
    """Return a copy of the modules, whose parameters and buffers have the same memory."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in base.buffers()}
    for weight in base.parameters():
        shared[id(weight)] = weight if nf4.is_packed(weight) else nn.Parameter(weight.data, False)
    return deepcopy(base, shared)


def _adopt(model: Any, source: ModelSpec, load_dtype: torch.dtype, hardware: Hardware) -> Any:
    """Do to the caller's model what loading it from its files would, and return a copy to patch."""
    lora = source.settings.lora
    model.zero_grad()
    if lora:
        nf4.import_bitsandbytes()
    if not source.adapter:
        # On the CPU, so that new weights get the same random values as on the other ranks.
        for name, parameter in model.cpu().named_parameters():
            frozen_dtype = torch.float32 if stays_in_fp32(model, name) else hardware.dtype
            parameter.data = parameter.data.to(frozen_dtype if lora else load_dtype)
        init_new_tokens(model, source)
        model = new_adapter(model, source, lora) if lora else model
    model = share_parameters(model.to(hardware.device))
    if source.hf_attention:
        model.set_attn_implementation(source.hf_attention)
    if not source.settings.own_dropout:
        disable_dropout(model)
    return model


def _load_with_adapter(
    source: ModelSpec, load_dtype: torch.dtype, hardware: Hardware, defers: bool = False
) -> Any:
    """Start an adapter, continue one, or train all weights, with any adapter merged in."""
    if source.settings.lora is None:
        if source.adapter:
            return to_stock_model(load_fp32(source)).requires_grad_(True)
        return _load_hf_model(source, load_dtype, hardware.device, defers)
    return _with_adapter(_load_hf_model(source, hardware.dtype, hardware.device, defers), source)


def _with_adapter(model: Any, source: ModelSpec) -> Any:
    if (lora := source.settings.lora) is None:
        return model
    if source.adapter:
        return load_adapter(model, source.adapter, lora, source.freezes_tower)
    return new_adapter(model, source, lora)


def _load_hf_model(
    source: ModelSpec, dtype: torch.dtype, device: torch.device, defers: bool = False
) -> Any:
    """Load the base on the CPU, except that quantized weights go straight to the device."""
    settings, packed = source.settings, source.settings.quantization == "nf4"
    if settings.lora or source.adapter:
        nf4.import_bitsandbytes()
    config = (
        deepcopy(source.config)
        if settings.own_dropout
        else without_dropout(source.config, settings.config)
    )
    stored = (source.base.rounding or dtype) if packed else dtype
    meta = meta_model(source) if packed else None
    packs_experts = packed and source.nf4_experts and expert_weights(meta)
    # transformers draws random numbers for a new head, which one process's weights depend on.
    defers = (
        defers
        and not (packed or source.base.rounding or source.value_head)
        and converts_experts(source)
    )
    if source.stored_format or packs_experts or defers:
        model, missing = load_lazily(source, config, stored, device, defers)
    else:
        extra = (
            nf4.loading_kwargs(dtype, device, unquantized_modules(meta, source)) if packed else {}
        )
        # Missing weights are our error, and a new head is no news.
        with without_transformers_warnings():
            model, report = source.model_class.from_pretrained(
                source.base.name,
                config=config,
                dtype=stored,
                attn_implementation=source.hf_attention,
                # Otherwise, if `kernels` is installed, layers are swapped for code from the Hub.
                use_kernels=False,
                trust_remote_code=settings.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **extra,
                **source.base.hub_kwargs,
            )
        missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    _round_as_trained(model, source.base)
    if has_tower(config) and (source.adapter or not settings.lora):
        model.unloaded_weights = unloaded_weights(model, source)
    check_unchanged(source.base.stamps)
    if missing and source.tower_spec:
        missing -= _restore_tower(model, _load_hf_model(source.tower_spec, dtype, device))
    if source.value_head:
        _init_score(model, new=_SCORE in missing)
    if missing := missing - {_SCORE}:
        key = "model.config" if settings.config else "model.name"
        raise InputError(
            f"{key}: {len(missing)} weights that the config calls for, such as {min(missing)}, are "
            f"missing from {source.base.name} or have another shape there."
        )
    if packed:
        nf4.keep_trainable(model)
    init_new_tokens(model, source)
    return model


def _round_as_trained(model: Any, base: Location) -> None:
    """Master weights were all rounded. An adapter's base was not, where transformers keeps fp32."""
    if not base.rounding:
        return
    holds_masters = with_trained_rounding(replace(base, rounding=None)).rounding
    for name, parameter in model.named_parameters():
        # Packed experts leave a parameter with no memory, which a conversion would give it.
        is_packed = nf4.is_packed(parameter) or not all(parameter.stride())
        if not is_packed and (holds_masters or not stays_in_fp32(model, name)):
            parameter.data = parameter.data.to(base.rounding).to(parameter.dtype)


def unloaded_weights(model: Any, source: ModelSpec) -> dict[str, Tensor]:
    """Read what transformers passes over but servers use, such as Qwen3.5's draft head."""
    lists = (getattr(m, "_keys_to_ignore_on_load_unexpected", None) for m in model.modules())
    patterns = {pattern for keys in lists for pattern in keys or ()}
    readers, weights = stored_weights(source.base) if patterns else {}, {}
    for name in sorted(readers.keys() - model.state_dict().keys()):
        if any(re.search(pattern, name) for pattern in patterns):
            weight = readers[name]()
            weights[name] = weight.to(source.trained_dtype) if source.stored_format else weight
    return weights


def _restore_tower(model: Any, full_model: Any) -> set[str]:
    """Copy the tower from the full model, and return the names of the copied weights."""
    parts = tower_parts(model)
    for part, original in zip(parts, tower_parts(full_model), strict=True):
        part.load_state_dict(original.state_dict())
    model.unloaded_weights = full_model.unloaded_weights
    paths = paths_of(model, parts)
    return {f"{path}.{name}" for path in paths for name in model.get_submodule(path).state_dict()}


def _init_score(model: Any, new: bool) -> None:
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise InputError(
            f"model.name: {type(model).__name__} has a head that Burnish does not know."
        )
    if new:  # The weights are small, so that the first scores are all near zero.
        weight, width = model.score.weight, model.score.in_features
        weight.data = (torch.randn(1, width) / (width + 1)).to(weight.device)
