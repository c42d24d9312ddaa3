"""Hand a stock layer's convolution and scan to the `recur` argument of the model's forward.

transformers calls functions of the same names in every family. A layer keeps its own code, and
only has those names bound to others.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models.attention.interface import passed_on
from burnish.models.fused.kinds import stock_forward
from burnish.models.matmul import widened

NORM_EPSILON = 1e-6


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself. Its state is the last inputs."""

    x: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, width], with the token's own last.
    bias: Tensor | None
    silu: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.weight.shape[1] - 1, len(self.weight)

    @property
    def state_dtype(self) -> torch.dtype:
        return self.x.dtype


class Scan(NamedTuple):
    """Each head has a state S of [key dim, value dim], which a token updates and then reads:

        S = exp(decay) S
        S = S + beta key (value - S'key)'
        output = S'query

    That is the delta rule, which first scales keys to length 1, and queries to key dim^-1/2.
    Mamba2 does not scale them, and adds the value without the correction.
    """

    query: Tensor  # [tokens, key heads, key dim]. Consecutive heads share a key head.
    key: Tensor
    value: Tensor  # [tokens, heads, value dim]
    decay: Tensor  # [tokens, heads, 1], or for KDA [tokens, heads, key dim], in at least fp32.
    beta: Tensor  # [tokens, heads], in the same dtype.
    delta_rule: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    @property
    def state_dtype(self) -> torch.dtype:
        return self.decay.dtype


class Recurrence(Protocol):
    """Knows which token follows which. Each method returns the shape of its `x` or `value`."""

    def convolve(self, layer: nn.Module, inputs: Convolution) -> Tensor: ...

    def scan(self, layer: nn.Module, inputs: Scan) -> Tensor: ...


def is_recurrent(module: nn.Module) -> bool:
    """Say whether the module carries state along a sequence, and only in ways that are known."""
    called = stock_forward(module).__code__.co_names
    if "causal_conv1d_forward" not in called:
        return False
    # Mamba1 and the like have rates of decay too, but another scan.
    decays = any(name.endswith("A_log") for name, _ in module.named_parameters())
    return decays == any(name in called for name in _SCANS)


def recurrent_forward(module: nn.Module) -> Callable[..., Any] | None:
    if not is_recurrent(module):
        return None
    stock = stock_forward(module)
    names = stock.__globals__ | {name: partial(scan, module) for name, scan in _SCANS.items()}
    names["causal_conv1d_forward"] = _convolve
    names["mamba2_split_conv1d_scan_combined"] = _decline
    forward = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return MethodType(forward, module)


def _convolve(
    conv1d: Any,
    states: Tensor,
    *_: Any,
    recur: Recurrence | None = None,
    activation: str | None = None,
    **__: Any,
) -> Tensor:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"its convolutions end in {activation}")
    inputs = Convolution(states[0].T, conv1d.weight[:, 0], conv1d.bias, activation is not None)
    return passed_on(recur).convolve(conv1d, inputs).T[None]


def _delta_rule(
    layer: nn.Module,
    *states: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool,
    recur: Recurrence | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise NotImplementedError("its delta rule does not normalize the keys")
    query, key, value = (part[0] for part in states)
    decay = widened(g[0].reshape(*value.shape[:2], -1))
    inputs = Scan(query, key, value, decay, beta[0].to(decay.dtype), delta_rule=True)
    return passed_on(recur).scan(layer, inputs)[None], None


def _mamba2(
    layer: Any,
    _: Any,
    x: Tensor,
    key: Tensor,
    query: Tensor,
    step: Tensor,
    *__: Any,
    recur: Recurrence | None = None,
    **___: Any,
) -> Tensor:
    step = F.softplus(widened(step[0]) + layer.dt_bias).clamp(*layer.time_step_limit)
    decay = -widened(layer.A_log).exp() * step
    query, key = (part[0].unflatten(1, (layer.n_groups, -1)) for part in (query, key))
    value = x[0].unflatten(1, (layer.num_heads, -1))
    inputs = Scan(query, key, value, decay[..., None], step, delta_rule=False)
    output = passed_on(recur).scan(layer, inputs)
    return output.addcmul(value, layer.D[:, None].to(value.dtype)).flatten(1)[None]


def _decline(*_: Any, **__: Any) -> None:
    """Mamba2's kernel for a whole layer knows neither trees nor adapters."""


_SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
}
