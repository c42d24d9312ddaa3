"""Sample an evaluation's responses, from a cache on disk or from an engine started on demand."""

import json
import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import xxhash
from huggingface_hub import snapshot_download

from burnish.config.engine import EngineConfig
from burnish.data.sources import stable_json
from burnish.evaluation.eval_model import EvalModel
from burnish.evaluation.tasks import EvalTask
from burnish.models.files.location import Location, report_load_errors
from burnish.models.load import frozen_estimate, load_frozen
from burnish.models.memory import MemoryEstimate
from burnish.models.runtime import release_memory, reusing_memory
from burnish.sampling import LocalEngine, Request, Response, SamplingParams, Session
from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.adapter_check import check_adapter
from burnish.sampling.remote.checks import check_takes_images
from burnish.sampling.remote.client import LABEL_PREFIX, ImagePrompt, WeightSnapshot
from burnish.sampling.remote.images import image_prompt
from burnish.sampling.remote.launch import needs_rounding, open_pool
from burnish.sampling.remote.session import RemoteSession
from burnish.sampling.session import BlockingSession
from burnish.storage.atomic import atomic_write_text
from burnish.utils.errors import InputError, report_write_errors

log = logging.getLogger(__name__)

_MAX_SLOTS = {"cpu": 128, "mps": 64, "cuda": 512}
_PREFILL_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
_SERVER_SLOTS = 256
# The KV cache gets this much of the memory that the weights and the sampler's copies leave.
_KV_CACHE_FRACTION = 0.5
_FORMAT_VERSION = 1


