"""The forward pass of a decoding step, padded to a few shapes that are each captured as a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.models import Policy
from burnish.models.attention import AttentionOptions
from burnish.models.compiler import passes_check
from burnish.models.cpu_kernels.decode import SKINNY_ROWS, supports_step_attention
from burnish.models.recurrent import Convolution, Scan
from burnish.models.recurrent.cpu import supports_cpu_kernel
from burnish.sampling.local import recurrence
from burnish.sampling.local.adapters import AdapterStack
from burnish.sampling.local.block_manager import BlockTable
from burnish.sampling.local.fused_linear import Copies, fused_projections
from burnish.sampling.local.graphs import CpuGraph, CudaGraph, may_capture
from burnish.sampling.local.invariance import Invariance
from burnish.sampling.local.kv_cache import KVCache, page_indices
from burnish.sampling.local.latent_attention import LatentAttention
from burnish.sampling.local.layout import GROUP_WIDTH, PagedLayout, group_by_prefix
from burnish.sampling.local.paged_attention import DecodeAttention, uses_triton
from burnish.sampling.local.sequence import SequenceState
from burnish.sampling.local.state_cache import DISCARDED, ZEROS, StateCache
from burnish.sampling.local.token_sampler import TokenSampler

_ROW_MULTIPLE = {"cpu": 16, "cuda": 64}  # Fewer rows than this are padded to a power of two.
_MIN_TABLE_PAGES = 1024  # A wide table costs little, and a wider one needs new graphs.
# A CPU's graph is cheap to record, and holds on to every intermediate result.
_KEEPS_GRAPHS, _RECORDS_CALLS = ("cuda",), ("cpu",)


class DecodeStep:
    """A step's inputs, which are overwritten in place, since its graph knows their addresses."""

    def __init__(self, rows: int, pages: int, groups: int, device: torch.device) -> None:
        self._by_row = torch.zeros(7, rows, dtype=torch.int64, device=device)
        self.tokens, positions, shared, self.shifts, self.adapters = self._by_row[:5].unbind()
        self.reads, self.writes = self._by_row[5:].unbind()  # These are slots of recurrent states.
        tables, members = positions.new_zeros(rows, pages), positions.new_zeros(groups, GROUP_WIDTH)
        indices = torch.arange(rows, device=device)
        self.layout = PagedLayout(tables, indices, positions, shared, members)
        self.longest = 0, 0
        self.wants_graph = False
        self.graph: CpuGraph | CudaGraph | None = None

    def load(self, by_row: Sequence[Sequence[int]], tables: Tensor, groups: Tensor) -> None:
        padded = np.zeros(self._by_row.shape, dtype=np.int64)
        padded[1], padded[5], padded[6] = -1, ZEROS, DISCARDED
        padded[:, : len(tables)] = by_row
        self._by_row.copy_(torch.from_numpy(padded))
        self.layout.tables[: len(tables), : tables.shape[1]] = tables
        self.layout.groups.fill_(-1)[: len(groups)] = groups

    def advance(self, tokens: Tensor, ends: Tensor) -> None:
        """Go on to the next token without the host. A row that ends becomes padding."""
        self.tokens[: len(tokens)] = tokens
        positions = self.layout.positions[: len(tokens)]
        positions.copy_((positions + 1).masked_fill_(ends | (positions < 0), -1))
        self.writes[: len(tokens)].masked_fill_(ends, DISCARDED)


