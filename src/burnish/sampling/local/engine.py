"""The local engine, which takes requests at any time and batches them continuously."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch

from burnish.models import Policy
from burnish.models.runtime import release_memory
from burnish.sampling.local import block_manager
from burnish.sampling.local.adapters import Adapter, AdapterStack
from burnish.sampling.local.block_manager import pages_for
from burnish.sampling.local.invariance import Invariance, find_invariance
from burnish.sampling.local.model_runner import ModelRunner, UnpackedRunner
from burnish.sampling.local.prompt_scores import PromptScores, score_prompt
from burnish.sampling.local.recurrent_runner import RecurrentRunner
from burnish.sampling.local.sequence import SequenceState, TokenFilter
from burnish.sampling.protocol import Request, Response, SamplingParams
from burnish.sampling.session import Job, Session
from burnish.utils import interrupt

log = logging.getLogger(__name__)

# A prefill streams all the weights however few rows join, so a queue waits until this much is free.
_ADMIT_WHEN_FREE = 1 / 8
# A GPU runs this many steps ahead of the host. A row that ends keeps its slot until then.
_STEPS_PER_READ = 16
_PROBE = (3, 4, 5, 6, 7)  # The prompt with which invariance is checked.
_SPARE_PAGES = 2  # Besides its own, a row needs the partly filled pages that it is copied from.


def cache_tokens_for(lengths: Iterable[int]) -> int:
    """Return the size of a cache that holds sequences of these lengths, with nothing shared."""
    return sum(pages_for(length) + _SPARE_PAGES for length in lengths) * block_manager.PAGE_TOKENS


@dataclass(frozen=True, eq=False)
class Generation:
    """The future of a request's responses. Waiting for it runs the engine, for all requests."""

    _engine: "LocalEngine"
    rows: list[SequenceState]

    def done(self) -> bool:
        return all(row.finished for row in self.rows)

    def cancel(self) -> None:
        for row in self.rows:
            row.cancelled |= not row.finished

    def raise_if_failed(self) -> None:
        if error := next((row.error for row in self.rows if row.error), None):
            self.cancel()
            raise error

    def stream(self) -> Iterator[list[SequenceState]]:
        """Yield the rows whenever they may have gained tokens. Closing this cancels them."""
        try:
            while True:
                with self._engine.lock:
                    if not self.done():
                        self._engine.step()
                    is_done = self.done()
                self.raise_if_failed()
                yield self.rows
                if is_done:
                    return
        finally:
            self.cancel()

    def result(self) -> list[Response]:
        deque(self.stream(), maxlen=0)
        if any(row.cancelled for row in self.rows):
            raise CancelledError
        return [row.response() for row in self.rows]


