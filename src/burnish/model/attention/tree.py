"""Choose the attention kernel for a batch, and plan it once for all layers."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from burnish.batch import PrefixTree
from burnish.model.attention.compiled import CompiledAttention, compiled_serves
from burnish.model.attention.flex import block_mask, flex, flex_serves
from burnish.model.attention.interface import Options
from burnish.model.attention.kernels import flash_cpu_serves
from burnish.model.attention.tiles import FlashTiles, plain_tiles, plan_tiles
from burnish.model.attention.varlen import plan_spans, varlen, varlen_serves
from burnish.model.hardware import Hardware

# On a GPU, a batch this small is not worth compiling a kernel for.
_FEWEST_TOKENS_FOR_FLEX = 129


class TreeAttention:
    """Each token attends to itself and its ancestors."""

    def __init__(self, tree: PrefixTree, hardware: Hardware, dropout: float = 0.0) -> None:
        """`dropout` takes the place of the model's own rate."""
        self._tree, self._dropout = tree, dropout
        self._products = hardware.products
        self._tiles = cache(partial(plan_tiles, tree, device=hardware.device))
        self._block_mask = cache(partial(block_mask, tree, device=hardware.device))
        self._spans = cache(partial(plan_spans, tree, hardware.device))

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        if self._dropout:
            options = replace(options, dropout=self._dropout)
        if varlen_serves(self._tree, query, value, options):
            return varlen(query, key, value, self._spans(), options)
        if flex_serves(query, options) and len(self._tree) >= _FEWEST_TOKENS_FOR_FLEX:
            return flex(query, key, value, self._block_mask(options.window), options)
        if (target := self._products.native) and compiled_serves(query, value, options):
            return CompiledAttention.apply(
                query, key, value, self._tree, options, target, options.sinks
            )
        dtype: torch.dtype = query.dtype
        query, key, value = map(self._products.operand, (query, key, value))
        attend = FlashTiles.apply if flash_cpu_serves(query, value, options) else plain_tiles
        return attend(query, key, value, self._tiles(options.window), options).to(dtype)
