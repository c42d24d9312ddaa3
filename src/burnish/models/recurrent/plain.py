"""The convolution and the scan in plain torch, for any device and dtype."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from burnish.batch import to_device
from burnish.batch.packing import Indices
from burnish.models.matmul import widened
from burnish.models.recurrent.chunks import Chunks
from burnish.models.recurrent.interface import NORM_EPSILON, Convolution, Scan

# With a decay for each channel, every pair of a chunk's tokens takes a whole key's memory.
_CHUNK_TOKENS, _CHUNK_TOKENS_BY_CHANNEL = 64, 16
_PAIRWISE_ELEMENTS = 2**25


def convolve(inputs: Convolution, history: Tensor, windows: Tensor) -> Tensor:
    """`windows` index `history`, which is the tokens' inputs and then the initial states'."""
    total = widened(inputs.weight.new_zeros(()) if inputs.bias is None else inputs.bias)
    for taps, weight in zip(windows.T, widened(inputs.weight).T, strict=True):
        total = torch.addcmul(total, history.index_select(0, taps), weight)
    return (F.silu(total) if inputs.silu else total).to(inputs.x.dtype)


def scan_step(inputs: Scan, states: Tensor) -> tuple[Tensor, Tensor]:
    """Advance each token's own state by that token. Return the outputs and the new states."""
    query, key, value = operands(inputs)
    states = states * inputs.decay.exp()[..., None]
    if inputs.delta_rule:
        value = value - (key[:, :, None] @ states)[:, :, 0]
    states = states.addcmul(key[..., None], (inputs.beta[..., None] * value)[:, :, None])
    return (query[:, :, None] @ states)[:, :, 0].to(inputs.value.dtype), states


def operands(inputs: Scan) -> tuple[Tensor, Tensor, Tensor]:
    """Return every head's query, key and value, scaled as the rule asks, in the states' dtype."""
    query, key, value = (part.to(inputs.state_dtype) for part in inputs[:3])
    if inputs.delta_rule:
        query, key = (
            x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (query, key)
        )
        query = query * query.shape[-1] ** -0.5
    group = value.shape[1] // key.shape[1]
    query, key = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (query, key))
    return query, key, value


class ChunkedScan:
    """A scan as matrix products. Only the states are computed level by level."""

    def __init__(
        self, previous: Indices, ends: Indices, by_channel: bool, device: torch.device
    ) -> None:
        size = _CHUNK_TOKENS_BY_CHANNEL if by_channel else _CHUNK_TOKENS
        chunks = Chunks.of(previous, ends, size)
        levels, end_order = chunks.levels()
        order = np.concatenate([level.chunks for level in levels])
        tokens = chunks.starts[order, None] + np.arange((chunks.stops - chunks.starts).max())
        is_real = tokens < chunks.stops[order, None]
        cells = np.flatnonzero(is_real)[np.argsort(tokens[is_real])]
        self._tokens, self._cells, self._end_order = (
            to_device(indices, device)
            for indices in (np.where(is_real, tokens, len(previous)), cells, end_order)
        )
        self._sizes = [len(level.chunks) for level in levels]
        self._sources = to_device(np.concatenate([level.sources for level in levels]), device)
        ends = np.concatenate([level.ends for level in levels])
        self._ends = to_device(ends, device).split([len(level.ends) for level in levels])

    def __call__(self, inputs: Scan, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final states, given the initial ones."""
        tensors = *operands(inputs), inputs.decay, inputs.beta[..., None]
        query, key, value, decay, beta = map(self._in_chunks, tensors)
        later = F.pad(decay[:, :, 1:], (0, 0, 0, 1)).flip(2).cumsum(2).flip(2)
        decay = decay.cumsum(2)
        # A chunk's updates are `updates - reads @ state`, by the state that it starts from.
        updates, reads = beta * value, beta * key * decay.exp()
        if inputs.delta_rule:
            overlaps = _scores(beta * key, key, decay)
            updates, reads = (
                torch.linalg.solve_triangular(overlaps, side, upper=False, unitriangular=True)
                for side in (updates, reads)
            )
        scores, whole = _scores(query, key, decay), decay[:, :, -1:]
        query, key = query * decay.exp(), key * later.exp()
        columns = self._sources, query, key, updates, reads, scores, whole.exp().mT
        outputs, finals = [], []
        for ends, *level in zip(self._ends, *(c.split(self._sizes) for c in columns), strict=True):
            sources, query, key, updates, reads, scores, kept = level
            state = state.index_select(0, sources)
            updates = updates - reads @ state if inputs.delta_rule else updates
            outputs.append(query @ state + scores @ updates)
            state = kept * state + key.mT @ updates
            finals.append(state.detach().index_select(0, ends))
        output = torch.cat(outputs).to(inputs.value.dtype).transpose(1, 2).flatten(0, 1)
        return output.index_select(0, self._cells), torch.cat(finals)[self._end_order]

    def _in_chunks(self, x: Tensor) -> Tensor:
        """Return [chunks, heads, tokens, dim]. Padding is zero, which leaves a state as it is."""
        padded = F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, self._tokens.flatten())
        return padded.unflatten(0, self._tokens.shape).transpose(1, 2)


def _scores(query: Tensor, key: Tensor, decay: Tensor) -> Tensor:
    """Return each query's product with its chunk's keys so far, as they have decayed since.

    A token's own key is masked too, since its two large gradients would cancel only roughly.
    """
    if decay.shape[3] == 1:
        return (query @ key.mT * (decay - decay.mT).tril(-1).exp()).tril()
    tokens = query.shape[2]
    is_earlier = query.new_ones(tokens, tokens).tril(-1)[..., None]

    def by_channel(query: Tensor, key: Tensor, decay: Tensor) -> Tensor:
        since = (decay[:, :, :, None] - decay[:, :, None]) * is_earlier
        return (query[:, :, :, None] * key[:, :, None] * since.exp()).sum(-1).tril()

    size = max(1, _PAIRWISE_ELEMENTS // (tokens * query[0].numel()))
    parts = zip(query.split(size), key.split(size), decay.split(size), strict=True)
    return torch.cat([checkpoint(by_channel, *part, use_reentrant=False) for part in parts])
