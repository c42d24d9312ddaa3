"""Load a model's weights and make a policy of it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from burnish.errors import InputError
from burnish.model.adapters import adapt
from burnish.model.configuring import fix_rope, without_noise
from burnish.model.hardware import Hardware
from burnish.model.linear import route_linears
from burnish.model.policy import Policy
from burnish.model.probing import enable_shortcuts
from burnish.model.process import seeded
from burnish.model.source import ModelSource, reading_model


def load_policy(
    source: ModelSource, hardware: Hardware, longest: int, seed: int = 0
) -> tuple[Policy, dict[str, Tensor]]:
    """The policy in the hardware's dtype, and the fp32 masters of its trainable weights, if any.

    `longest` is the longest sequence that it will meet; `seed` initialises a new adapter.
    """
    keeps_masters = hardware.precision in ("bf16", "fp16")
    trains_base = source.settings.lora is None
    wide = trains_base and (keeps_masters or source.adapter is not None)
    with reading_model(source.settings.name), seeded(seed, torch.device("cpu")):
        model = adapt(_load_stock(source, torch.float32 if wide else hardware.dtype), source)
    policy = Policy(model, hardware)
    masters = {}
    for name, parameter in policy.named_parameters():
        if keeps_masters and parameter.requires_grad:
            masters[name] = parameter.detach().to(hardware.device, torch.float32, copy=True)
        # Always a copy: weights mapped from a file are aligned by chance, and BLAS rounds
        # differently for different alignments.
        parameter.data = parameter.data.to(hardware.device, hardware.dtype, copy=True)
    prepare(policy.to(hardware.device), longest)
    return policy, masters


def prepare(policy: Policy, longest: int) -> None:
    """Put a policy whose weights are in place onto the tuned path."""
    policy.eval()
    fix_rope(policy, longest, policy.hardware.device)
    if policy.hardware.device.type == "cpu":
        route_linears(policy, policy.hardware.products)
    enable_shortcuts(policy)


def _load_stock(source: ModelSource, dtype: torch.dtype) -> Any:
    settings = source.settings
    config = without_noise(source.config, settings.config)
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        source.base.name,
        config=config,
        dtype=dtype,
        attn_implementation="eager" if capped else None,  # SDPA would ignore the cap.
        # Otherwise, if `kernels` is installed, layers are swapped for code fetched from the Hub.
        use_kernels=False,
        trust_remote_code=settings.trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **source.base.arguments,
    )
    model, report = loaded
    absent = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if absent:
        key = "model.config" if settings.config else "model.name"
        raise InputError(
            f"{key}: {len(absent)} weights that the config calls for, such as {absent[0]}, are "
            f"missing from {source.base.name} or have another shape there."
        )
    return model
