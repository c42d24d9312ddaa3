"""The requests that every engine takes, and the responses that it returns."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from burnish.batch import Image
from burnish.batch.episode import Routing


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled. A temperature of 0 is greedy."""

    max_new_tokens: int
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0

    @property
    def scoring_temperature(self) -> float:
        """Return the temperature of the reported log-probabilities, which is 1 when greedy."""
        return self.temperature or 1.0


@dataclass(frozen=True)
class Request:
    """A prompt with its images, and one seed for each response, its only source of randomness."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]
    images: tuple[Image, ...] = ()
    allowed: tuple[int, ...] | None = None
    """If given, tokens are drawn only from these ids."""
    top_logprobs: int = 0
    """The local engine's rows record this many of the likeliest tokens at each step."""


@dataclass(frozen=True)
class Response:
    """The sampled tokens, with the stop token if there is one.

    `logprobs` are over the full vocabulary, after temperature and before top-p, top-k and
    penalties. `entropy` is that distribution's, summed over the tokens, if the engine knows it.
    """

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    stop_reason: Literal["stop", "length"]
    weight_version: int
    """The version of the weights that gave its first token."""
    entropy: float | None = None
    routing: Routing | None = field(default=None, compare=False, repr=False)
    """It covers the prompt, and all sampled tokens but the last."""
    later_versions: tuple[tuple[int, int], ...] = ()
    """Each position at which newer weights took over, with their version."""
    forced: tuple[int, ...] = ()
    """The positions of the tokens that a constraint chose, which are not trained."""

    @classmethod
    def of(
        cls, tokens: Sequence[int], logprobs: Sequence[float], params: SamplingParams, version: int
    ) -> Self:
        """Return a finished response, whose last token decides the stop reason."""
        stopped = tokens[-1] in params.stop_ids
        return cls(tuple(tokens), tuple(logprobs), "stop" if stopped else "length", version)

    @property
    def content_tokens(self) -> tuple[int, ...]:
        """The tokens without the stop token."""
        return self.tokens[:-1] if self.stop_reason == "stop" else self.tokens

    def followed_by(self, rest: "Response") -> "Response":
        """Return this response, continued by one whose prompt ends with it."""
        start, version = len(self.tokens), self.weight_versions[-1]
        later = ((0, rest.weight_version),) * (rest.weight_version != version) + rest.later_versions
        known = self.entropy is not None and rest.entropy is not None
        return replace(
            rest,
            tokens=self.tokens + rest.tokens,
            logprobs=self.logprobs + rest.logprobs,
            weight_version=self.weight_version,
            entropy=(self.entropy or 0) + (rest.entropy or 0) if known else None,
            later_versions=self.later_versions + tuple((start + i, v) for i, v in later),
            forced=self.forced + tuple(start + i for i in rest.forced),
        )

    @property
    def weight_versions(self) -> list[int]:
        """The version of the weights that gave each token."""
        versions = [self.weight_version] * len(self.tokens)
        for start, version in self.later_versions:
            versions[start:] = [version] * (len(versions) - start)
        return versions

    @property
    def trained(self) -> list[bool]:
        """Whether each token is the policy's own choice."""
        forced = set(self.forced)
        return [position not in forced for position in range(len(self.tokens))]


Sample = Callable[[Sequence[Request], SamplingParams], list[list[Response]]]


def continued_prompt(prompt: tuple[int, ...], earlier: Sequence[tuple[int, ...]]) -> int | None:
    """Return the index of the prompt of which this is a later turn. `earlier` is sorted."""
    index = bisect_left(earlier, prompt) - 1
    return index if index >= 0 and prompt[: len(earlier[index])] == earlier[index] else None
