"""Refuse a parallel layout that cannot train a model, without importing any strategy."""

from torch import nn

from burnish.config.parallel import ParallelConfig
from burnish.models import Hardware, ModelSpec
from burnish.models.fast_path import unsupported_reason
from burnish.models.recurrent.interface import is_recurrent
from burnish.models.shape import meta_model, trainable_meta_model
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
