"""Draw each row's next tokens on the device, which is read back only once for several steps."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.models import Hardware
from burnish.models.fused.fusion import Function, Fusion
from burnish.models.lm_head import entropies
from burnish.sampling.local.sequence import SequenceState
from burnish.utils.errors import NonFiniteError

_BLOCK = 128
_TYPICAL_ROWS = 125
_FIRST_NUCLEUS_GUESS = 64
# A probability is at most 1, whose bits as a float32 are below 2**30. A round finds three of them.
_PROBABILITY_BITS, _BITS_PER_ROUND = 30, 3


class TokenSampler:
    """Draws up to `steps` tokens for each row, with that row's settings and random numbers."""

    def __init__(
        self, rows: Sequence[SequenceState], steps: int, vocab_size: int, hardware: Hardware
    ) -> None:
        self._rows, self._device = rows, hardware.device
        self._run = run = _compiled if hardware.compiles else _plainly
        self._cutoff: Cutoff = (
            cutoff_by_sorting if hardware.reads_are_free else partial(cutoff_by_search, run=run)
        )
        params = [row.params for row in rows]
        self._temperature = self._column([p.scoring_temperature for p in params], 1.0)
        self._penalty = self._column([p.repetition_penalty for p in params], 1.0)
        self._top_k = self._column(
            [min(p.top_k or vocab_size, vocab_size) for p in params], vocab_size
        )
        self._top_p = self._column([p.top_p for p in params], 1.0)
        self._is_greedy = self._column([p.temperature == 0 for p in params], False)
        self._seen = None if self._penalty is None else self._seen_tokens(vocab_size)
        self._uniforms = None
        if any(p.temperature for p in params):
            dtype = torch.float32 if hardware.device.type == "mps" else torch.float64
            self._uniforms = self._tensor([row.uniforms(steps) for row in rows], dtype)
        if steps > 1:
            width = max(len(p.stop_ids) for p in params)
            stops = [[*p.stop_ids, *[-1] * (width - len(p.stop_ids))] for p in params]
            self._stops = self._tensor(stops, torch.int64)
            self._remaining = self._tensor([row.remaining for row in rows], torch.int64)
        self._top_count = max(row.request.top_logprobs for row in rows)
        self._drawn: list[tuple[Tensor, ...]] = []

    def draw(self, logits: Tensor) -> Tensor:
        """Return each row's next token."""
        temperature = () if self._temperature is None else (self._temperature,)
        logprobs, weights, entropy = self._run(_softmax, logits, *temperature)
        scores, reshaped = logprobs, self._reshape(logits)
        if reshaped is not logits:
            scores, weights, _ = self._run(_softmax, reshaped, *temperature)
        if self._uniforms is None:
            tokens = scores.argmax(-1)
        else:
            weights = top_k_top_p(weights, self._top_k, self._top_p, self._cutoff)
            tokens = inverse_cdf(weights, self._uniforms[:, len(self._drawn), None])
            if self._is_greedy is not None:
                tokens = scores.argmax(-1).where(self._is_greedy[:, 0], tokens)
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], 1)
        top = logprobs.topk(self._top_count) if self._top_count else ()
        self._drawn.append((tokens, logprobs.gather(1, tokens[:, None])[:, 0], entropy, *top))
        return tokens

    def ends(self, tokens: Tensor) -> Tensor:
        """Say for each row whether the token just drawn ends it."""
        return (tokens[:, None] == self._stops).any(1) | (self._remaining <= len(self._drawn))

    def read_back(self) -> None:
        """Give each row its tokens, up to its end."""
        columns = (torch.stack(column, 1).tolist() for column in zip(*self._drawn, strict=True))
        for row, tokens, logprobs, entropy, *top in zip(self._rows, *columns, strict=True):
            stops = row.params.stop_ids.intersection(tokens)
            count = min([row.remaining, *(tokens.index(stop) + 1 for stop in stops)])
            if not all(map(math.isfinite, logprobs[:count])):
                row.error = row.error or NonFiniteError("the model's logits are not finite")
            elif not row.error:
                row.tokens += tokens[:count]
                row.logprobs += logprobs[:count]
                row.entropy += sum(entropy[:count])
                if wanted := row.request.top_logprobs:
                    row.top_logprobs += [step[:wanted] for step in top[0][:count]]
                    row.top_tokens += [step[:wanted] for step in top[1][:count]]

    def _reshape(self, logits: Tensor) -> Tensor:
        """Apply penalties and filters."""
        if self._seen is not None and self._penalty is not None:
            seen = self._seen[:, : logits.shape[1]]  # Some models read more ids than they write.
            (logits,) = self._run(_penalize, logits, seen, self._penalty)
        filtered = [(i, row) for i, row in enumerate(self._rows) if row.token_filter]
        logits = logits.clone() if filtered else logits
        for index, row in filtered:
            assert row.token_filter and not self._drawn
            try:
                allowed = row.token_filter(row.tokens)[: logits.shape[1]]
                logits[index].masked_fill_(~allowed.to(self._device), -math.inf)
            except Exception as error:  # The other rows have nothing to do with it.
                row.error = error
        return logits

    def _seen_tokens(self, vocab_size: int) -> Tensor:
        flat = [i * vocab_size + np.array(row.context) for i, row in enumerate(self._rows)]
        seen = torch.zeros(len(flat) * vocab_size, dtype=torch.float16, device=self._device)
        seen.index_fill_(0, torch.from_numpy(np.concatenate(flat)).to(self._device), 1)
        return seen.view(-1, vocab_size)

    def _column(self, values: Sequence[float], neutral: float) -> Tensor | None:
        """Return a setting of each row as [rows, 1], or None if it acts on none of them."""
        if all(value == neutral for value in values):
            return None
        return self._tensor(values, torch.bool if neutral is False else torch.float32)[:, None]

    def _tensor(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)


