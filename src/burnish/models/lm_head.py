"""Compute targets' log-probabilities from hidden states, without ever holding all the logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from burnish.batch import Targets, to_device
from burnish.batch.packing import Indices
from burnish.models.matmul import widened


@dataclass(frozen=True)
class LogitTransform:
    """What follows the head's matrix product."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, config: object) -> "LogitTransform":
        """Read it from a text config, under any of the names that the families have for it."""

        def setting(*names: str) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        multiplier = setting("logit_scale", "lm_head_multiplier") or 1.0
        divisor = setting("logits_scaling", "logits_mup_width_multiplier") or 1.0
        cap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        return cls(multiplier / divisor, cap)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = widened(logits)
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if self.temperature == 1 else logits / self.temperature


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some rows of the hidden states, and the targets that they predict."""

    rows: slice
    targets: slice
    indices: Tensor
    """[3, targets]: each target's row, its token, and the first target with both the same."""
    with_entropy: bool

    @classmethod
    def of(
        cls,
        rows: slice,
        targets: slice,
        row: Indices,
        token: Indices,
        entropy: bool,
        device: torch.device,
    ) -> "Chunk":
        cells = row * (token.max() + 1) + token
        _, firsts, inverse = np.unique(cells, return_index=True, return_inverse=True)
        indices = to_device(np.stack([row, token, firsts[inverse]]), device)
        return cls(rows, targets, indices, entropy)


class Softmax(Protocol):
    """One chunk's softmax. It may overwrite the logits that it is made from."""

    logits: Tensor
    """The tensor whose gradient `gradient` returns."""

    def outputs(self) -> Tensor:
        """Return [targets, 1] log-probabilities, or [targets, 2] with the entropies."""

    def gradient(self, outputs: Tensor, d_outputs: Tensor) -> Tensor:
        """Return the logits' gradient. Nothing else may be called afterwards."""


class PlainSoftmax:
    def __init__(self, logits: Tensor, transform: LogitTransform, chunk: Chunk) -> None:
        self.logits, self._chunk = transform(logits), chunk
        # No backward pass needs the logits. Unlike `detach`, this keeps autograd from copying them.
        data = self.logits.data
        self._logprobs = torch.log_softmax(data, -1, out=data if data.is_cpu else None)

    def outputs(self) -> Tensor:
        logprobs, (row, token, _) = self._logprobs, self._chunk.indices
        picked = logprobs[row, token, None]
        if not self._chunk.with_entropy:
            return picked
        return torch.cat([picked, entropies(logprobs, logprobs.exp())[row, None]], dim=1)

    def gradient(self, outputs: Tensor, d_outputs: Tensor) -> Tensor:
        logprobs, (row, token, _) = self._logprobs, self._chunk.indices
        d_rows = logprobs.new_zeros(len(logprobs), outputs.shape[1])
        d_rows.index_add_(0, row, d_outputs)
        factor = -d_rows[:, :1]
        if self._chunk.with_entropy:  # The entropy H has the gradient -p (log p + H).
            entropy = torch.zeros_like(factor).index_copy_(0, row, outputs[:, 1:])
            factor = (logprobs + entropy).nan_to_num_(neginf=0).mul_(-d_rows[:, 1:]).add_(factor)
        d_logits = logprobs.exp_().mul_(factor)
        d_logits.view(-1).index_add_(0, row * logprobs.shape[1] + token, d_outputs[:, 0])
        return d_logits


def entropies(logprobs: Tensor, probabilities: Tensor) -> Tensor:
    """Return each row's entropy. An impossible token gives 0 times infinity, which counts as 0."""
    return -(probabilities * logprobs).nansum(-1)


SoftmaxFn = Callable[[Tensor, Chunk], Softmax]
"""This takes a chunk's hidden states through the head module, so a bias or an adapter applies."""
TokenLoss = Callable[[Tensor, Targets], Tensor]
"""This maps some targets' outputs, as `Softmax` returns them, to the sum of their losses."""


def plan_chunks(
    host_targets: Targets, max_rows: int, entropy: bool, device: torch.device
) -> tuple[Tensor, list[Chunk]]:
    """Return the distinct positions that predict something, and even chunks of them."""
    positions, row = np.unique(host_targets.position.numpy(), return_inverse=True)
    token, count = host_targets.token.numpy(), math.ceil(len(positions) / max_rows)
    starts = [len(positions) * index // count for index in range(count + 1)]
    bounds = pairwise(np.searchsorted(row, starts).tolist())
    return to_device(positions, device), [
        Chunk.of(rows, part, row[part] - rows.start, token[part], entropy, device)
        for rows, part in zip(starmap(slice, pairwise(starts)), starmap(slice, bounds), strict=True)
    ]


def fused_loss(
    hidden: Tensor,
    softmax_fn: SoftmaxFn,
    chunks: Sequence[Chunk],
    targets: Targets,
    loss_of: TokenLoss,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the loss, forming each chunk's gradient while its logits exist.

    The head's parameters receive their gradients here. Calling `backward()` on the loss, with no
    further factor, gives the backbone its own.
    """
    picked, losses, d_hidden = [], [], []
    for chunk in chunks:
        rows = hidden[chunk.rows].detach().requires_grad_()
        softmax = softmax_fn(rows, chunk)
        chosen = softmax.outputs().detach().requires_grad_()
        loss = loss_of(chosen, targets[chunk.targets])
        (d_chosen,) = torch.autograd.grad(loss, chosen)
        softmax.logits.backward(softmax.gradient(chosen.detach(), d_chosen))
        del softmax
        picked.append(chosen.detach())
        losses.append(loss.detach())
        assert rows.grad is not None
        d_hidden.append(rows.grad)
    # The loss has a backward pass even if only the head is trained.
    total = torch.stack(losses).sum().requires_grad_()
    return torch.cat(picked), _KnownGradient.apply(total, hidden, torch.cat(d_hidden))


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, hidden: Tensor, d_hidden: Tensor) -> Tensor:
        ctx.save_for_backward(d_hidden)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.saved_tensors[0], None


class RecomputedLogprobs(torch.autograd.Function):
    """Gives differentiable outputs for any loss. Backward recomputes each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        softmax_fn: SoftmaxFn,
        chunks: Sequence[Chunk],
        hidden: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        picked = torch.cat([softmax_fn(hidden[c.rows], c).outputs() for c in chunks])
        ctx.save_for_backward(hidden, picked)
        ctx.softmax_fn, ctx.chunks, ctx.parameters = softmax_fn, chunks, parameters
        return picked

    @staticmethod
    def backward(ctx: Any, d_picked: Tensor) -> tuple[Tensor | None, ...]:
        hidden, picked = ctx.saved_tensors
        d_hidden = torch.empty_like(hidden)
        totals: dict[int, Tensor] = {}
        for chunk in ctx.chunks:
            with torch.enable_grad():
                rows = hidden[chunk.rows].detach().requires_grad_()
                softmax = ctx.softmax_fn(rows, chunk)
            chosen, d_chosen = picked[chunk.targets].detach(), d_picked[chunk.targets]
            d_logits = softmax.gradient(chosen, d_chosen)
            d_hidden[chunk.rows], *parts = torch.autograd.grad(
                softmax.logits, [rows, *ctx.parameters], d_logits, allow_unused=True
            )
            del softmax, d_logits
            for index, part in enumerate(parts):
                if part is not None and index in totals:
                    totals[index] += part
                elif part is not None:
                    totals[index] = part.to(picked.dtype)
        return None, None, d_hidden, *map(totals.get, range(len(ctx.parameters)))
