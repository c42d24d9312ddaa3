"""Refuse a parallel layout that cannot train a model, without importing any strategy."""

from torch import nn

from burnish.config.parallel import ParallelConfig
from burnish.models import Hardware, ModelSpec
from burnish.models.fast_path import unsupported_reason
from burnish.models.moe.dispatch import stacked_experts
from burnish.models.recurrent.interface import is_recurrent
from burnish.models.shape import meta_model, trainable_meta_model
from burnish.models.vision.tower import text_model
from burnish.utils.errors import InputError, require_extra


def check_layout(
    parallel: ParallelConfig,
    model: ModelSpec,
    hardware: Hardware,
    has_images: bool = False,
    elsewhere: bool = False,
) -> None:
    if parallel.processes > 1 and hardware.device.type == "mps":
        raise InputError("parallel.processes: there is only one mps device. Set it to 1.")
    if parallel.sequence > 1 and has_images:
        raise InputError(
            "parallel.sequence: the data has images, whose features cannot be cut at any token. "
            "Set it to 1."
        )
    if parallel.sequence > 1 and (reason := _why_whole(meta_model(model))):
        raise InputError(
            f"parallel.sequence: this model must read each sequence whole, since {reason}. "
            "Set it to 1."
        )
    if parallel.expert not in ("auto", 1):
        # An automatic sharding or group is not known yet, so the ranks check again as they load.
        is_open = parallel.shard == "auto" or (parallel.shard, parallel.group) == ("hybrid", "auto")
        shards = 1 if is_open else parallel.expert_shards(per_node=1)
        check_experts(meta_model(model), int(parallel.expert), shards)
    if not parallel.zero_stage:
        return
    quantization = model.settings.quantization
    if parallel.stage == 3 and model.settings.lora and quantization != "none":
        raise InputError(
            f"parallel.stage: ZeRO-3 cannot shard {quantization} weights, which are packed in "
            "blocks with their scales. Use stage 2, strategy fsdp, or model.quantization=none."
        )
    if parallel.changed("accumulate_dtype") and not hardware.precision.startswith("bf16"):
        raise InputError("parallel.accumulate_dtype: bf16 needs precision bf16 or bf16-pure.")
    if not elsewhere:
        require_extra("deepspeed", "deepspeed", "parallel.strategy")
    refuse_separate_experts(trainable_meta_model(model))


def check_experts(model: nn.Module, size: int, shards: int) -> None:
    if reason := why_experts_stay_whole(model, size, shards):
        raise InputError(f"parallel.expert: {reason}.")


def why_experts_stay_whole(model: nn.Module, size: int, shards: int = 1) -> str | None:
    """Say why `size` ranks cannot split the experts, with `shards` ranks sharding each part."""
    counts = {experts.num_experts for _, experts in stacked_experts(text_model(model))}
    if not counts:
        return "this model has no experts that use transformers' interface for them. Set it to 1"
    for count in sorted(counts):
        if count % size:
            return f"{size} does not divide the {count} experts of a layer. Choose a size that does"
        if count // size % shards:
            return (
                f"the {count // size} experts of a process cannot be sharded evenly over {shards} "
                f"processes. Set parallel.shard to none, or to hybrid with parallel.group={size}"
            )
    return None


def check_local_sampling(parallel: ParallelConfig, model: ModelSpec) -> None:
    if model.settings.lora and parallel.expert not in ("auto", 1):
        raise InputError(
            "parallel.expert: the local engine needs all experts on every process, so splitting "
            "frozen ones would only add a second copy. Set it to 1, or use engine.name=vllm."
        )


def _why_whole(model: nn.Module) -> str | None:
    has_state = any(map(is_recurrent, model.modules()))
    return "it has recurrent layers" if has_state else unsupported_reason(model)


def refuse_separate_experts(model: nn.Module) -> None:
    """ZeRO adds up the ranks' gradients by position, so one that a rank lacks shifts the rest."""
    for name, module in model.named_modules():
        listed = name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)
        if listed and any(p.requires_grad for p in module.parameters()):
            raise InputError(
                "parallel.strategy: this model has a module for each expert, and DeepSpeed would "
                "mix up their gradients. Use fsdp, or an adapter that leaves the experts out."
            )
