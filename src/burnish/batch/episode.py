"""The token ids that the trainer learns from, with what a loss needs to know about them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.batch.images import Image, contents
from burnish.utils.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]
Routing = NDArray[np.integer[Any]]
"""The experts that a sampler chose for a sequence's first tokens, as [tokens, layers, top-k]."""


@dataclass(frozen=True)
class TokenSequence:
    tokens: tuple[int, ...]
    trained: tuple[bool, ...]
    images: tuple[Image, ...] = ()
    """The images, in the order of their placeholders."""
    routing: Routing | None = field(default=None, compare=False, repr=False)
    routed_by: str | None = field(default=None, compare=False, repr=False)
    """If given, only this model replays the routing."""
    labels: tuple[int, ...] = ()
    """If given, these are predicted in place of the next tokens: equally many after each token."""

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.trained):
            raise ValueError("a sequence needs one `trained` flag for each token")

    @classmethod
    def of_response(
        cls, prompt: Sequence[int], response: Sequence[int], images: tuple[Image, ...] = ()
    ) -> Self:
        return cls((*prompt, *response), (False,) * len(prompt) + (True,) * len(response), images)

    @cached_property
    def targets(self) -> list[int]:
        """The positions of the trained tokens. Nothing predicts the first, so it never counts."""
        if self.labels:
            each = len(self.labels) // len(self.tokens)
            return [1 + index // each for index in range(len(self.labels))]
        return [index for index, trained in enumerate(self.trained) if trained and index > 0]

    @property
    def target_tokens(self) -> Sequence[int]:
        return self.labels or [self.tokens[index] for index in self.targets]

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model must read, which are those before the last target."""
        return self.tokens[: self.targets[-1]] if self.targets else ()

    @cached_property
    def contents(self) -> tuple[int, ...]:
        """The inputs with each image's identity, which decide what another sequence shares."""
        return contents(self.inputs, self.images)


class Episode:
    """Token ids, and the weight in the loss of predicting each one.

    `weights[i]` weighs the prediction of `tokens[i]` from the tokens before it, so `weights[0]` is
    0. The tokens with a weight are the episode's targets. Policy losses also need `advantages` (a
    number, or one for each token) and the sampler's `logprobs` at its `temperature`. `metadata` is
    for the user's own loss.
    """

    def __init__(
        self,
        tokens: Iterable[int],
        weights: ArrayLike | None = None,
        *,
        advantages: ArrayLike | None = None,
        logprobs: ArrayLike | None = None,
        temperature: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        ids = token_ids(tokens, "Episode: tokens")
        if weights is None:
            if advantages is not None or logprobs is not None:
                raise InputError("Episode: give weights too, to say which tokens were sampled.")
            weights = [0.0] + [1.0] * (len(ids) - 1)
        values = {"weight": _per_token("weights", weights, len(ids))}
        if values["weight"][0]:
            raise InputError(
                "Episode: weights[0] must be 0. weights[i] weighs the prediction of tokens[i], and "
                "nothing predicts the first token."
            )
        if advantages is not None:
            values["advantage"] = _per_token("advantages", advantages, len(ids), or_one=True)
        if logprobs is not None:
            values["sampler_logprob"] = _per_token("logprobs", logprobs, len(ids))
        is_target = values["weight"] != 0
        self.sequences: tuple[TokenSequence, ...] = (TokenSequence(ids, (*is_target.tolist(),)),)
        """There are several in a pair, and where a chat template rewrites earlier turns."""
        self.values: Mapping[str, Floats] = {name: v[is_target] for name, v in values.items()}
        """Each holds one number for every target."""
        self.temperature = temperature
        self.metadata = dict(metadata or {})

    @classmethod
    def from_response(
        cls,
        response: Any,
        *,
        advantage: ArrayLike | None = None,
        weight: ArrayLike = 1.0,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return an episode that trains a response of `Sampler.sample`, and not its prompt.

        `advantage` and `weight` are each a number, or one for each token of the response.
        """

        def after_prompt(name: str, values: ArrayLike) -> Floats:
            values = _per_token(name, values, len(response.tokens), or_one=True)
            return np.pad(values, (len(response.prompt), 0))

        episode = cls(
            [*response.prompt, *response.tokens],
            after_prompt("weight", weight),
            advantages=None if advantage is None else after_prompt("advantage", advantage),
            logprobs=after_prompt("logprobs", response.logprobs),
            temperature=response.temperature,
            metadata=metadata,
        )
        if (routing := getattr(response, "routing", None)) is not None:
            routed = replace(episode.sequences[0], routing=routing, routed_by=response.routed_by)
            episode.sequences = (routed,)
        return episode

    @classmethod
    def from_messages(
        cls,
        messages: Sequence[Mapping[str, Any]],
        trainer: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return an episode that trains a chat's assistant turns, in the trainer's template."""
        episode = cls.from_sequences(trainer.encoder.encode_chat(messages, tools), weight=1.0)
        episode.metadata = dict(metadata or {})
        return episode

    @classmethod
    def from_targets(
        cls,
        inputs: Iterable[int],
        targets: ArrayLike,
        weights: ArrayLike = 1.0,
        *,
        images: tuple[Image, ...] = (),
    ) -> Self:
        """Return an episode in which `inputs[: i + 1]` predict `targets[i]`, whatever comes next.

        `targets` are [inputs], or [inputs, k] for several after each. `weights` are a number, or
        have that shape. Every target is scored, also if its weight is 0.
        """
        ids, labels = token_ids(inputs, "Episode: inputs"), _array("targets", targets)
        if labels.ndim not in (1, 2) or len(labels) != len(ids):
            raise InputError(
                f"Episode: targets has shape {list(labels.shape)}, but needs an id or a row of ids "
                f"for each of the {len(ids)} inputs."
            )
        if (factors := _array("weights", weights, np.float64)).shape not in ((), labels.shape):
            raise InputError(
                f"Episode: weights has shape {list(factors.shape)}, but targets has "
                f"{list(labels.shape)}."
            )
        flat = token_ids(labels.ravel(), "Episode: targets")
        sequence = TokenSequence(ids, (False,) * len(ids), images, labels=flat)
        return cls.from_sequences([sequence], weight=factors.ravel())

    @classmethod
    def from_sequences(cls, sequences: Iterable[TokenSequence], **values: ArrayLike) -> Self:
        episode = cls.__new__(cls)
        episode.sequences, episode.values = tuple(sequences), {}
        episode.temperature, episode.metadata = None, {}
        return episode.with_values(**values) if values else episode

    @property
    def target_count(self) -> int:
        return sum(len(sequence.targets) for sequence in self.sequences)

    @property
    def tokens(self) -> list[int]:
        return [token for sequence in self.sequences for token in sequence.tokens]

    @property
    def weights(self) -> Tensor:
        return self._by_position("weight")

    @property
    def advantages(self) -> Tensor:
        return self._by_position("advantage")

    @property
    def logprobs(self) -> Tensor:
        """The sampler's log-probabilities."""
        return self._by_position("sampler_logprob")

    def scaled(self, factor: float) -> Self:
        """Return a copy whose weights are multiplied by `factor`, to make a sum a mean."""
        return self.with_values(weight=self.values["weight"] * factor)

    def with_values(self, **values: ArrayLike) -> Self:
        """Return a copy with more values. Each is one number for every target, or one for all."""
        episode = self.from_sequences(self.sequences)
        episode.temperature, episode.metadata = self.temperature, self.metadata
        episode.values = {**self.values} | {
            name: np.broadcast_to(np.asarray(value, dtype=np.float64), self.target_count)
            for name, value in values.items()
        }
        return episode

    def scatter(self, values: Tensor) -> Tensor:
        """Return a tensor as long as `tokens`, with the targets' values and 0 elsewhere."""
        self.check_predicts_its_tokens()
        positions, start = [], 0
        for sequence in self.sequences:
            positions += [start + target for target in sequence.targets]
            start += len(sequence.tokens)
        spread = values.new_zeros(start)
        spread[positions] = values
        return spread

    def check_predicts_its_tokens(self) -> None:
        if any(sequence.labels for sequence in self.sequences):
            raise InputError(
                "An episode from `from_targets` has no value for each of its own tokens. Use a "
                "named loss, and `target_logprobs`."
            )

    def __repr__(self) -> str:
        return f"Episode({len(self.tokens)} tokens, {self.target_count} with a weight)"

    def _by_position(self, name: str) -> Tensor:
        import torch  # Here, so that reading and grading rows start without it.

        if name not in self.values:
            raise InputError(f"This episode was made without {ARGUMENT_NAMES[name]}.")
        return self.scatter(torch.tensor(self.values[name], dtype=torch.float32))


ARGUMENT_NAMES = {"weight": "weights", "advantage": "advantages", "sampler_logprob": "logprobs"}
"""The argument of `Episode` that gives each value."""


def token_ids(tokens: Any, label: str) -> tuple[int, ...]:
    """Return a flat list, array or tensor of token ids as a tuple."""
    try:
        ids = tuple(map(operator.index, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
    except TypeError:
        raise InputError(f"{label} must be a flat list of integers, not {tokens!r:.60}.") from None
    if not ids or min(ids) < 0:
        problem = f"has the id {min(ids)}, and ids cannot be negative" if ids else "is empty"
        raise InputError(f"{label} {problem}.")
    return ids


def _array(name: str, values: Any, dtype: type[np.floating[Any]] | None = None) -> NDArray[Any]:
    try:
        array = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype)
    except (TypeError, ValueError):
        raise InputError(f"Episode: {name} must be numbers, not {values!r:.60}.") from None
    if dtype and not np.isfinite(array).all():
        raise InputError(f"Episode: {name} holds a value that is not finite.")
    return array


def _per_token(name: str, values: Any, length: int, or_one: bool = False) -> Floats:
    array = _array(name, values, np.float64)
    if array.shape != (length,) and not (or_one and array.ndim == 0):
        raise InputError(
            f"Episode: {name} has shape {list(array.shape)}, but needs one number for each of the "
            f"{length} tokens."
        )
    return np.broadcast_to(array, length)
