"""Recognize the kinds of layer that can be fused, whatever their family.

transformers copies a layer's code from family to family. So a layer is known by the names that its
`forward` reads, since one that clamps or scales anything reads more, or else by what it does.
"""

import inspect
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models.matmul import widened

_GATED_MLP = ("down_proj", "act_fn", "gate_proj", "up_proj")


class NormForm(NamedTuple):
    offset: int  # An RMS norm adds this to its weight.
    eps: float
    gate: str | None = None  # It multiplies by a gate's SiLU "before" or "after" normalizing.


def stock_forward(module: nn.Module) -> Any:
    """Return its class's `forward`, without any decorators."""
    return inspect.unwrap(type(module).forward)


def names_read(module: nn.Module) -> tuple[str, ...]:
    """Return none for a module that is not transformers' own."""
    stock = stock_forward(module)
    return stock.__code__.co_names if stock.__module__.startswith("transformers.models.") else ()


def is_gated_mlp(module: Any) -> bool:
    return names_read(module) == _GATED_MLP and not _weight_names(module.act_fn)


def is_silu(activation: Callable[[Tensor], Tensor]) -> bool:
    x = torch.linspace(-12, 12, 49)
    return activation(x.clone()).allclose(F.silu(x))


def norm_form(module: Any, width: int | None = None) -> NormForm | None:
    """Recognize an RMS norm by what it does to a few rows in fp32."""
    name, weight = type(module).__name__, getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    is_named = name.endswith(("RMSNorm", "RMSNormGated")) and names_read(module)
    if not (is_named and eps and isinstance(weight, Tensor)):
        return None
    # FSDP's sharded weight has its whole shape, and ZeRO-3 keeps vectors whole while loading.
    if weight.shape != (width or len(weight),) or _weight_names(module) != ["weight"]:
        return None
    gain, *rows = torch.randn(5, len(weight), generator=torch.Generator().manual_seed(0))
    x = torch.stack([rows[0], rows[1] * eps**0.5])  # Epsilon matters in the second.
    inputs = (x, torch.stack(rows[2:])) if name.endswith("Gated") else (x,)
    expected = torch.func.functional_call(module, {"weight": gain}, inputs)
    for offset, gate in product((0, 1), ("before", "after") if inputs[1:] else (None,)):
        form = NormForm(offset, eps, gate)
        if norm(*inputs, gain, form=form)[0].allclose(expected, atol=1e-5):
            return form
    return None


def norm(*tensors: Tensor, form: NormForm) -> tuple[Tensor]:
    """Take the input, any gate, and the weight."""
    x, *gates, weight = map(widened, tensors)
    x = x * F.silu(gates[0]) if form.gate == "before" else x
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + form.eps) * (weight + form.offset)
    x = x * F.silu(gates[0]) if form.gate == "after" else x
    return (x.to(tensors[0].dtype),)


def _weight_names(module: nn.Module) -> list[str]:
    """Asking for the `state_dict` would make FSDP shard the weights that the probe is using."""
    return [name for name, _ in module.named_parameters()]
