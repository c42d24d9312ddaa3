"""Prepare linear layers for sampling: fuse those that share an input, and prepack the weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models import Policy
from burnish.models.cpu_kernels.decode import SkinnyGemm, skinny_gemm_target
from burnish.models.fp32_weights import computes_in_fp32
from burnish.models.matmul import Matmul, is_linear, weight_of
from burnish.models.vision.tower import tower_modules

_ATTENTION_INPUTS, _MLP_INPUTS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")

Copies = dict[nn.Module, tuple[Tensor, Tensor | None]]
"""This holds each group's concatenated weight and bias, by its first layer."""


class _FusedLinear:
    """Layers that share an input. The first to be called computes all their outputs."""

    def __init__(self, layers: Sequence[Any], multiply: Callable[[Tensor], Tensor]) -> None:
        self._multiply = multiply
        self._sizes = [len(weight_of(layer)) for layer in layers]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._input = x
            self._outputs = dict(enumerate(self._multiply(x).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output


def _concatenated_linear(
    layers: Sequence[Any], matmul: Matmul, is_invariant: Callable[[], bool]
) -> Callable[[Tensor], Tensor]:
    weights, biases = [weight_of(layer) for layer in layers], [layer.bias for layer in layers]
    target = skinny_gemm_target(matmul, weights[0].dtype)
    if target and SkinnyGemm.supports(weights):
        skinny = SkinnyGemm(weights, biases, target)

        def multiply(x: Tensor) -> Tensor:
            if skinny.fits(x) or is_invariant():
                return skinny(x)
            outputs = [matmul.linear(x, *pair) for pair in zip(weights, biases, strict=True)]
            return torch.cat(outputs, dim=-1)

        return multiply

    bias = None if biases[0] is None else torch.cat(biases)
    prepared = matmul.prepared(torch.cat(weights) if weights[1:] else weights[0], bias)
    if not target:
        return prepared
    padded = cache(partial(SkinnyGemm.padded, weights, biases, target))
    return lambda x: (padded() if is_invariant() else prepared)(x)


def _refreshed_linear(layers: Sequence[Any], copies: Copies) -> Callable[[Tensor], Tensor]:
    weight, bias = copies.get(layers[0], (None, None))
    weight = torch.cat([*map(weight_of, layers)], out=weight)
    if layers[0].bias is not None:
        bias = torch.cat([layer.bias for layer in layers], out=bias)
    copies[layers[0]] = weight, bias
    return partial(F.linear, weight=weight, bias=bias)


@torch.no_grad()
def fused_projections(
    policy: Policy, copies: Copies | None, is_invariant: Callable[[], bool]
) -> AbstractContextManager[None]:
    """Patch the layers for a block. Adapters stay apart, so they are never merged or rounded.

    Graphs that outlast the block need `copies`, which are updated in place. Those take memory
    during training too, so they are made only for products that are too small to fill a GPU.
    """
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for group in _layer_groups(policy, all_layers=copies is None):
        if copies is None:
            multiply = _concatenated_linear(group, policy.hardware.matmul, is_invariant)
        else:
            multiply = _refreshed_linear(group, copies)
        fused = _FusedLinear(group, multiply)
        for index, layer in enumerate(group):
            forwards[layer] = partial(fused.output, index) if group[1:] else multiply
    return patched_forwards(forwards)


@contextmanager
def patched_forwards(forwards: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    originals = {layer: layer.forward for layer in forwards}
    try:
        for layer, forward in forwards.items():
            layer.forward = forward
        yield
    finally:
        for layer, forward in originals.items():
            layer.forward = forward


def _layer_groups(policy: Policy, all_layers: bool) -> list[list[nn.Module]]:
    """Group the layers, except the tower's: training may reuse its features, so they must match."""
    if not all_layers and policy.model is not policy.hf_model:
        return []  # With LoRA, `project` already joins what it can.
    groups, tower = [], tower_modules(policy.hf_model)
    modules = [module for module in policy.modules() if module not in tower]
    modules = [module for module in modules if not computes_in_fp32(module)]
    for parent in modules:
        for names in (_ATTENTION_INPUTS, _MLP_INPUTS) if all_layers else (_ATTENTION_INPUTS,):
            layers: list[Any] = [getattr(parent, name, None) for name in names]
            layers = (
                [getattr(layer, "base_layer", layer) for layer in layers] if all_layers else layers
            )
            if all(map(is_linear, layers)) and _can_fuse(layers):
                groups.append(layers)
    fused = {layer for group in groups for layer in group}
    return groups + [[m] for m in modules if all_layers and is_linear(m) and m not in fused]


def _can_fuse(layers: Sequence[Any]) -> bool:
    return len({(weight_of(layer).shape[1], layer.bias is None) for layer in layers}) == 1
