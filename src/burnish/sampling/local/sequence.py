"""The state of a response that is being generated."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from burnish.batch.episode import Routing
from burnish.batch.images import contents
from burnish.sampling.local.adapters import Adapter
from burnish.sampling.protocol import Request, Response, SamplingParams

TokenFilter = Callable[[Sequence[int]], Tensor]
"""This returns a mask of the tokens that may come next. It is called once a token, in order."""


class SequenceState:
    def __init__(
        self,
        request: Request,
        seed: int,
        params: SamplingParams,
        adapter: Adapter | None = None,
        token_filter: TokenFilter | None = None,
    ) -> None:
        self.request, self.params, self.adapter = request, params, adapter
        self.token_filter = token_filter
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_tokens: list[list[int]] = []
        self.top_logprobs: list[list[float]] = []
        self.entropy = 0.0
        self.routing: Routing | None = None
        self.weight_version = 0  # These weights gave its first token.
        self.later_versions: dict[int, int] = {}  # From these positions on, those weights did.
        self.cancelled = False  # If its reader sets this, it gains no tokens in later steps.
        self.error: Exception | None = None
        self._random = np.random.default_rng(seed)
        self._uniforms: list[float] = []

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def context(self) -> tuple[int, ...]:
        """Return the prompt and the tokens so far."""
        return self.request.prompt + tuple(self.tokens)

    @property
    def cache_key(self) -> tuple[int, ...]:
        """Return the context, in which each image's placeholders identify that image."""
        return contents(self.context, self.request.images)

    @property
    def remaining(self) -> int:
        return self.params.max_new_tokens - len(self.tokens)

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.params.stop_ids

    @property
    def finished(self) -> bool:
        return self.stopped or self.remaining <= 0 or self.cancelled or self.error is not None

    def continue_with(self, weight_version: int) -> None:
        """Record the weights that give its next tokens."""
        if not self.tokens:
            self.weight_version = weight_version
        elif weight_version != [self.weight_version, *self.later_versions.values()][-1]:
            self.later_versions[len(self.tokens)] = weight_version

    def uniforms(self, count: int) -> list[float]:
        """Return the random numbers of its next tokens. Token i always gets the seed's i-th."""
        start = len(self.tokens)
        if (missing := start + count - len(self._uniforms)) > 0:
            self._uniforms += self._random.random(max(missing, 64)).tolist()
        return self._uniforms[start : start + count]

    def response(self) -> Response:
        response = Response.of(self.tokens, self.logprobs, self.params, self.weight_version)
        later = tuple(self.later_versions.items())
        return replace(response, entropy=self.entropy, routing=self.routing, later_versions=later)
