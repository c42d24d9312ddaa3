"""The public sampler, which follows a trainer's weights with any engine."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from burnish.batch import Image
from burnish.batch.episode import Routing, token_ids
from burnish.config.engine import EngineConfig
from burnish.config.loader import validate
from burnish.config.recipe import offload_conflicts
from burnish.config.schema import DEFAULT_NEW_TOKENS, SamplingConfig
from burnish.data import Encoder
from burnish.models.runtime import without_progress_bars
from burnish.sampling import Engine, LocalEngine, Request, Response, SamplingParams, Session
from burnish.sampling.protocol import continued_prompt
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.engine import RemoteEngine
from burnish.templates import Message
from burnish.trainer.config import MAX_SLOTS, TrainerConfig
from burnish.trainer.routing_replay import routing_key
from burnish.trainer.served_worker import ServedWorker
from burnish.trainer.worker import Worker
from burnish.utils.errors import InputError
from burnish.utils.seeds import derive_seed


@dataclass(frozen=True)
class SampledResponse:
    text: str
    """All that the model wrote, without special tokens."""
    prompt: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    """The sampled ids, with the stop token if there is one."""
    logprobs: list[float] = field(repr=False)
    """Their log-probabilities after temperature, and before top-p, top-k and penalties."""
    message: Message = field(repr=False)
    """The response as the next message of a chat, with its reasoning and tool calls apart."""
    stop_reason: Literal["stop", "length"]
    temperature: float
    weight_version: int
    routing: Routing | None = field(default=None, compare=False, repr=False)
    """The experts of each token that the model read, as [tokens, layers with experts, top-k]."""
    routed_by: str | None = field(default=None, compare=False, repr=False)


class Sampler:
    """Samples from a trainer's current weights. Get one from `Trainer.sampler`."""

    def __init__(self, worker: Worker, encoder: Encoder, engine: Engine | RemoteEngine) -> None:
        self._worker, self._encoder, self._engine = worker, encoder, engine
        self._last_prompts: list[tuple[int, ...]] = []
        self.servers = engine if isinstance(engine, RemoteEngine) else None

    def sample(
        self,
        prompts: Sequence[Any],
        n: int = 1,
        *,
        seed: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stop_ids: Sequence[int] | None = None,
        **settings: Any,
    ) -> list[list[SampledResponse]]:
        """Return `n` responses to each prompt, which is a list of ids, a list of messages or text.

        `settings` are the keys of a recipe's `sampling` section. The same seed and weights give
        the same responses. Without a seed, each call derives a new one from the trainer's.
        """
        if not isinstance(n, int) or n < 1:
            raise InputError(f"n: it must be a whole number of at least 1, not {n!r}.")
        if isinstance(prompts, str):
            raise InputError("prompts: expected a list of prompts. Put a single one in brackets.")
        encoded = [self._encode(f"prompts[{i}]", prompt, tools) for i, prompt in enumerate(prompts)]
        params = self._params(settings, max((len(ids) for ids, _ in encoded), default=0), stop_ids)
        seed = self._worker.next_sampling_seed() if seed is None else operator.index(seed)
        requests = [
            Request(ids, tuple(derive_seed(seed, index, sample) for sample in range(n)), images)
            for index, (ids, images) in enumerate(encoded)
        ]
        keep_cache = self._keeps_cache(requests)
        with without_progress_bars(), self.serving(params, keep_cache=keep_cache) as sample:
            groups = sample(requests, params)
        return [
            [self._decode(request, response, params, tools) for response in group]
            for request, group in zip(requests, groups, strict=True)
        ]

    @contextmanager
    def serving(
        self,
        params: SamplingParams | None = None,
        weights: tuple[Path, int] | None = None,
        keep_cache: bool = False,
    ) -> Iterator[Session]:
        """Prepare the weights once, and yield a session that samples from them.

        Servers are checked for `params`, and get `weights` in place of the trainer's if given.
        """
        version = self._worker.optimizer.steps
        if isinstance(self._engine, RemoteEngine):
            with self._engine.serving(version, params, weights) as session:
                yield session
            return
        parallel = self._worker.config.parallel
        parts = parallel.offloaded
        if parts:
            self._worker.on_every_rank(Worker.onload_weights)
        with self._engine.serving(version, keep_cache) as session:
            # Unless the weights are sharded, the engine reads the trainer's own.
            if parts and (parallel.shards_params or "weights" not in parts):
                self._worker.on_every_rank(Worker.offload)
            yield session

    def _keeps_cache(self, requests: Sequence[Request]) -> bool:
        """Let only a later turn reuse the last call's cache, so that other calls repeat exactly.

        The caller's own model keeps none, since they may edit its weights at any time.
        """
        if isinstance(self._engine, RemoteEngine) or self._worker.config.model.loaded:
            return False
        last, self._last_prompts = self._last_prompts, sorted(r.prompt for r in requests)
        if all(continued_prompt(request.prompt, last) is None for request in requests):
            self._engine.clear()
        return True

    def _encode(
        self, label: str, prompt: Any, tools: Any
    ) -> tuple[tuple[int, ...], tuple[Image, ...]]:
        is_chat = isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)
        if isinstance(prompt, str) or is_chat:
            encoded = self._encoder.encode_prompt(prompt, tools)
            return encoded.tokens, encoded.images
        self._worker.config.check_ids(ids := token_ids(prompt, label), label)
        return ids, ()

    def _params(
        self, settings: Mapping[str, Any], longest: int, stop_ids: Sequence[int] | None
    ) -> SamplingParams:
        config, checked = self._worker.config, validate(SamplingConfig, settings, "sample")
        room, limit = config.max_length - longest, checked.max_new_tokens
        limit = max(1, min(DEFAULT_NEW_TOKENS, room)) if limit == "auto" else limit
        if limit > room:
            raise InputError(
                f"max_new_tokens: {limit} tokens after a prompt of {longest} exceed max_length, "
                f"which is {config.max_length}."
            )
        stops = config.model.tokens.stop_ids if stop_ids is None else frozenset(stop_ids)
        return SamplingParams(**checked.model_dump() | {"max_new_tokens": limit}, stop_ids=stops)

    def _decode(
        self, request: Request, response: Response, params: SamplingParams, tools: Any
    ) -> SampledResponse:
        reply = self._encoder.parser.parse_tokens(request.prompt, response.content_tokens, tools)
        return SampledResponse(
            text=reply.text,
            prompt=list(request.prompt),
            tokens=list(response.tokens),
            logprobs=list(response.logprobs),
            message=reply.message,
            stop_reason=response.stop_reason,
            temperature=params.scoring_temperature,
            weight_version=response.weight_version,
            routing=response.routing,
            routed_by=routing_key(self._worker.config.model),
        )


