"""Attention over the paged cache, through the CPU's kernel, the GPU's or plain torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.batch.packing import Indices, PrefixTree
from burnish.models import Hardware
from burnish.models.attention import AttentionOptions
from burnish.models.attention.dense import (
    TILE_TOKENS,
    additive_mask,
    eager_attention,
    flash_cpu,
    sink_scale,
    supports_flash_cpu,
)
from burnish.models.compiler import passes_check
from burnish.models.cpu_kernels.decode import (
    prefill_attention,
    step_attention,
    supports_step_attention,
)
from burnish.models.matmul import Matmul
from burnish.sampling.local import block_manager
from burnish.sampling.local.kv_cache import KVCache, LayerCache
from burnish.sampling.local.layout import GROUP_WIDTH, PagedLayout, padded, runs


class DecodeAttention:
    """Stores one new token of each sequence, and attends to all of its keys."""

    def __init__(
        self, kv_cache: KVCache, layout: PagedLayout, longest: tuple[int, int], hardware: Hardware
    ) -> None:
        """`longest` bounds a token's shared keys and its own. Plain torch pads to those."""
        self._cache, self._layout, self._hardware = kv_cache, layout, hardware
        self._longest = longest

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        stored, layout, hardware = self._cache.layers[layer], self._layout, self._hardware
        if (target := hardware.matmul.native) and supports_step_attention(query, value, options):
            pages = stored.addresses, layout.tables, block_manager.PAGE_TOKENS
            return step_attention(query, key, value, *pages, layout.positions, options, target)
        if uses_triton(hardware, query, value, options):
            from burnish.sampling.local.triton_attention import triton_attention

            return triton_attention(query, key, value, stored, layout, options, decoding=True)
        return _plain_decode(
            query, key, value, stored, layout, options, self._longest, hardware.matmul
        )


class PrefillAttention:
    """Attends from tokens whose keys are stored already, to the cached tokens before them."""

    def __init__(
        self,
        kv_cache: KVCache,
        tables: Indices,
        rows: Indices,
        positions: Indices,
        hardware: Hardware,
    ) -> None:
        self._cache, self._hardware, self._rows = kv_cache, hardware, rows
        self._image_tiles: list[tuple[tuple[int, slice, int], int]] = []
        self._layout = PagedLayout.of_prefill(tables, rows, positions, hardware.device)
        self._tiles = [
            (int(rows[tile[0]]), slice(tile[0], tile[-1] + 1), int(positions[tile[-1]]) + 1)
            for run in runs(rows)
            for tile in np.split(run, range(TILE_TOKENS, len(run), TILE_TOKENS))
        ]

    def add_images(
        self, tree: PrefixTree, tokens: Indices, looks_ahead: Callable[[AttentionOptions], bool]
    ) -> None:
        """Let an image's tokens see all of it in some layers. `tokens` are the pass's, in the tree.

        The start of an image may be cached, and was then computed with the same end.
        """
        self._looks_ahead = looks_ahead
        for run in tree.image_runs():
            if len(found := np.flatnonzero(np.isin(tokens, run))):
                row, stop = int(self._rows[found[0]]), int(tree.positions[run[-1]]) + 1
                tile = row, slice(found[0], found[-1] + 1), stop
                self._image_tiles.append((tile, len(run) - len(found)))

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        stored = self._cache.layers[layer]
        output = self._causal(query, key, value, stored, options)
        if self._image_tiles and self._looks_ahead(options):
            for tile, cached in self._image_tiles:
                output[:, tile[1]] = self._plain(query, stored, tile, options, False, cached)
        return output

    def _causal(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        stored: LayerCache,
        options: AttentionOptions,
    ) -> Tensor:
        layout, matmul = self._layout, self._hardware.matmul
        if uses_triton(self._hardware, query, value, options):
            from burnish.sampling.local.triton_attention import triton_attention

            return triton_attention(query, key, value, stored, layout, options, decoding=False)
        if (target := matmul.native) and supports_step_attention(query, value, options):
            indices = layout.tables, layout.rows, layout.positions, layout.groups
            pages = stored.addresses, indices, block_manager.PAGE_TOKENS
            return prefill_attention(query, key.shape[1], *pages, options, target)
        return torch.cat([self._plain(query, stored, tile, options) for tile in self._tiles], 1)

    def _plain(
        self,
        query: Tensor,
        stored: LayerCache,
        tile: tuple[int, slice, int],
        options: AttentionOptions,
        causal: bool = True,
        padding: int = 0,
    ) -> Tensor:
        """`padding` stands for an image's cached start, so that its end always rounds alike."""
        (row, tokens, stop), matmul = tile, self._hardware.matmul
        query = F.pad(query[:, :, tokens], (0, 0, padding, 0))
        at = torch.arange(stop, device=query.device)[None]
        position = at.T[-query.shape[2] :]
        visible = (at <= (position if causal else stop)) & (
            at > position - (options.window or stop)
        )
        slots = _slots(self._layout.tables[row, None], at)
        output, _ = _attend(query, stored, slots, visible[None], options, matmul)
        return output.transpose(1, 2)[:, padding:].to(query.dtype)