@dataclass
class LazyEngine:
    """An engine that starts when a response is first missing from the cache, which may be never."""

    model: EvalModel
    config: EngineConfig
    tasks: Sequence[EvalTask]
    folder: Path
    stack: ExitStack
    _local: LocalEngine | None = field(default=None, init=False)
    _session: Session | None = field(default=None, init=False)

    @property
    def identity(self) -> tuple[str, ...]:
        """All that decides a request's tokens. A server's arguments may quantize the model."""
        return self.model.precision, self.config.name, self.model.weights, *self.config.args

    def slots(self, task: EvalTask) -> int:
        """Return the batch size. It ignores how much memory is free, so a resume has the same."""
        if self.config.slots != "auto":
            return self.config.slots
        if self.config.is_server:
            return _SERVER_SLOTS
        hardware, memory = self.model.hardware, self._memory
        room = _KV_CACHE_FRACTION * (hardware.memory_bytes - 2 * memory.weights)
        fitting = max(1, int(room // max(1, memory.cache_bytes(task.longest, states=2))))
        return min(_MAX_SLOTS[hardware.device.type], 1 << (fitting.bit_length() - 1))

    def session(self, task: EvalTask) -> Session:
        """An episode's turns depend on the user's code, so they are not cached."""
        if task.generator.multi_turn:
            return self._started(task)
        return BlockingSession(partial(self._sample, task))

    def _sample(
        self, task: EvalTask, requests: Sequence[Request], params: SamplingParams
    ) -> list[list[Response]]:
        """Return responses. A cache file is named by all that decides them, so none is stale."""
        inputs = [[r.prompt, r.seeds, [image.digest for image in r.images]] for r in requests]
        settings = asdict(params) | {"stop_ids": sorted(params.stop_ids)}
        key = stable_json([_FORMAT_VERSION, repr(self.identity), settings, inputs])
        path = self.folder / "drawn" / f"{xxhash.xxh3_128_hexdigest(key)}.json"
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(path.read_bytes())["tokens"]
            return [[_cached_response(tokens, params) for tokens in group] for group in stored]
        groups = self._started(task)(requests, params)
        with report_write_errors(path):
            path.parent.mkdir(exist_ok=True)
        tokens = [[response.tokens for response in group] for group in groups]
        content = {"format_version": _FORMAT_VERSION, "tokens": tokens}
        atomic_write_text(path, json.dumps(content, separators=(",", ":")))
        return groups

    def _started(self, task: EvalTask) -> Session:
        if self._session is None:
            self._session = self._start_servers() if self.config.is_server else self._start_local()
        if self._local:
            self._local.slots = self.slots(task)
            self._local.clear()  # A resume lacks earlier batches' KV cache, and must round alike.
        return self._session

    def _start_local(self) -> Session:
        log.info("Loading %s.", self.model.name)
        self.stack.callback(self._release)
        device = self.model.hardware.device.type
        policy = load_frozen(self.model.source, device)
        self._local = LocalEngine(policy, 1, _PREFILL_TOKENS[device])
        self.stack.enter_context(reusing_memory())
        return self.stack.enter_context(self._local.serving(weight_version=0))

    def _start_servers(self) -> Session:
        base, adapter = self.model.source.base, self.model.source.adapter
        owner = f"{LABEL_PREFIX}{uuid.uuid4().hex[:8]}"
        pool = open_pool(
            self.config,
            self.model.source,
            self.model.hardware,
            self.stack,
            owner=owner,
            slots=self.slots(self.tasks[0]),
            longest=max(task.longest for task in self.tasks),
            log_dir=self.folder,
            takes_images=_has_images(self.tasks),
        )
        label = f"{owner}-model"
        weights = WeightSnapshot(Path(base.name), label, owner, version=0, is_adapter=False)
        if self.config.url and not pool.serves(base.name, pinned=bool(base.commit)):
            log.info("Sending the weights of %s to the servers.", base.name)
            weights = replace(weights, folder=_download(base))
            pool.load(weights, wake=False)
        else:
            for replica in pool.replicas:
                replica.serves_original_weights = True
        if adapter:
            label = f"{owner}-adapter"
            weights = replace(weights, folder=_download(adapter), label=label, is_adapter=True)
            pool.load(weights, wake=False)
            check_adapter(pool, weights, self.tasks[0].problems[0].tokens[0], self.folder)
        return RemoteSession(pool, weights, self._with_images)

    def _with_images(self, request: Request) -> ImagePrompt:
        assert self.model.source.processor is not None
        return image_prompt(request, self.model.source.processor)

    def _release(self) -> None:
        self._local = self._session = None
        release_memory()

    @cached_property
    def _memory(self) -> MemoryEstimate:
        return frozen_estimate(self.model.source, self.model.hardware)


def check_servable(model: EvalModel, engine: EngineConfig, tasks: Sequence[EvalTask]) -> None:
    source, settings, client = model.source, model.source.settings, CLIENTS[engine.name]
    if _has_images(tasks):
        check_takes_images(source, engine.name)
    unsupported = source.adapter and settings.lora and client.unservable_in(settings.lora)
    altered = settings.config or settings.quantization == "nf4" or source.tokens.new
    if unsupported or altered or needs_rounding(source.base, model.hardware.dtype):
        raise InputError(
            f"engine: a server would not compute {model.name} as it was trained. Use the local "
            "engine, or evaluate what `burnish export --merge` makes of it."
        )
    reason = client.unsupported_lora(model.hardware.device.type, model.precision)
    if reason and source.adapter and engine.starts_servers:
        raise InputError(f"{reason}.")


def _has_images(tasks: Sequence[EvalTask]) -> bool:
    return any(problem.images for task in tasks for problem in task.problems)


def _download(location: Location) -> Path:
    if not location.commit:
        return Path(location.name)
    with report_load_errors(location.name):
        wanted = ["*.safetensors", "*.json"]
        return Path(snapshot_download(location.name, allow_patterns=wanted, **location.hub_kwargs))


def _cached_response(tokens: list[int], params: SamplingParams) -> Response:
    """Rebuild a response without its log-probabilities, which no score uses."""
    stopped = tokens[-1] in params.stop_ids
    return Response(tuple(tokens), (0.0,) * len(tokens), "stop" if stopped else "length", 0)