class LocalEngine:
    """Generates `slots` responses at a time, and reads `prefill_tokens` of prompts in one pass.

    The KV cache grows to what its busiest moment would need if nothing were shared, or to
    `cache_tokens` if that is more. Within that, it keeps finished sequences for later requests.

    It has no thread of its own. So the same requests in the same order form the same batches, and
    give the same bits. With an `invariance`, so do requests in any order.
    """

    def __init__(
        self, policy: Policy, slots: int, prefill_tokens: int, cache_tokens: int = 0
    ) -> None:
        self.policy, self.slots, self._cache_tokens = policy, slots, cache_tokens
        self._sizes = slots, prefill_tokens
        self.lock = threading.RLock()  # Any thread may run a step, but only one at a time.
        runner = RecurrentRunner if policy.is_recurrent else ModelRunner
        self._runner = (runner if policy.supports_packing else UnpackedRunner)(
            policy, prefill_tokens
        )
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []
        self._weight_version: int | None = None  # It has one only inside `serving`.
        self._cached_version: int | None = None
        self.session = LocalSession(self)

    @property
    def adapters(self) -> Sequence[Adapter]:
        return self._runner.steps.adapters.adapters

    @property
    def cache_bytes(self) -> int:
        return self._runner.cache_bytes

    @property
    def cache_limit(self) -> int:
        """Return the number of tokens to which the cache may grow, until it is busier."""
        return max(self._runner.blocks.budget * block_manager.PAGE_TOKENS, self._cache_tokens)

    @cached_property
    def invariance(self) -> Invariance | None:
        """Return the way to make this model batch-invariant on this device, if there is one."""

        def agrees(invariance: Invariance, check: AbstractContextManager[object]) -> bool:
            probe = LocalEngine(self.policy, 1, self._runner.prefill_tokens)
            probe.set_invariance(invariance)

            def sample(prompt: tuple[int, ...], count: int) -> Response:
                probe.clear()
                params = SamplingParams(count, temperature=0)
                return probe.submit(Request(prompt, (0,)), params).result()[0]

            with probe.serving(weight_version=0):
                with check:
                    decoded = sample(_PROBE, 2)
                prefilled = sample((*_PROBE, decoded.tokens[0]), 1)
            return decoded.logprobs[1:] == prefilled.logprobs

        with self.lock:
            return find_invariance(self.policy, agrees)

    def set_invariance(self, invariance: Invariance | None) -> None:
        """Switch kernels, and drop the cache, since the earlier ones rounded it differently."""
        if invariance is not self._runner.steps.invariance:
            self.clear()
            self._runner.steps.invariance = invariance

    def keep_cached(self, sequences: int, length: int) -> None:
        """Let the cache hold this many sequences, which may be waiting between their turns."""
        pages = pages_for(cache_tokens_for([length]) * min(sequences, self.slots))
        self._runner.blocks.budget = max(self._runner.blocks.budget, pages)

    @contextmanager
    def serving(self, weight_version: int, keep_cache: bool = False) -> Iterator["LocalSession"]:
        """Sample from the weights as they are now. They must not change during the block.

        Unfinished requests go on in the next block, which reads their tokens again. The cache is
        freed for training, unless it is kept for another block with the same weights.
        """
        if not (keep_cache and weight_version == self._cached_version):
            self.clear()
        self.policy.eval()
        try:
            with self._runner.steps.serving(), self.policy.reuse_image_features():
                self._weight_version = weight_version
                yield self.session
        finally:
            with self.lock:
                self._weight_version, self._cached_version = None, weight_version
                if not keep_cache:
                    self.clear()

    def clear(self) -> None:
        """Free the cache. Running rows wait again, with the tokens that they have."""
        with self._running_model():
            self._waiting.extendleft(reversed(self._running))
            self._running = []
            self._runner.clear()

    def set_adapters(self, adapters: Sequence[Adapter]) -> None:
        """Replace the adapters that requests may name. Rows of any other are cancelled."""
        with self.lock:
            for row in (*self._running, *self._waiting):
                row.cancelled |= row.adapter not in (None, *adapters)
            self._runner.steps.adapters = AdapterStack(self.policy, adapters)
            self._runner.blocks.keep_only([None, *adapters])

    def submit(
        self,
        request: Request,
        params: SamplingParams,
        adapter: Adapter | None = None,
        token_filter: TokenFilter | None = None,
    ) -> Generation:
        """Queue a request, from any thread. A filter needs a request with one seed."""
        if adapter and adapter not in self.adapters:
            raise ValueError("the engine has not been given this adapter")
        if request.allowed is not None:
            mask = torch.zeros(self.policy.vocab_size, dtype=torch.bool)
            mask[list(request.allowed)] = True
            token_filter = lambda tokens: mask  # noqa: E731
        rows = [
            SequenceState(request, seed, params, adapter, token_filter) for seed in request.seeds
        ]
        self._waiting.extend(rows)
        return Generation(self, rows)

    def score_prompt(
        self, request: Request, targets: torch.Tensor, top_k: int, adapter: Adapter | None = None
    ) -> PromptScores:
        """Score other tokens at a prompt's last positions, at once and in a pass of its own."""
        with self._running_model():
            stack = self._runner.steps.adapters
            return score_prompt(self.policy, stack, adapter, request, targets, top_k)

    def step(self) -> None:
        """Start waiting rows if there is room, or else give the running ones more tokens."""
        with self._running_model():
            if self._weight_version is None:
                raise RuntimeError("the engine runs only inside its serving block")
            interrupt.check()
            try:
                self._advance(self._weight_version)
                return
            except BaseException as error:
                running = self._running
                self.clear()  # Pages may be listed as cached that were never written.
                if not isinstance(error, torch.OutOfMemoryError):
                    raise
                failure = error.with_traceback(None)  # That would keep the pass's tensors alive.
            if self.slots > 1:
                self.slots //= 2
                self._runner.prefill_tokens //= 2
                log.warning("Out of memory. Going on with %d responses at a time.", self.slots)
            else:  # This row is too large by itself, so the others were not at fault.
                running[0].error = failure
                self.slots, self._runner.prefill_tokens = self._sizes
            release_memory()

    @contextmanager
    def _running_model(self) -> Iterator[None]:
        """Inference mode is faster, but kernels would be compiled a second time for it."""
        with self.lock, torch.inference_mode(not self.policy.hardware.compiles), torch.no_grad():
            yield

    def _advance(self, weight_version: int) -> None:
        self._retire()
        if admitted := self._admit():
            for row in admitted:
                row.continue_with(weight_version)
            needed = cache_tokens_for(row.length + row.remaining for row in self._running)
            self._runner.blocks.budget = pages_for(max(self.cache_limit, needed))
            self._runner.start(admitted)
        elif self._running:
            self._runner.decode(self._running, self._steps_before_reading())
        self._retire()

    def _admit(self) -> list[SequenceState]:
        slots, running = self.slots if self.policy.supports_packing else 1, len(self._running)
        if slots - running >= min(slots * _ADMIT_WHEN_FREE, len(self._waiting)):
            while self._waiting and len(self._running) < slots:
                if not (row := self._waiting.popleft()).finished:
                    self._running.append(row)
        return self._running[running:]

    def _retire(self) -> None:
        rows, self._running = self._running, []
        for row in rows:
            if row.finished:
                self._runner.finish(row)
            else:
                self._running.append(row)

    def _steps_before_reading(self) -> int:
        """A CPU loses nothing by reading each token, and a filter needs to."""
        hardware, rows = self.policy.hardware, self._running
        if hardware.reads_are_free or any(row.token_filter for row in rows):
            return 1
        return min(_STEPS_PER_READ, max(row.remaining for row in rows))


