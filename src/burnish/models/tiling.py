"""Run feed-forward blocks on tiles of tokens, so that only one tile's wide activations exist."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.models.dropout import FEED_FORWARD, named_child
from burnish.models.moe.parallel import expert_group
from burnish.models.moe.routing import TILE_START

FEED_FORWARD_TILE = {"cpu": 512, "mps": 1024, "cuda": 4096}
"""The most tokens in a tile. Matrix products are still efficient with this many rows."""


def tileable_blocks(text_model: nn.Module) -> list[nn.Module]:
    """Return each layer's feed-forward block, or none unless all read only the hidden states."""
    layers = (m for m in text_model.modules() if isinstance(m, GradientCheckpointingLayer))
    blocks = [named_child(layer, FEED_FORWARD) for layer in layers]
    tileable = [block for block in blocks if block is not None and _has_one_argument(block)]
    return tileable if tileable == blocks else []


def _has_one_argument(block: nn.Module) -> bool:
    return len(inspect.signature(type(block).forward).parameters) == 2  # The first is self.


def tile_feed_forward(text_model: nn.Module, tile_tokens: int) -> None:
    for block in tileable_blocks(text_model):
        # Ranks differ in their numbers of tiles, so split experts tile the tokens they receive.
        if group := next(filter(None, map(expert_group, block.modules())), None):
            group.tile_tokens = tile_tokens
        else:
            block.forward = partial(_tiled, block.forward, tile_tokens)


def _tiled(forward: Callable[[Tensor], Any], tile_tokens: int, hidden: Tensor) -> Any:
    """Each tile keeps only its input, and is computed again in the backward pass."""

    def compute(start: int, tile: Tensor) -> Any:
        token = TILE_START.set(start)
        try:
            return forward(tile)
        finally:
            TILE_START.reset(token)

    run = partial(checkpoint, compute, use_reentrant=False) if torch.is_grad_enabled() else compute
    count = math.ceil(hidden.shape[-2] / tile_tokens)
    if count == 1:
        return run(0, hidden)
    size = math.ceil(hidden.shape[-2] / count)
    # Unlike slices, the parts of one split have their gradients joined in a single pass.
    outputs = [run(index * size, tile) for index, tile in enumerate(hidden.split(size, -2))]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs, -2)
    # Some mixtures of experts also return their router's scores.
    return tuple(torch.cat(parts, -2) for parts in zip(*outputs, strict=True))
