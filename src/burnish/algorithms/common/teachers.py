"""Get a teacher's log-probabilities of the student's tokens, from a local model or a server."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from burnish.algorithms.common.extra_models import vocabulary_error
from burnish.batch import Episode, TokenSequence
from burnish.models import ModelSpec
from burnish.models.logprobs import FrozenModel
from burnish.sampling.remote.logprobs import connect
from burnish.utils.calls import CallError, CallExecutor, CallFailure, public_url
from burnish.utils.errors import InputError, ServiceUnavailable, TrainingError

log = logging.getLogger(__name__)

Teacher = Callable[[Sequence[Episode]], list[Tensor | None]]
"""A function that returns None for each episode that it could not score."""

_CONCURRENT_REQUESTS, _RETRIES, _PROBED_TOKENS = 32, 4, 96


class LocalTeacher:
    def __init__(self, model: FrozenModel, temperature: float) -> None:
        self._model, self._temperature = model, temperature

    def __call__(self, episodes: Sequence[Episode]) -> list[Tensor | None]:
        # A student may sample a spare row of its embedding, which a smaller teacher lacks.
        known = [e for e in episodes if max(e.tokens) < self._model.policy.vocab_size]
        logprobs = self._model.score(known, self._temperature)
        if not all(row.isfinite().all() for row in logprobs):
            raise TrainingError("method.teacher: its log-probabilities are not finite.")
        found = dict(zip(known, logprobs, strict=True))
        return [found.get(episode) for episode in episodes]


class RemoteTeacher:
    def __init__(
        self, url: str, student: ModelSpec, closing: ExitStack, key_variable: str | None = None
    ) -> None:
        """A server does not list its vocabulary, so it is asked to read some of the student's."""
        tokenizer, tokens = student.tokenizer, student.tokens
        spread = range(0, len(tokenizer), max(1, len(tokenizer) // _PROBED_TOKENS))
        text = tokenizer.decode([*sorted({*tokens.template_token_ids, *tokens.stop_ids}), *spread])
        ids = tokenizer.encode(text, add_special_tokens=False)
        try:
            self.server = connect(url, key_variable)
            closing.callback(self.server.close)
            if self.server.tokenize(text)[-len(ids) :] != ids:
                cause = "it splits a sample of text into other ids"
                raise vocabulary_error("method.teacher", self.server.model, cause)
            self.server.logprobs(ids[:2], 1)
        except CallError as error:
            raise InputError(f"method.teacher: {public_url(url)} {error}.") from None
        self._executor = CallExecutor(_CONCURRENT_REQUESTS, self.server.timeout, _RETRIES)

    def __call__(self, episodes: Sequence[Episode]) -> list[Tensor | None]:
        """If it scores nothing even after retries, there is nothing to learn, so the run stops."""
        distinct = list(dict.fromkeys(episode.sequences for episode in episodes))
        results = self._executor.map([partial(self._score, sequences) for sequences in distinct])
        if failures := [result for result in results if isinstance(result, CallFailure)]:
            cause = f"method.teacher: {self.server.name} {failures[0].reason}."
            if len(failures) == len(results):
                raise ServiceUnavailable(
                    f"{cause} Once it is back, the same command resumes the run."
                )
            log.warning("%s %d responses are left out.", cause, len(failures))
        found = {s: r for s, r in zip(distinct, results, strict=True) if isinstance(r, Tensor)}
        return [found.get(episode.sequences) for episode in episodes]

    def _score(self, sequences: Sequence[TokenSequence]) -> Tensor:
        logprobs = []
        for sequence in sequences:
            first, last = sequence.targets[0], sequence.targets[-1]
            scored = self.server.logprobs(sequence.tokens[: last + 1], first)
            logprobs += [scored[target - first] for target in sequence.targets]
        return torch.tensor(logprobs, dtype=torch.float64)
