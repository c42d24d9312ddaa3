"""Run the model on the paged cache: prefill what is not cached, and decode."""

import inspect
import logging
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from burnish.batch import PrefixTree
from burnish.batch.packing import Indices
from burnish.models import Policy
from burnish.models.attention import AttentionOptions
from burnish.models.fast_path import differs
from burnish.models.recurrent import Recurrence
from burnish.models.vision.encoder import TextInputs
from burnish.sampling.local import block_manager
from burnish.sampling.local.block_manager import BlockManager, BlockTable, Tokens
from burnish.sampling.local.decode_step import DecodeSteps
from burnish.sampling.local.kv_cache import KVCache, page_indices, slots_of
from burnish.sampling.local.paged_attention import PrefillAttention
from burnish.sampling.local.routing_cache import RoutingCache
from burnish.sampling.local.sequence import SequenceState
from burnish.sampling.local.token_sampler import TokenSampler
from burnish.utils.errors import first_line

log = logging.getLogger(__name__)


class Prefilled(NamedTuple):
    """A sequence in a prefill."""

    key: Tokens
    table: BlockTable
    cached: int  # This many of its tokens are not computed again.
    new_pages: list[int]
    places: Indices  # These say where the others are in the pass.


class ModelRunner:
    def __init__(self, policy: Policy, prefill_tokens: int) -> None:
        self.policy, self.prefill_tokens = policy, prefill_tokens
        self.kv_cache = KVCache(policy.hardware.device)
        self.routing = RoutingCache(policy)
        self.steps = DecodeSteps(policy, self.kv_cache)
        self.blocks = BlockManager()
        self._tables: dict[SequenceState, BlockTable] = {}
        self._state_slots: dict[SequenceState, int] = {}

    @property
    def cache_bytes(self) -> int:
        return self.kv_cache.nbytes + self.steps.states.nbytes

    def clear(self) -> None:
        """Forget all sequences, and free the cache."""
        self.blocks, self._tables, self._state_slots = BlockManager(), {}, {}
        self.kv_cache.resize(0)

    def start(self, rows: Sequence[SequenceState]) -> None:
        """Read what is not cached of the rows' contexts, and draw one token for each."""
        blocks, first_with = self.blocks, dict[Hashable, SequenceState]()
        firsts = [first_with.setdefault((row.adapter, row.cache_key), row) for row in rows]
        # All are looked up first, so that none evicts what another needs.
        cached = {row: self._look_up(row) for row in first_with.values()}
        for batch in self._prefill_batches(cached):
            for row, table in zip(batch, self._prefill(batch), strict=True):
                blocks.release(cached[row])
                cached[row] = table
        prompts = [cached[first] for first in firsts]
        self._fork(rows, prompts)
        hidden = [prompt.hidden for prompt in prompts if prompt.hidden is not None]
        for table in cached.values():
            blocks.release(table)
        self._draw_one(rows, torch.stack(hidden))

    def decode(self, rows: Sequence[SequenceState], count: int) -> None:
        """Draw `count` tokens for each row, or fewer if it ends. The device is read only once."""
        tables = [self._tables[row] for row in rows]
        for row, table in zip(rows, tables, strict=True):
            self.blocks.reserve(table, row.length + min(count, row.remaining) - 1)
        self.kv_cache.resize(self.blocks.size)
        step = self.steps.prepare(rows, tables, self._state_slots, count)
        sampler = TokenSampler(rows, count, self.policy.vocab_size, self.policy.hardware)
        with self.routing.decoding(rows, tables, len(step.tokens)) as keep_routing:
            for drawn in range(1, count + 1):
                hidden = self.steps.run(step)[: len(rows)]
                keep_routing()
                tokens = self.steps.draw(sampler, hidden, step.adapters[: len(rows)])
                if drawn < count:
                    step.advance(tokens, sampler.ends(tokens))
        sampler.read_back()

    def finish(self, row: SequenceState) -> None:
        """Keep the row's pages for later turns. Its last token was never read."""
        row.routing = self.routing.read(row, self._tables[row])
        self.blocks.release(self._tables.pop(row), () if row.error else row.cache_key[:-1])

    def _look_up(self, row: SequenceState) -> BlockTable:
        return self._match(row.adapter, row.cache_key)

    def _match(self, weights: Hashable, tokens: Tokens) -> BlockTable:
        """Return the longest cached prefix from which the model can go on."""
        return self.blocks.match(weights, tokens)

    def _recurrence(self, rows: Sequence[Prefilled], tokens: int) -> Recurrence | None:
        return None

    def _fork(self, rows: Sequence[SequenceState], prompts: Sequence[BlockTable]) -> None:
        tables = [self.blocks.fork(prompt) for prompt in prompts]
        self._copy_last_pages(prompts, tables)
        self._tables.update(zip(rows, tables, strict=True))

    def _prefill_batches(
        self, cached: Mapping[SequenceState, BlockTable]
    ) -> list[list[SequenceState]]:
        batches: list[list[SequenceState]] = []
        for adapter in dict.fromkeys(row.adapter for row in cached):
            room = 0
            for row, table in cached.items():
                if row.adapter is adapter and (table.length < row.length or table.hidden is None):
                    if (unread := max(1, row.length - table.length)) > room:
                        batches.append([])
                        room = self.prefill_tokens
                    batches[-1].append(row)
                    room -= unread
        return batches

    def _prefill(self, rows: Sequence[SequenceState]) -> list[BlockTable]:
        """Cache the rows' contexts, which have one adapter, with their final hidden states."""
        policy, blocks, size = self.policy, self.blocks, block_manager.PAGE_TOKENS
        keys = [row.cache_key for row in rows]
        # The last token of each is always computed, since its hidden state is not known.
        cached = [self._match(rows[0].adapter, key[:-1]) for key in keys]
        inserted = [blocks.insert(prefix, key) for prefix, key in zip(cached, keys, strict=True)]
        tables = [table for table, _ in inserted]
        images = [row.request.images for row in rows]
        tree = PrefixTree.of([row.context for row in rows], images=images)
        # A token of the tree is computed by the first sequence that lacks it.
        owner = np.full(len(tree), -1)
        for index in reversed(range(len(rows))):
            owner[tree.paths[index][cached[index].length :]] = index
        new = np.flatnonzero(owner >= 0)
        # Only the paged kernel rounds as decoding does.
        if is_paged := len(new) < len(tree) or bool(self.steps.invariance):
            new = new[np.argsort(owner[new], kind="stable")]
        place = np.zeros(len(tree), dtype=np.int64)
        place[new] = np.arange(len(new))

        slots, tokens, copied = [np.empty(0, dtype=np.int64)], [new[:0]], []
        for prefix, (table, pages), path in zip(cached, inserted, tree.paths, strict=True):
            if pages:
                start = max(pages[0] * size, prefix.length)
                slots.append(slots_of(table, start, table.length))
                tokens.append(place[path[start:]])
            if prefix.length // size in pages:
                copied.append((prefix, table))
        self._copy_last_pages([prefix for prefix, _ in copied], [table for _, table in copied])
        sequences = [
            Prefilled(key, table, prefix.length, pages, place[path[prefix.length :]])
            for key, prefix, (table, pages), path in zip(
                keys, cached, inserted, tree.paths, strict=True
            )
        ]
        recur = self._recurrence(sequences, len(new))
        for prefix in cached:
            blocks.release(prefix)
        targets, sources = (self._tensor(np.concatenate(parts)) for parts in (slots, tokens))
        latent, adapter = self.steps.latent, self._adapter_indices(rows[:1])
        if is_paged:
            layout = page_indices(tables), owner[new], tree.positions[new]
            paged = PrefillAttention(self.kv_cache, *layout, policy.hardware)
            if tree.images and policy.vision:
                paged.add_images(tree, new, policy.vision.looks_ahead)
            attention = latent.absorbing(paged, self.steps.adapters, adapter)
        else:
            attention = latent.expanding(policy.tree_attention(tree))

        stored_by: Any = WeakIdKeyDictionary()  # Layers may share another's keys and values.

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            source = stored_by.get(key) if stored_by.get(key) is stored_by.get(value) else None
            if layer not in self.kv_cache.layers:
                self.kv_cache.add_layer(layer, key, value, source)
                self.steps.add_layer(*latent.as_cached(layer, query, key, value, options))
            if source is None:
                stored_by[key] = stored_by[value] = layer
                states = (states[0].index_select(1, sources) for states in (key, value))
                self.kv_cache.layers[layer].write(targets, *states)
            return attention(layer, query, key, value, options)

        inputs = TextInputs(self._tensor(tree.tokens[new]), self._tensor(tree.positions[new]))
        if tree.images:
            if not policy.vision:
                raise ValueError("this model reads no images")
            inputs = policy.vision.inputs(tree, new)
        recording = self.routing.prefilling(len(new), targets, sources)
        with self.steps.adapters.applied(adapter), latent.compressed(), recording:
            hidden = self.steps.hidden(
                inputs.tokens, inputs.positions, store_and_attend, recur, **inputs.extras
            )
        ends = hidden[self._tensor(place[[path[-1] for path in tree.paths]])]
        for table, state in zip(tables, ends, strict=True):
            table.hidden = state.clone()
        return tables

    def _copy_last_pages(
        self, sources: Sequence[BlockTable], targets: Sequence[BlockTable]
    ) -> None:
        """Copy the tokens that each source has after its last full page."""
        spans = [(s.length - s.length % block_manager.PAGE_TOKENS, s.length) for s in sources]
        self.kv_cache.resize(self.blocks.size)
        slots = [
            [slots_of(table, *span) for table, span in zip(tables, spans, strict=True)]
            for tables in (sources, targets)
        ]
        self.kv_cache.copy(*slots)
        self.routing.copy(*slots)

    def _draw_one(self, rows: Sequence[SequenceState], hidden: Tensor) -> None:
        sampler = TokenSampler(rows, 1, self.policy.vocab_size, self.policy.hardware)
        self.steps.draw(sampler, hidden, self._adapter_indices(rows))
        sampler.read_back()

    def _adapter_indices(self, rows: Sequence[SequenceState]) -> Tensor:
        return self._tensor(self.steps.adapters.indices([row.adapter for row in rows]))

    def _tensor(self, indices: object) -> Tensor:
        return torch.as_tensor(indices, device=self.policy.hardware.device)