def _plain_decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    stored: LayerCache,
    layout: PagedLayout,
    options: AttentionOptions,
    longest: tuple[int, int],
    matmul: Matmul,
) -> Tensor:
    """Attend to a token's own keys and to its group's apart."""
    tables, _, positions, shared, groups = layout
    shared, window = shared[:, None], options.window or 2**30
    # A row that has ended stands at the first token that is its own, and rewrites what is there.
    is_padding, position = positions[:, None] < 0, positions[:, None].maximum(shared)
    slots = _slots(tables, position)[:, 0]
    pairs = zip(stored.read(slots), (key[0], value[0]), strict=True)
    stored.write(slots, *(old.where(is_padding, new) for old, new in pairs))
    sinks, options = options.sinks, replace(options, sinks=None)  # They join once.
    queries, (longest_shared, longest_own) = query[0].transpose(0, 1), longest
    # Padding repeats a key that exists, since an unused slot may hold a NaN, which would spread.
    at = position - torch.arange(min(longest_own, window), device=query.device)
    slots = _slots(tables, at.maximum(shared))
    by_key_head = queries.unflatten(1, (key.shape[1], -1))
    output, lse = _attend(by_key_head, stored, slots, (at >= shared)[:, None], options, matmul)
    output, lse = output.flatten(1, 2), lse.flatten(1)
    if longest_shared:
        members, first = groups.clamp(min=0), groups[:, 0]
        at = torch.arange(longest_shared, device=query.device)
        slots = _slots(tables[first], at.minimum(shared[first] - 1))
        visible = (at < shared[members]) & (at > position[members] - window)
        results = _attend(queries[members].transpose(1, 2), stored, slots, visible, options, matmul)
        # Each token finds its cell in the groups. The last entry takes those of the padding.
        cells = groups.new_zeros(len(position) + 1)
        cells[groups.flatten()] = torch.arange(groups.numel(), device=query.device)
        theirs, their_lse = (r.transpose(1, 2).flatten(0, 1)[cells[:-1]] for r in results)
        theirs = theirs.where(shared[..., None] > 0, 0)
        their_lse = their_lse.where(shared > 0, -torch.inf)
        output = output.lerp(theirs, (their_lse - lse).sigmoid()[..., None].to(output.dtype))
        lse = lse.logaddexp(their_lse)
    if sinks is not None:
        output = output * sink_scale(lse, sinks)[..., None]
    return output.to(query.dtype)[None]


def _attend(
    query: Tensor,
    stored: LayerCache,
    slots: Tensor,
    visible: Tensor,
    options: AttentionOptions,
    matmul: Matmul,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp. `slots` is [batch, keys]."""
    keys, values = (
        matmul.operand(states.unflatten(1, slots.shape).transpose(0, 1))
        for states in stored.read(slots.flatten())
    )
    keys = torch.cat([keys, values], -1) if options.is_latent else keys
    kernel = flash_cpu if supports_flash_cpu(query, values, options) else eager_attention
    bias = additive_mask(visible[:, None], keys.dtype if kernel is flash_cpu else torch.float32)
    return kernel(matmul.operand(query), keys, values, bias, options)


def _slots(tables: Tensor, positions: Tensor) -> Tensor:
    size = block_manager.PAGE_TOKENS
    return tables.gather(1, positions // size) * size + positions % size


class _Shape(NamedTuple):
    heads: int
    key_heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device
    softcap: float | None
    has_sinks: bool
    is_latent: bool


def uses_triton(
    hardware: Hardware, query: Tensor, value: Tensor, options: AttentionOptions
) -> bool:
    """Say whether the GPU's kernel serves a layer. It is first compared with plain torch."""
    sizes = query.shape[1], value.shape[1], query.shape[3], value.shape[3]
    kinds = options.softcap, options.sinks is not None, options.is_latent
    shape = _Shape(*sizes, query.dtype, query.device, *kinds)
    return hardware.compiles and _triton_passes_check(shape)


@cache
def _triton_passes_check(shape: _Shape) -> bool:
    generator, size = torch.Generator().manual_seed(0), block_manager.PAGE_TOKENS

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator).to(shape.device, shape.dtype)

    key_dim = shape.dim - shape.value_dim * shape.is_latent
    query, key = random(1, shape.heads, 3, shape.dim), random(1, shape.key_heads, 3, key_dim)
    value, sinks = random(1, shape.key_heads, 3, shape.value_dim), random(shape.heads)
    options = AttentionOptions(shape.dim**-0.5, 3 * size, shape.softcap, is_latent=shape.is_latent)
    options = replace(options, sinks=sinks) if shape.has_sinks else options
    earlier = (
        random(shape.key_heads, 8 * size, key_dim),
        random(shape.key_heads, 8 * size, shape.value_dim),
    )
    # Two sequences share two pages, and one of them is longer than the window.
    tables = np.array([[4, 1, 6, 2], [4, 1, 0, 0], [5, 3, 0, 0]])
    positions = np.array([3 * size + 1, 2 * size, size + 1])
    columns = (
        tables,
        np.arange(3),
        positions,
        [2 * size, 2 * size, 0],
        padded([[0, 1]], GROUP_WIDTH),
    )
    layout = PagedLayout(*(torch.tensor(column, device=shape.device) for column in columns))

    def results(is_plain: bool) -> list[Tensor]:
        stored = LayerCache(key, value, 8 * size)
        stored.write(torch.arange(8 * size, device=shape.device), *earlier)
        arguments = query, key, value, stored
        if is_plain:
            output = _plain_decode(*arguments, layout, options, (2 * size, 2 * size), Matmul())
            return [output, output, stored.keys, stored.values]
        from burnish.sampling.local.triton_attention import triton_attention

        prefill = PagedLayout.of_prefill(tables, np.arange(3), positions, shape.device)
        decoded = triton_attention(*arguments, layout, options, decoding=True)
        prefilled = triton_attention(*arguments, prefill, options, decoding=False)
        return [decoded, prefilled, stored.keys, stored.values]

    name = "the GPU's kernel for paged attention, and so without CUDA graphs"
    return passes_check(name, lambda: results(False), lambda: results(True))