Run = Callable[..., tuple[Tensor, ...]]
"""This calls a function of rows with the tensors and the constants that follow it."""


def _plainly(function: Function, *tensors: Tensor, **constants: Any) -> tuple[Tensor, ...]:
    return function(*tensors, **constants)


def _compiled(function: Function, *tensors: Tensor, **constants: Any) -> tuple[Tensor, ...]:
    return _fusion(function, *constants.values())(tensors, **constants)


@cache
def _fusion(function: Function, *constants: Any) -> Fusion:
    return Fusion("compiled sampling", function, trains=False, tokens=_TYPICAL_ROWS)


def _softmax(logits: Tensor, temperature: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    logprobs = (logits if temperature is None else logits / temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    return logprobs, probabilities, entropies(logprobs, probabilities)


def _penalize(logits: Tensor, seen: Tensor, penalty: Tensor) -> tuple[Tensor]:
    return (torch.where(logits < 0, logits * penalty, logits / penalty).where(seen > 0, logits),)


Cutoff = Callable[[Tensor, Tensor, bool], Tensor]
"""This returns the largest p at which the probabilities from p up are enough in number or mass."""


def top_k_top_p(
    weights: Tensor, top_k: Tensor | None, top_p: Tensor | None, cutoff: Cutoff
) -> Tensor:
    """Zero what top-k and then top-p leave out. Tokens that tie with the last one kept stay."""
    if top_k is not None:
        acts = top_k < weights.shape[1]
        weights = weights * (weights >= acts * cutoff(weights, acts * top_k, False))
    if top_p is not None:
        acts, mass = top_p < 1, top_p * weights.sum(-1, keepdim=True)
        weights = weights * (weights >= acts * cutoff(weights, acts * mass, True))
    return weights


def cutoff_by_sorting(weights: Tensor, needed: Tensor, by_mass: bool) -> Tensor:
    """Sort only as much as it takes, which reads the device to find out. The nucleus is small."""
    size, count = weights.shape[1], _FIRST_NUCLEUS_GUESS
    while True:
        largest = weights.topk(min(count, size)).values
        short = (largest if by_mass else torch.ones_like(largest)).cumsum(-1) < needed
        if count >= size or not short[:, -1].any():
            return largest.gather(1, short.sum(-1, keepdim=True).clamp(max=largest.shape[1] - 1))
        count *= 8


def cutoff_by_search(weights: Tensor, needed: Tensor, by_mass: bool, run: Run = _plainly) -> Tensor:
    """Find its bits in a fixed number of passes, which is faster than a GPU's sort.

    As integers, floats that are not negative keep their order.
    """
    weights, found = weights.float(), torch.zeros_like(needed, dtype=torch.int32)
    multiples = torch.arange(1, 2**_BITS_PER_ROUND, dtype=torch.int32, device=weights.device)
    for shift in reversed(range(0, _PROBABILITY_BITS, _BITS_PER_ROUND)):
        candidates = torch.add(found, multiples, alpha=2**shift).view(torch.float32)
        (totals,) = run(_totals_from, weights, candidates, by_mass=by_mass)
        is_enough = (totals >= needed) & (totals > 0)  # Even a top-p of 0 keeps one token.
        found.add_(is_enough.sum(-1, keepdim=True, dtype=torch.int32), alpha=2**shift)
    return found.view(torch.float32)


def _totals_from(weights: Tensor, cutoffs: Tensor, by_mass: bool) -> tuple[Tensor]:
    """Sums that are written out one by one compile into one pass."""
    kept = [weights >= cutoff for cutoff in cutoffs.split(1, dim=1)]
    return (torch.stack([torch.where(k, weights if by_mass else 1.0, 0).sum(-1) for k in kept], 1),)


def inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return, for each row, the index at which its cumulative distribution passes its uniform.

    It finds a block first and then the place in it, which spares a scan of the vocabulary.
    """
    count, size = weights.shape
    blocks = F.pad(weights, (0, -size % _BLOCK)) if size % _BLOCK else weights
    blocks = blocks.view(count, -1, _BLOCK)
    block, fraction = _locate(blocks.sum(-1).to(uniforms.dtype), uniforms)
    inside = blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0]
    offset, _ = _locate(inside.to(uniforms.dtype), fraction)
    return (block * _BLOCK + offset).flatten().clamp(max=size - 1)


def _locate(weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which a fraction of the total falls, and how far into it that is."""
    cumulative = weights.cumsum(-1)
    target = fraction * cumulative[:, -1:]
    before = cumulative - weights
    # The last entry that starts at or before the target. One without weight is never chosen.
    indices = torch.arange(weights.shape[1], device=weights.device)
    index = (indices * ((before <= target) & (weights > 0))).amax(-1, keepdim=True)
    return index, ((target - before.gather(1, index)) / weights.gather(1, index)).clamp(min=0)