class LocalSession(Session):
    """It outlasts a block of `serving`, so an unfinished job goes on with the next weights."""

    def __init__(self, engine: LocalEngine) -> None:
        super().__init__()
        self._engine: LocalEngine = weakref.proxy(engine)  # A cycle would keep the model in memory.
        self._running: dict[Job, list[Generation]] = {}

    @property
    def needs_lockstep(self) -> bool:
        on_cpu = self._engine.policy.hardware.device.type == "cpu"
        repeats = on_cpu or torch.are_deterministic_algorithms_enabled()
        return repeats and not self._engine.invariance

    def step(self) -> bool:
        engine = self._engine
        for job in (submitted := [*self._take_submitted()]):
            self._running[job] = [engine.submit(request, job.params) for request in job.requests]
        for job in [job for job in self._running if job.future.done()]:
            for generation in self._running.pop(job):
                generation.cancel()
        if not self._running:
            return False
        # Only an episode's turns come at times that differ from run to run.
        has_turns = any(job.episodes for job in self._running)
        engine.set_invariance(engine.invariance if has_turns else None)
        for job in submitted:
            if job.episodes:
                engine.keep_cached(job.episodes, job.longest)
        engine.step()
        for job, generations in list(self._running.items()):
            if all(generation.done() for generation in generations):
                del self._running[job]
                rows = [generation.rows for generation in generations]
                error = next((row.error for group in rows for row in group if row.error), None)
                job.finish(error or [[row.response() for row in group] for group in rows])
        return True
