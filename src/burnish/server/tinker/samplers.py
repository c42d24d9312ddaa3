"""Every session's samples in shared batches, each with the adapter that it names."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from burnish.models import Policy
from burnish.sampling import Adapter, LocalEngine
from burnish.sampling.local.engine import cache_tokens_for
from burnish.server.tinker.memory import PREFILL_TOKENS, Memory
from burnish.server.tinker.sample import Sample
from burnish.trainer import SharedBase

MAX_ADAPTERS = 8
"""This many are loaded at once. Every row's products grow with the number that are in use."""


@dataclass(eq=False)
class _Weights:
    """An adapter that the base's engine applies, or else an engine with the adapter built in."""

    engine: LocalEngine
    adapter: Adapter | None = None
    serving: ExitStack = field(default_factory=ExitStack)


class Samplers:
    def __init__(
        self, base: SharedBase, memory: Memory, reply: Callable[[int, bytes | Exception], None]
    ) -> None:
        self._base, self._memory, self._reply = base, memory, reply
        self._loaded: dict[Path | None, _Weights] = {}  # The least recently used is first.
        self._inflight: dict[str | None, Path] = {}
        self._waiting: dict[int, Sample] = {}
        self._running: dict[int, Sample] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, id: int, sample: Sample) -> None:
        sample.adapter = self._inflight.get(sample.spec.follows, sample.adapter)
        self._waiting[id] = sample

    def remember(self, folder: Path, policy: Policy) -> None:
        """Copy what has just been saved there, which spares reading it back."""
        if (adapter := Adapter.of_policy(policy)) and self._make_room():
            self._loaded[folder] = _Weights(self._weights(None).engine, adapter)

    def follow(self, client: str, folder: Path) -> None:
        """Give a client's in-flight samplers new weights, also in the middle of a response."""
        self._inflight[client] = folder
        for id, sample in [*self._waiting.items(), *self._running.items()]:
            if sample.spec.follows == client:
                sample.pause()
                sample.adapter = folder
                self._waiting = {id: self._running.pop(id, sample)} | self._waiting

    def cancel(self, session: str, error: Exception) -> None:
        for id, sample in [*self._waiting.items(), *self._running.items()]:
            if sample.spec.session == session:
                self._end(id, error)

    def free_caches(self) -> None:
        if not self._running:
            self._memory.release("cache")
            for weights in self._loaded.values():
                weights.engine.clear()

    def step(self) -> None:
        self._admit()
        engines = {id: self._loaded[each.adapter].engine for id, each in self._running.items()}
        for engine in dict.fromkeys(engines.values()):
            with self._failing(*(id for id in engines if engines[id] is engine)):
                engine.step()
        for id, sample in [*self._running.items()]:
            with self._failing(id):
                if (result := sample.result()) is not None:
                    self._end(id, result)

    def _admit(self) -> None:
        """Start the oldest sample of the key that has the fewest running, while there is room."""
        while self._waiting:
            running = self._running.values()
            lengths = [length for sample in running for length in sample.lengths]
            if len(lengths) >= self._memory.slots:
                return
            shares = Counter(sample.spec.owner for sample in running for _ in sample.lengths)
            id, sample = min(self._waiting.items(), key=lambda item: shares[item[1].spec.owner])
            tokens = cache_tokens_for(sorted([*lengths, *sample.lengths])[-self._memory.slots :])
            with self._failing(id):
                if not self._memory.claim_cache(tokens, may_wait=bool(lengths)):
                    return
                if sample.adapter not in self._loaded and not self._make_room():
                    return
                self._start(id, sample)

    def _start(self, id: int, sample: Sample) -> None:
        weights = self._weights(sample.adapter)
        if weights.adapter and weights.adapter not in weights.engine.adapters:
            used = [self._loaded[each.adapter].adapter for each in self._running.values()]
            weights.engine.set_adapters([*dict.fromkeys(filter(None, used)), weights.adapter])
        self._running[id] = self._waiting.pop(id)
        sample.start(weights.engine, weights.adapter)

    def _weights(self, folder: Path | None) -> _Weights:
        weights = self._loaded.pop(folder) if folder in self._loaded else self._load(folder)
        self._loaded[folder] = weights
        return weights

    def _load(self, folder: Path | None) -> _Weights:
        policy = self._base.load_frozen(folder)
        if folder and (adapter := Adapter.of_policy(policy)):
            return _Weights(self._weights(None).engine, adapter)
        weights = _Weights(LocalEngine(policy, self._memory.slots, PREFILL_TOKENS))
        weights.serving.enter_context(weights.engine.serving(weight_version=0))
        return weights

    def _make_room(self) -> bool:
        """Return whether one more adapter can be loaded, after unloading an idle one if need be."""
        folders = [folder for folder in self._loaded if folder]
        busy = {sample.adapter for sample in self._running.values()}
        idle = [folder for folder in folders if folder not in busy]
        if len(folders) >= MAX_ADAPTERS and idle:
            self._loaded.pop(idle[0]).serving.close()
        return len(folders) < MAX_ADAPTERS or bool(idle)

    @contextmanager
    def _failing(self, *ids: int) -> Iterator[None]:
        """End these samples if the block fails. The others go on."""
        try:
            yield
        except Exception as error:
            for id in ids:
                self._end(id, error)

    def _end(self, id: int, result: bytes | Exception) -> None:
        (self._running.pop(id, None) or self._waiting.pop(id)).close()
        self._reply(id, result)
