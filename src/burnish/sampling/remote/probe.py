"""Check by a trial response, before the first rollout, that servers compute the trainer's model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from burnish.batch import Episode, TokenSequence
from burnish.sampling.protocol import Response, SamplingParams
from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.client import GenerateRequest, WeightSnapshot
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.replica import EngineFailure
from burnish.sampling.remote.weight_sync import ServedModel
from burnish.utils.errors import InputError, NonFiniteError

_TEXT, _TOKENS = "1 + 2 =", 16
# In nats a token. Rounding stays well below it.
_GAP_OF_ANOTHER_MODEL = 0.5
_GAP_FROM_UNIFORM = 0.1
_COLD = 0.01


class Probe:
    def __init__(self, spec: EngineSpec, model: ServedModel) -> None:
        self._spec, self._model = spec, model
        self.tokens = tuple(spec.model.tokenizer.encode(_TEXT) or [0])

    def check_zeros(self, pool: ReplicaPool, zeros: WeightSnapshot) -> None:
        """Zeros make all tokens alike. The real weights could be those that a server had anyway."""
        request = GenerateRequest(self.tokens[:1], seed=0, limit=1)
        uniform = -math.log(self._spec.model.vocabulary)
        for replica, response in zip(pool.replicas, _greedy(pool, zeros, request), strict=True):
            if abs(response.logprobs[0] - uniform) > _GAP_FROM_UNIFORM:
                raise EngineFailure.of(f"{replica.name} ignores weights that come by {zeros.route}")

    def check_arrival(self, pool: ReplicaPool, weights: WeightSnapshot) -> None:
        request = self._request(_TOKENS)
        for replica, response in zip(pool.replicas, _greedy(pool, weights, request), strict=True):
            if not self._agrees(request.prompt, response, 1.0):
                cause = f"after a sync by {weights.route}, its log-probabilities differ"
                raise EngineFailure.of(f"{replica.name} computes another model: {cause}")

    def check_logprobs_mode(
        self, pool: ReplicaPool, weights: WeightSnapshot, params: SamplingParams
    ) -> None:
        """A cold sample is all but certain, which shows only in tempered log-probabilities."""
        mode_error = CLIENTS[self._spec.config.name].logprobs_mode_error
        if not (mode_error(params, True) or mode_error(params, False)):
            return
        request = GenerateRequest(self.tokens[:1], seed=0, limit=1)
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

    def check_model(
        self, pool: ReplicaPool, weights: WeightSnapshot, params: SamplingParams
    ) -> None:
        """Compare log-probabilities, since labels cannot show that an adapter has another base."""
        request = self._request(min(_TOKENS, params.max_new_tokens))
        responses = pool.sample_on_each(weights, request, replace(params, stop_ids=frozenset()))
        for replica, response in zip(pool.replicas, responses, strict=True):
            if not self._agrees(request.prompt, response, params.scoring_temperature):
                raise InputError(
                    f"engine: {replica.name} computes another model than the one in training: "
                    "their log-probabilities are far apart. Start it on "
                    f"{self._spec.model.base.name}."
                )

    def _request(self, limit: int) -> GenerateRequest:
        limit = min(limit, self._spec.longest - 1)
        return GenerateRequest(self.tokens[: self._spec.longest - limit], seed=0, limit=limit)

    def _agrees(self, prompt: Sequence[int], response: Response, temperature: float) -> bool:
        if max(response.tokens) >= self._spec.model.vocabulary:
            return False
        episode = Episode.from_sequences([TokenSequence.of_response(prompt, response.tokens)])
        pairs = zip(self._model.logprobs(episode, temperature), response.logprobs, strict=True)
        return fmean(abs(a - b) for a, b in pairs) <= _GAP_OF_ANOTHER_MODEL


def _greedy(pool: ReplicaPool, weights: WeightSnapshot, request: GenerateRequest) -> list[Response]:
    try:
        return pool.sample_on_each(weights, request, SamplingParams(request.limit, temperature=0))
    except NonFiniteError as error:
        raise EngineFailure.of(f"after a sync by {weights.route}, {error}") from None
