"""Ulysses sequence parallelism: ranks split the tokens, and swap them for heads in attention.

Attention then sees the whole tree, so packing, shared prefixes and every kernel work unchanged.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.distributed.votes import vote
from burnish.models.attention import AttentionFn, AttentionOptions


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that split one batch's tokens between them."""

    group: dist.ProcessGroup
    rank: int
    size: int

    def shard(self, rows: Tensor) -> Tensor:
        """Return this rank's rows. The last row is repeated so that all shards are equal."""
        padded = torch.cat([rows, rows[-1:].expand(-len(rows) % self.size)])
        return padded.chunk(self.size)[self.rank]

    def all_gather(self, shard: Tensor, tokens: int) -> Tensor:
        """Concatenate the shards. Each receives the sum of all ranks' gradients for it."""
        copies = shard.expand(self.size, *shard.shape)
        return _AllToAll.apply(copies, self.group).flatten(0, 1)[:tokens]

    def attention(self, attend: AttentionFn, tokens: int) -> AttentionFn:
        def attend_local_heads(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            heads, local_tokens = query.shape[1:3]
            repeats, kv_heads = split_heads(heads, key.shape[1], self.size)
            padded = kv_heads * heads // (key.shape[1] * repeats)
            key, value = (s.repeat_interleave(repeats, 1) for s in (key, value))
            key, value = (self._scatter_heads(s, kv_heads, tokens) for s in (key, value))
            query = self._scatter_heads(query, padded, tokens)
            if options.sinks is not None:
                sinks = F.pad(options.sinks, (0, padded - heads))
                options = replace(options, sinks=sinks.chunk(self.size)[self.rank])
            output = attend(layer, query, key, value, options)[0]
            output = F.pad(output, (0, 0, 0, 0, 0, local_tokens * self.size - tokens))
            output = _AllToAll.apply(output.unflatten(0, (self.size, local_tokens)), self.group)
            return output.transpose(0, 1).flatten(1, 2)[None, :, :heads].contiguous()

        return attend_local_heads

    def _scatter_heads(self, states: Tensor, heads: int, tokens: int) -> Tensor:
        """Map [1, all heads, local tokens, dim] to [1, local heads, all tokens, dim]."""
        padded = F.pad(states[0], (0, 0, 0, 0, 0, heads - states.shape[1]))
        received = _AllToAll.apply(padded.unflatten(0, (self.size, -1)), self.group)
        return received.transpose(0, 1).flatten(1, 2)[None, :, :tokens]


def split_heads(heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """Return the repeats of each key head, and their padded count, that waste the least work."""
    group_size = heads // key_heads
    padded = {
        repeats: math.ceil(key_heads * repeats / ranks) * ranks
        for repeats in range(1, group_size + 1)
        if group_size % repeats == 0
    }
    return min(padded.items(), key=lambda choice: choice[1] / choice[0])


class _AllToAll(torch.autograd.Function):
    """Sends slice i to rank i, and replaces it with the slice that rank i sends here."""

    @staticmethod
    def forward(ctx: Any, slices: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, slices = group, slices.contiguous()
        received = torch.empty_like(slices)
        vote(group)
        dist.all_to_all_single(received, slices, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, d_received: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(d_received, ctx.group), None
