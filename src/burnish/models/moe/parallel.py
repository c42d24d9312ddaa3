"""Expert parallelism: ranks split each layer's experts, and tokens travel to the ones they chose.

A token goes to a rank once, however many of that rank's experts it chose, and one weighted sum
comes back. No sum is made with atomic adds, so results repeat.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.distributed.votes import vote

RunExperts = Callable[[Tensor, Tensor], Tensor]
"""Given rows that are sorted by expert, and their experts among those held, it returns outputs."""


@dataclass
class ExpertGroup:
    """The ranks that split one layer's experts between them."""

    group: dist.ProcessGroup
    rank: int
    size: int
    count: int
    """The number of experts that each rank holds."""
    tile_tokens: int | None = None
    """With this, the experts do the work of only about so many tokens at a time."""

    @property
    def held(self) -> slice:
        return slice(self.rank * self.count, (self.rank + 1) * self.count)

    def forward(
        self, run: RunExperts, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        """Return each token's weighted sum of its experts' outputs. All ranks must call it."""
        if torch.is_grad_enabled() and not hidden.requires_grad:
            # Another rank's may need a gradient, as when it alone has an image.
            hidden = hidden.detach().requires_grad_()
        ranks = torch.arange(self.size, device=hidden.device)
        choices = (topk_ids // self.count == ranks[:, None, None]).sum(2)  # [ranks, tokens]
        sent, received, pairs = self._count(choices)
        tokens = (choices == 0).flatten().argsort(stable=True)[: sum(sent)] % len(hidden)
        floats = _Copy.apply(hidden, tokens), _Copy.apply(topk_weights, tokens)
        route = self.group, sent, received
        rows, weights, ids = _Exchange.apply(*route, *floats, topk_ids[tokens].int())
        outputs = self._run_tiles(run, rows, ids.long() - self.held.start, weights, pairs)
        (returned,) = _Exchange.apply(self.group, received, sent, outputs)
        return _Sum.apply(returned, tokens, len(hidden))

    def _count(self, choices: Tensor) -> tuple[list[int], list[int], int]:
        """Return the tokens for each rank, those from each, and how often held experts were chosen.

        Without tiles, this is the layer's only wait for the device.
        """
        ours, each = torch.stack([choices.count_nonzero(1), choices.sum(1)], 1), [1] * self.size
        (theirs,) = _all_to_all([ours], self.group, each, each)
        sent, _, received, pairs = torch.cat([ours, theirs], 1).T.tolist()
        return sent, received, sum(pairs)

    def _run_tiles(
        self, run: RunExperts, rows: Tensor, ids: Tensor, weights: Tensor, pairs: int
    ) -> Tensor:
        if not pairs:  # A row of zeros keeps this rank in the backward pass's collectives.
            padded = (F.pad(part, (0, 0, 0, 1)) for part in (rows, ids, weights))
            return self._run_held(run, ids.shape[1], *padded)[:0]
        if self.tile_tokens is None:
            return self._run_held(run, pairs, rows, ids, weights)
        count = math.ceil(pairs / (self.tile_tokens * ids.shape[1]))
        compute: Callable[..., Tensor] = partial(self._run_held, run, pairs if count == 1 else None)
        if torch.is_grad_enabled():
            compute = partial(checkpoint, compute, use_reentrant=False)
        outputs = [*map(compute, *(part.chunk(count) for part in (rows, ids, weights)))]
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def _run_held(
        self, run: RunExperts, pairs: int | None, rows: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        is_held = (ids >= 0) & (ids < self.count)
        experts, order = ids.where(is_held, self.count).flatten().sort(stable=True)
        order = order[: pairs or int(is_held.sum())]
        tokens = order // ids.shape[1]
        outputs = run(_Copy.apply(rows, tokens), experts[: len(order)])
        weighted = outputs * weights.flatten().index_select(0, order)[:, None]
        return _Sum.apply(weighted, tokens, len(rows)).to(rows.dtype)


def expert_group(module: nn.Module) -> ExpertGroup | None:
    """Return the group over which these experts are split, if they are."""
    return getattr(module, "expert_group", None)


def _all_to_all(
    tensors: Sequence[Tensor], group: dist.ProcessGroup, sent: list[int], received: list[int]
) -> list[Tensor]:
    """Send each rank so many of each tensor's rows, in order, and return those that come here."""
    outgoing = [rows.contiguous() for rows in tensors]
    incoming = [rows.new_empty(sum(received), *rows.shape[1:]) for rows in tensors]
    vote(group)
    for buffer, rows in zip(incoming, outgoing, strict=True):
        dist.all_to_all_single(buffer, rows, received, sent, group)
    return incoming


class _Exchange(torch.autograd.Function):
    """An all-to-all of several tensors, with any of integers last.

    As one node, it has one order in every backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, sent: list[int], received: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.route, ctx.floats = (group, received, sent), sum(map(torch.is_floating_point, tensors))
        return tuple(_all_to_all(tensors, group, sent, received))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        d_floats = _all_to_all(d_outputs[: ctx.floats], *ctx.route)
        return None, None, None, *d_floats, *[None] * (len(d_outputs) - ctx.floats)


class _Copy(torch.autograd.Function):
    """Selects the rows of these tokens, any of them several times.

    Like `_Sum`, it keeps its indices out of a checkpoint's sight. A checkpoint stops recomputing
    once all is saved, so it then does not send the experts' outputs back a second time.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.tokens, ctx.count = tokens, len(rows)
        return rows.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(d_output, ctx.tokens, ctx.count), None


class _Sum(torch.autograd.Function):
    """Adds up the rows that belong to each of `count` tokens."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, count: int) -> Tensor:
        ctx.tokens = tokens
        ascending, order = tokens.sort(stable=True)
        starts = torch.searchsorted(ascending, torch.arange(count, device=rows.device))
        return F.embedding_bag(order, rows.detach().contiguous(), starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        return d_output.index_select(0, ctx.tokens), None, None