class UnpackedRunner(ModelRunner):
    """Decodes one response at a time through the model's own cache, where it cannot pack."""

    _ARGUMENTS = ("cache", "cache_params", "past_key_values")
    _cache: Any = None

    def clear(self) -> None:
        self._cache = None

    def start(self, rows: Sequence[SequenceState]) -> None:
        self.decode(rows, 1)

    def decode(self, rows: Sequence[SequenceState], count: int) -> None:
        (row,) = rows
        if row.request.images:
            raise ValueError("this model reads no images")
        # A model that hands back no cache reads its whole sequence again.
        unread = row.context if self._cache is None else row.tokens[-1:]
        with self.steps.adapters.applied(self._adapter_indices(rows)):
            hidden, self._cache = self._read(unread, self._cache, self._cache_works)
        self._draw_one(rows, hidden)

    def finish(self, row: SequenceState) -> None:
        self.clear()

    def _read(self, tokens: Sequence[int], cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
        """Return the last token's hidden state, and the model's cache after it."""
        model = self.policy.text_model
        accepted = inspect.signature(model.forward).parameters
        name = next((name for name in self._ARGUMENTS if name in accepted), "cache")
        output = model(self._tensor([tokens]), use_cache=use_cache, **{name: cache})
        caches = (part for part in output.values() if isinstance(part, Cache) and use_cache)
        return output[0][:, -1], next(caches, None)

    @cached_property
    def _cache_works(self) -> bool:
        """Some caches fail, as one with fewer layers than its model does, or change the result."""
        tokens = [token % self.policy.vocab_size for token in range(3, 15)]
        expected = self.policy.text_model(self._tensor([tokens]), use_cache=False)[0][0, 8:]
        try:
            states, cache = [], self._read(tokens[:8], None, True)[1]
            for token in tokens[8:] if cache is not None else ():
                hidden, cache = self._read([token], cache, True)
                states.append(hidden)
            if not states or not differs(torch.cat(states), expected, expected.dtype):
                return bool(states)
            reason = "it changes the results"
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = first_line(error)
        log.warning("This model samples without its cache, which is slower still: %s.", reason)
        return False
