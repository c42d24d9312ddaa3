"""Sample from a model in training on vLLM or SGLang, which get its weights before each use."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Protocol

from burnish.batch import Episode, TokenSequence
from burnish.models.moe.routing import find_routers
from burnish.models.shape import meta_model
from burnish.sampling import Request, Response, SamplingParams, Session
from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.adapter_check import check_adapter
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.client import GenerateRequest, ImagePrompt, WeightSnapshot
from burnish.sampling.remote.images import image_prompt
from burnish.sampling.remote.launch import open_pool
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.session import RemoteSession
from burnish.sampling.remote.weight_sync import WeightSync
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

_PROBE_TEXT, _PROBE_TOKENS = "1 + 2 =", 16
# In nats a token. Rounding stays well below it.
_GAP_OF_ANOTHER_MODEL = 0.5
_COLD = 0.01


class ServedModel(Protocol):
    """The model in training."""

    def save_weights(self, folder: Path) -> None: ...
    def logprobs(self, episode: Episode, temperature: float) -> list[float]: ...
    def make_room(self, release_cache: bool) -> None: ...


class RemoteEngine:
    def __init__(
        self, spec: EngineSpec, model: ServedModel, slots: int, closing: ExitStack
    ) -> None:
        self.spec, self._model, self._slots, self._closing = spec, model, slots, closing
        self.weight_sync = WeightSync(spec, model.save_weights)
        closing.callback(self.weight_sync.clear)
        self._pool: ReplicaPool | None = None
        self._checked: set[SamplingParams] = set()
        self._adapter_checked = self._lacked_routing = False
        routers = find_routers(meta_model(spec.model)) if spec.model.replays_routing else None
        self._routing = routers[1] if routers else None
        self._probe = tuple(spec.model.tokenizer.encode(_PROBE_TEXT) or [0])

    @contextmanager
    def serving(
        self, version: int, params: SamplingParams | None, stored: tuple[Path, int] | None
    ) -> Iterator[Session]:
        """Send the model's weights, or `stored` ones with their version, and take requests.

        The weights are sent each time. Their version does not show that a server has lost them in
        its sleep, or that the trainer has gone back to a checkpoint.
        """
        sleeps, params = self.spec.sleeps, params or self.spec.params
        assert params is not None
        if reason := CLIENTS[self.spec.config.name].unsupported_sampling(params):
            raise InputError(f"{reason}.")
        copy, version = stored or (None, version)
        weights = self.weight_sync.publish(version, copy)
        self._model.make_room(release_cache=sleeps)  # Servers wake into what torch keeps cached.
        self._pool = pool = self._pool or self._connect(weights, params)
        pool.load(weights, wake=sleeps)
        if not stored and (kind := replace(params, max_new_tokens=1)) not in self._checked:
            self._check_logprobs_mode(pool, weights, params)
            self._check_model(pool, weights, params)
            self._checked.add(kind)
            self._model.make_room(release_cache=False)  # The check brought its weights back.
        if weights.is_adapter and not self._adapter_checked:
            scratch = weights.folder.parent
            self._adapter_checked = check_adapter(pool, weights, self._probe[0], scratch)
        session = RemoteSession(pool, weights, self._with_images, self._with_checked_routing)
        yield session
        session.drain()  # The weights must not change under a request.
        if sleeps:
            pool.sleep()

    def _with_images(self, request: Request) -> ImagePrompt:
        self.spec.check_images()
        assert self.spec.model.processor is not None
        return image_prompt(request, self.spec.model.processor)

    def _with_checked_routing(self, request: Request, response: Response) -> Response:
        tokens = len(request.prompt) + len(response.tokens) - 1
        routing = self._routing.checked(response.routing, tokens) if self._routing else None
        if self._routing and routing is None and not self._lacked_routing:
            self._lacked_routing = True
            log.warning(
                "A response from %s came %s, so it is trained with the trainer's own. Replaying "
                "needs vLLM with --enable-return-routed-experts. Or set model.router_replay=false.",
                self.spec.config.name,
                "without its routing" if response.routing is None else "with impossible routing",
            )
        return replace(response, routing=routing)

    def _connect(self, weights: WeightSnapshot, params: SamplingParams) -> ReplicaPool:
        spec = self.spec
        return open_pool(
            spec.config,
            spec.model,
            spec.hardware,
            self._closing,
            owner=weights.owner,
            slots=self._slots,
            longest=spec.longest,
            log_dir=spec.folder,
            weights=weights,
            sampling=params,
            context=spec.context,
            sleeps=spec.sleeps,
            shares_gpus=spec.shares_gpus,
            returns_routing=self._routing is not None,
        )

    def _check_logprobs_mode(
        self, pool: ReplicaPool, weights: WeightSnapshot, params: SamplingParams
    ) -> None:
        """A cold sample is all but certain, which shows only in tempered log-probabilities."""
        mode_error = CLIENTS[self.spec.config.name].logprobs_mode_error
        if not (mode_error(params, True) or mode_error(params, False)):
            return
        request = GenerateRequest(self._probe[:1], seed=0, limit=1)
        greedy, cold = (
            pool.sample_on_each(weights, request, SamplingParams(1, temperature=temperature))
            for temperature in (0.0, _COLD)
        )
        for replica, plain, tempered in zip(pool.replicas, greedy, cold, strict=True):
            if advice := mode_error(params, tempered.logprobs[0] > 0.9 * plain.logprobs[0]):
                raise InputError(
                    f"engine: with these sampling settings, {replica.name} reports other "
                    f"log-probabilities than training needs. Start it {advice}."
                )

    def _check_model(
        self, pool: ReplicaPool, weights: WeightSnapshot, params: SamplingParams
    ) -> None:
        """Compare log-probabilities, since labels cannot show that an adapter has another base."""
        limit = min(_PROBE_TOKENS, params.max_new_tokens)
        prompt = self._probe[: max(1, self.spec.longest - limit)]
        request = GenerateRequest(prompt, seed=0, limit=limit)
        responses = pool.sample_on_each(weights, request, replace(params, stop_ids=frozenset()))
        for replica, response in zip(pool.replicas, responses, strict=True):
            known = max(response.tokens) < self.spec.model.vocabulary
            if not known or self._gap(prompt, response, params) > _GAP_OF_ANOTHER_MODEL:
                raise InputError(
                    f"engine: {replica.name} computes another model than the one in training: "
                    "their log-probabilities are far apart. Start it on "
                    f"{self.spec.model.base.name}."
                )

    def _gap(self, prompt: Sequence[int], response: Response, params: SamplingParams) -> float:
        episode = Episode.from_sequences([TokenSequence.of_response(prompt, response.tokens)])
        trained = self._model.logprobs(episode, params.scoring_temperature)
        return fmean(abs(a - b) for a, b in zip(trained, response.logprobs, strict=True))
