"""The head's softmax and its gradient as compiled kernels, which write no fp32 logits."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from burnish.models.compiler import compiled, passes_check
from burnish.models.lm_head import Chunk, LogitTransform, PlainSoftmax, Softmax
from burnish.models.matmul import widened

# The compiler tunes a kernel for the first sizes that it sees, so these rows fill a GPU.
_CHECKED_ROWS = 300


class FusedSoftmax:
    """Reads the logits in the model's dtype, and widens them only in registers.

    The entropy is always computed, since it costs no further pass and saves compiling variants.
    """

    def __init__(self, logits: Tensor, transform: LogitTransform, chunk: Chunk) -> None:
        self.logits, self._chunk = logits, chunk
        # As tensors, the factors are inputs of the kernels, which then serve any temperature.
        dtype = torch.promote_types(logits.dtype, torch.float32)
        scalar = partial(torch.full, (), dtype=dtype, device=logits.device)
        cap = transform.softcap
        inner = None if cap is None else scalar(transform.scale / cap)
        outer = scalar((cap or transform.scale) / transform.temperature)
        self._operands = logits.detach(), inner, outer, chunk.indices

    @cached_property
    @torch.no_grad()
    def _forward(self) -> tuple[Tensor, Tensor]:
        return _fused_forward(*self._operands)

    def outputs(self) -> Tensor:
        outputs, _ = self._forward
        return outputs if self._chunk.with_entropy else outputs[:, :1]

    @torch.no_grad()
    def gradient(self, outputs: Tensor, d_outputs: Tensor) -> Tensor:
        d_both = d_outputs.new_zeros(len(d_outputs), 2)
        d_both[:, : d_outputs.shape[1]] = d_outputs
        return _fused_backward(*self._operands, self._forward[1], d_both)


def _transformed(logits: Tensor, inner: Tensor | None, outer: Tensor) -> tuple[Tensor, Tensor]:
    """Return `outer * tanh(inner * logits)`, or without a cap `outer * logits`, and its slope."""
    if inner is None:
        return outer * widened(logits), outer
    squashed = torch.tanh(inner * widened(logits))
    return outer * squashed, outer * inner * (1 - squashed * squashed)


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Multiply, so that an impossible token's 0 times infinity is 0."""
    return torch.where(weights == 0, 0, weights * values)


@compiled
def _fused_forward(
    logits: Tensor, inner: Tensor | None, outer: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return [targets, 2] outputs, and [3, rows]: the maximum, the log of the sum, the entropy."""
    torch._dynamo.mark_static(logits, 1)  # Loads are vectorized only if the width is known.
    row, token = indices[0], indices[1]
    scores, _ = _transformed(logits, inner, outer)
    top = scores.amax(1)
    shifted = scores - top[:, None]
    total = shifted.exp().sum(1)
    entropy = total.log() - _weighted(shifted.exp(), shifted).sum(1) / total
    # Indexing `scores` would make the compiler write them all out.
    picked, _ = _transformed(logits[row, token], inner, outer)
    logprobs = picked - top[row] - total.log()[row]
    return torch.stack([logprobs, entropy[row]], 1), torch.stack([top, total.log(), entropy])


@compiled
def _fused_backward(
    logits: Tensor,
    inner: Tensor | None,
    outer: Tensor,
    indices: Tensor,
    statistics: Tensor,
    d_outputs: Tensor,
) -> Tensor:
    torch._dynamo.mark_static(logits, 1)
    row, token, first = indices[0], indices[1], indices[2]
    d_rows = d_outputs.new_zeros(logits.shape[0], 2).index_add(0, row, d_outputs)

    def gradient(values: Tensor, by_row: list[Tensor], d_own: Tensor | float) -> Tensor:
        top, log_total, entropy, d_logprob, d_entropy = by_row
        scores, slope = _transformed(values, inner, outer)
        logprobs = scores - top - log_total
        through_sum = _weighted(logprobs.exp(), d_logprob + d_entropy * (logprobs + entropy))
        return ((d_own - through_sum) * slope).to(logits.dtype)

    by_row = [*statistics.unbind(), *d_rows.unbind(1)]
    d_picked = torch.zeros_like(d_outputs[:, 0]).index_add(0, first, d_outputs[:, 0])[first]
    # A likely target's two terms nearly cancel, so they are added before they are rounded.
    at_targets = gradient(logits[row, token], [column[row] for column in by_row], d_picked)
    d_logits = gradient(logits, [column[:, None] for column in by_row], 0.0)
    return d_logits.index_put((row, token), at_targets)


def fused_softmax_works(
    transform: LogitTransform, vocabulary: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Compare it with plain torch on random logits, where some rows have several targets."""
    generator, rng = torch.Generator(device).manual_seed(0), np.random.default_rng(0)
    draw = partial(torch.randn, generator=generator, device=device)
    logits = draw(_CHECKED_ROWS, vocabulary, dtype=dtype).mul_(3)
    row = np.sort(np.r_[:_CHECKED_ROWS, 0, 0, 0, 5, 5])
    token = np.r_[0, 0, rng.integers(vocabulary, size=len(row) - 2)]
    chunk = Chunk.of(slice(None), slice(None), row, token, True, device)
    d_outputs = draw(len(row), 2, dtype=torch.promote_types(dtype, torch.float32))

    @torch.enable_grad()
    def results(kind: Callable[[Tensor, LogitTransform, Chunk], Softmax]) -> list[Tensor]:
        leaf = logits.clone().requires_grad_()
        softmax = kind(leaf, transform, chunk)
        outputs = softmax.outputs()
        softmax.logits.backward(softmax.gradient(outputs, d_outputs))
        assert leaf.grad is not None
        return [*outputs.unbind(1), leaf.grad]

    fused, plain = (partial(results, kind) for kind in (FusedSoftmax, PlainSoftmax))
    return passes_check("the fused head", fused, plain)