class DecodeSteps:
    """Runs decoding steps. On CUDA, a graph lasts while the weights stay where they are."""

    def __init__(self, policy: Policy, kv_cache: KVCache) -> None:
        self._policy, self._kv_cache = policy, kv_cache
        self.states = StateCache(policy.hardware.device)
        self.latent = LatentAttention(policy)
        self._adapters = AdapterStack(policy)
        self._captures = may_capture(policy)
        self._steps: dict[tuple[int, int], DecodeStep] = {}
        self._addresses: list[int] = []
        self._invariance: Invariance | None = None
        self._copies: Copies | None = {} if policy.hardware.device.type in _KEEPS_GRAPHS else None

    @property
    def adapters(self) -> AdapterStack:
        return self._adapters

    @adapters.setter
    def adapters(self, adapters: AdapterStack) -> None:
        self._adapters, self._steps = adapters, {}

    @property
    def invariance(self) -> Invariance | None:
        return self._invariance

    @invariance.setter
    def invariance(self, invariance: Invariance | None) -> None:
        self._invariance, self._steps = invariance, {}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Prepare the weights as they are now, for a block."""
        policy = self._policy
        addresses = [tensor.data_ptr() for tensor in chain(policy.parameters(), policy.buffers())]
        if addresses != self._addresses:
            self._addresses, self._steps = addresses, {}
        try:
            with fused_projections(policy, self._copies, lambda: bool(self._invariance)):
                yield
        finally:
            if self._copies is None:
                self._steps = {}

    def add_layer(self, query: Tensor, value: Tensor, options: AttentionOptions) -> None:
        """A graph needs a kernel for every layer: plain torch pads to lengths that change."""
        self._require_kernel(uses_triton, supports_step_attention, query, value, options)

    def add_recurrent_layer(self, layer: nn.Module, inputs: Convolution | Scan) -> None:
        """This needs a kernel too: plain torch would keep the address of states that move."""
        self.states.add_layer(layer, inputs)
        self._require_kernel(recurrence.uses_triton, supports_cpu_kernel, inputs)

    def prepare(
        self,
        rows: Sequence[SequenceState],
        tables: Sequence[BlockTable],
        state_slots: Mapping[SequenceState, int],
        count: int,
    ) -> DecodeStep:
        """Return the first of `count` steps."""
        device, vision = self._policy.hardware.device, self._policy.vision
        pages, (shared, groups) = page_indices(tables), group_by_prefix(tables)
        if self._captures and (device.type == "cuda" or len(rows) <= SKINNY_ROWS):
            multiple = _ROW_MULTIPLE[device.type]
            size = min(_power_of_two(len(rows)), len(rows) + -len(rows) % multiple)
            size = max(size, 2) if device.type == "cuda" else size  # Compiled kernels need two.
            shape = size, _power_of_two(max(pages.shape[1], _MIN_TABLE_PAGES))
            if shape not in self._steps:
                self._steps[shape] = DecodeStep(*shape, max(1, size // 2), device)
                self._steps[shape].wants_graph = True
            step = self._steps[shape]
        else:
            step = DecodeStep(len(rows), pages.shape[1], max(1, len(groups)), device)
        positions = [row.length - 1 for row in rows]
        by_row = (
            [row.tokens[-1] for row in rows],
            positions,
            shared.tolist(),
            [vision.shift(row.request.images) if vision else 0 for row in rows],
            self._adapters.indices([row.adapter for row in rows]),
            *2 * [[state_slots.get(row, DISCARDED) for row in rows]],
        )
        step.load(by_row, torch.from_numpy(pages), torch.from_numpy(groups))
        step.longest = int(shared.max()), int((positions - shared).max()) + count
        return step

    def run(self, step: DecodeStep) -> Tensor:
        """Return each row's final hidden state, which is valid until the next call."""
        if step.graph:
            return step.graph.replay()
        if step.wants_graph and step.tokens.device.type in _RECORDS_CALLS:
            step.graph = CpuGraph(lambda: self._forward(step))
            return step.graph.output
        if step.wants_graph and self._captures:
            writes = step.writes.clone()
            step.writes.fill_(DISCARDED)  # Capturing runs the step several times.
            self._captures = passes_check(
                "CUDA graphs", lambda: self._capture(step), lambda: [self._forward(step)]
            )
            step.writes.copy_(writes)
            step.graph = step.graph if self._captures else None
        return step.graph.replay() if step.graph else self._forward(step)

    def hidden(self, *args: Any, **inputs: Any) -> Tensor:
        with self._invariance.model if self._invariance else nullcontext():
            return self._policy.hidden(*args, **inputs)

    def draw(self, sampler: TokenSampler, hidden: Tensor, adapters: Tensor) -> Tensor:
        with self._invariance.drawing if self._invariance else nullcontext():
            return sampler.draw(self._adapters.logits(hidden, adapters))

    def _require_kernel(
        self, on_cuda: Callable[..., bool], on_cpu: Callable[..., bool], *inputs: object
    ) -> None:
        hardware = self._policy.hardware
        if hardware.device.type == "cuda":
            self._captures &= on_cuda(hardware, *inputs)
        else:
            self._captures &= bool(
                hardware.matmul.native and not hardware.compiles and on_cpu(*inputs)
            )

    def _capture(self, step: DecodeStep) -> list[Tensor]:
        graphs = (other.graph for other in self._steps.values())
        sibling = next((graph for graph in graphs if isinstance(graph, CudaGraph)), None)
        step.graph = CudaGraph(lambda: self._forward(step), sibling)
        return [step.graph.replay()]

    def _forward(self, step: DecodeStep) -> Tensor:
        hardware = self._policy.hardware
        attention = DecodeAttention(self._kv_cache, step.layout, step.longest, hardware)
        recur = recurrence.DecodeRecurrence(self.states, step.reads, step.writes, hardware)
        positions = (step.layout.positions + step.shifts).clamp(min=0)
        attend = self.latent.absorbing(attention, self._adapters, step.adapters)
        with self._adapters.applied(step.adapters), self.latent.compressed():
            return self.hidden(step.tokens, positions, attend, recur)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
