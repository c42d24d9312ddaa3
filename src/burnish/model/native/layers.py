"""RMS norms and SiLU-gated feed-forward blocks in one pass each, in place of several."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.native.library import ALIGNMENT, kernel

# By class, since a look-alike may compute something else. The number is added to the weight.
_NORMS = {
    **dict.fromkeys(("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"), 0),
    **dict.fromkeys(("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm"), 1),
}
_GATED = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")
_SUMMED_PARTS = 16


def fuse_layers(model: nn.Module, target: str) -> None:
    module: Any
    for module in model.modules():
        kind = type(module)
        if not kind.__module__.startswith("transformers.models."):
            continue
        if kind.__name__ in _NORMS and len(module.weight) % ALIGNMENT == 0:
            eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
            module.forward = partial(_norm, module, _NORMS[kind.__name__], eps, target)
        elif (
            kind.__name__ in _GATED
            and module.config.hidden_act == "silu"
            and module.intermediate_size % ALIGNMENT == 0
        ):
            module.forward = partial(_gated, module, target)


def _norm(module: Any, offset: int, eps: float, target: str, x: Tensor) -> Tensor:
    weight = module.weight
    if x.dtype != weight.dtype or x.shape[-1] != weight.shape[0]:
        return type(module).forward(module, x)
    norm = _RmsNorm.apply if torch.is_grad_enabled() else _RmsNorm.forward
    return norm(x.contiguous(), weight, offset, eps, target)


def _gated(module: Any, target: str, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    if torch.is_grad_enabled():
        return module.down_proj(_SiluGate.apply(gate.contiguous(), up.contiguous(), target))
    return module.down_proj(_SiluGate.forward(_in_rows(gate), _in_rows(up), target))


def _in_rows(x: Tensor) -> Tensor:
    """Evenly spaced rows, as the slices of a fused projection are."""
    return x if x.ndim == 3 and x.shape[0] == 1 and x.stride(2) == 1 else x.contiguous()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, offset: int, eps: float, target: str) -> Tensor:
        y, width = torch.empty_like(x), x.shape[-1]
        addresses = x.data_ptr(), weight.data_ptr(), y.data_ptr()
        kernel("rms_norm", x.dtype, target)(*addresses, x.numel() // width, width, offset, eps)
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, *ctx.constants = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (offset, eps, target) = ctx.saved_tensors, ctx.constants
        d_y, d_x, width = d_y.contiguous(), torch.empty_like(x), len(weight)
        parts = torch.zeros(_SUMMED_PARTS, width, dtype=torch.float32)
        addresses = (tensor.data_ptr() for tensor in (d_y, x, weight, d_x, parts))
        kernel("rms_norm_backward", x.dtype, target)(
            *addresses, _SUMMED_PARTS, x.numel() // width, width, offset, eps
        )
        return d_x, parts.sum(0), None, None, None


class _SiluGate(torch.autograd.Function):
    @staticmethod
    def forward(gate: Tensor, up: Tensor, target: str) -> Tensor:
        y, width = gate.new_empty(gate.shape), gate.shape[-1]
        addresses = gate.data_ptr(), up.data_ptr(), y.data_ptr()
        kernel("silu_gate", gate.dtype, target)(
            *addresses, y.numel() // width, width, gate.stride(-2), up.stride(-2)
        )
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        gate, up, ctx.target = inputs
        ctx.save_for_backward(gate, up)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_y, d_gate, d_up = d_y.contiguous(), torch.empty_like(gate), torch.empty_like(up)
        addresses = (tensor.data_ptr() for tensor in (d_y, gate, up, d_gate, d_up))
        kernel("silu_gate_backward", gate.dtype, ctx.target)(*addresses, gate.numel())
        return d_gate, d_up, None
