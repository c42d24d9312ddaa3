"""One unit of experience, as token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.batch.images import Image, contents


@dataclass(frozen=True)
class TokenSequence:
    tokens: tuple[int, ...]
    trained: tuple[bool, ...]
    images: tuple[Image, ...] = ()
    """In the order of their placeholders."""

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.trained):
            raise ValueError("a sequence needs one `trained` flag for each token")

    @cached_property
    def targets(self) -> list[int]:
        """Where the trained tokens are. Nothing predicts the first token, so it never counts."""
        return [index for index, trained in enumerate(self.trained) if trained and index > 0]

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model must read: those before the last target."""
        return self.tokens[: self.targets[-1]] if self.targets else ()

    @cached_property
    def contents(self) -> tuple[int, ...]:
        """What decides how much of its inputs another sequence shares."""
        return contents(self.inputs, self.images)


@dataclass(frozen=True, eq=False)
class Episode:
    """Usually one sequence; several where a chat template rewrites earlier turns."""

    sequences: tuple[TokenSequence, ...]
    values: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    """One number for each target, such as its advantage or its weight in the loss."""

    @classmethod
    def from_response(
        cls, prompt: Sequence[int], response: Sequence[int], images: tuple[Image, ...] = ()
    ) -> Self:
        trained = (False,) * len(prompt) + (True,) * len(response)
        return cls((TokenSequence((*prompt, *response), trained, images),))

    @property
    def target_count(self) -> int:
        return sum(len(sequence.targets) for sequence in self.sequences)

    def with_values(self, **values: ArrayLike) -> Self:
        """Add per-target values. A single number stands for every target."""
        spread = {
            name: np.broadcast_to(np.asarray(value, dtype=np.float64), self.target_count)
            for name, value in values.items()
        }
        return replace(self, values={**self.values, **spread})