def check_engine(
    settings: Mapping[str, Any], config: TrainerConfig, closing: ExitStack
) -> EngineConfig | EngineSpec:
    """Check the settings that a user gives to `Trainer.sampler`."""
    engine = validate(EngineConfig, settings, "engine")
    if config.model.value_head:
        raise InputError("This model has a value head, so it writes no text.")
    for name in engine.changed("lag", "max_staleness", "lockstep"):
        raise InputError(f"engine.{name} is for recipes. A loop decides itself when it samples.")
    if conflict := next(offload_conflicts(config.parallel, engine), None):
        raise InputError(f"{conflict}.")
    if not engine.is_server:
        return engine
    spec = EngineSpec(
        config=engine,
        model=config.model,
        hardware=config.hardware,
        folder=Path(closing.enter_context(TemporaryDirectory(prefix="burnish-engine-"))),
        longest=config.max_length,
        context=config.max_length,
        per_node=config.per_node,
    )
    spec.check()
    return spec


def build_engine(
    engine: EngineConfig | EngineSpec, worker: Worker, closing: ExitStack
) -> Engine | RemoteEngine:
    """Servers start on first use, and stop with `closing`."""
    config, settings = worker.config, engine.config if isinstance(engine, EngineSpec) else engine
    slots = MAX_SLOTS[config.hardware.device.type] if settings.slots == "auto" else settings.slots
    if worker.policy.routers and not worker.policy.supports_packing:
        worker.policy.routers.give_up("this model runs one sequence at a time")
    if isinstance(engine, EngineSpec):
        return RemoteEngine(engine, ServedWorker(worker), slots, closing)
    if config.parallel.processes == 1:
        local = LocalEngine(worker.policy, slots, config.micro_batch_tokens)
        return worker.engines.setdefault(slots, local)
    from burnish.trainer.parallel.sampling import DataParallelSampler

    return DataParallelSampler(worker, slots, config.micro_batch_tokens)
