"""Sequences laid out flat, with no padding and each shared prefix once.

Sorted sequences are a depth-first walk of their prefix tree. Each adds one segment: the part
that it does not share with the one before. So a token's descendants follow it without a gap, and
one integer per token describes the whole attention mask.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from burnish.batch.episode import Episode
from burnish.batch.images import Image, contents, locate_images
from burnish.batch.transfer import to_device

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Segment:
    start: int
    stop: int
    parent: int
    """The token that this segment continues, or -1 if it starts a sequence."""


@dataclass(frozen=True, eq=False)
class PrefixTree:
    tokens: Indices
    positions: Indices
    """Each token's index within its sequence."""
    reach: Indices
    """Token i may attend to token j exactly when j <= i < reach[j]."""
    segments: tuple[Segment, ...]
    paths: tuple[Indices, ...]
    """For each sequence, in the order given, where its tokens lie."""
    images: tuple[tuple[Image, Indices], ...] = ()
    """Each image with the positions of its placeholders. One in a shared prefix is here once."""

    @classmethod
    def of(
        cls,
        sequences: Sequence[tuple[int, ...]],
        share: bool = True,
        images: Sequence[Sequence[Image]] = (),
    ) -> Self:
        """Pack the sequences, given each one's images. Placeholders are shared if the image is."""
        images = images or [()] * len(sequences)
        size = sum(map(len, sequences))
        tokens, positions, reach = np.empty((3, size), dtype=np.int64)
        segments: list[Segment] = []
        path = np.empty(0, dtype=np.int64)
        paths = [path] * len(sequences)
        stop = 0
        for index, shared in walk_sorted(list(map(contents, sequences, images)), share):
            sequence = sequences[index]
            start, stop = stop, stop + len(sequence) - shared
            paths[index] = path = np.concatenate([path[:shared], np.arange(start, stop)])
            if stop > start:
                tokens[start:stop] = sequence[shared:]
                positions[start:stop] = np.arange(shared, len(sequence))
                reach[path] = stop
                segments.append(Segment(start, stop, int(path[shared - 1]) if shared else -1))
        placed = {
            path[places[0]]: (image, path[places])
            for sequence, its_images, path in zip(sequences, images, paths, strict=True)
            for image, places in locate_images(sequence, its_images)
        }
        return cls(
            tokens=tokens[:stop],
            positions=positions[:stop],
            reach=reach[:stop],
            segments=tuple(segments),
            paths=tuple(paths),
            images=tuple(placed.values()),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def image_runs(self) -> list[Indices]:
        """Return each run of consecutive placeholders. An image in tiles or rows has several."""
        return [
            run
            for _, places in self.images
            for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        ]

    def ancestors(self, token: int) -> Indices:
        """Return the tokens before this one in its sequence."""
        return np.flatnonzero(self.reach[:token] > token)


@dataclass(frozen=True, eq=False)
class Targets:
    """What is predicted where, ordered by position. One position may predict several tokens."""

    position: Tensor
    token: Tensor
    episode: Tensor
    index: Tensor
    """Each target's place when they are taken episode by episode, as the episodes' values are."""
    values: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, part: slice | Tensor) -> Targets:
        return self._map(lambda column: column[part])

    def to(self, device: torch.device | str) -> Targets:
        """Return a copy of these targets of the host's, without waiting for the device."""
        return self._map(lambda column: to_device(column, device))

    def _map(self, function: Callable[[Tensor], Tensor]) -> Targets:
        values = {name: function(value) for name, value in self.values.items()}
        columns = self.position, self.token, self.episode, self.index
        position, token, episode, index = map(function, columns)
        return Targets(position, token, episode, index, values)

    def by_episode(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Regroup one output for each target by episode, in the order of the episodes' values."""
        return outputs[self.index.argsort()].split(self.episode.bincount().tolist())


@dataclass(frozen=True, eq=False)
class Batch:
    tree: PrefixTree
    targets: Targets
    host_targets: Targets
    """The same on the CPU, where reading them does not wait for the device."""


def build_batch(
    episodes: Sequence[Episode], device: torch.device | str = "cpu", share: bool = True
) -> Batch:
    """Pack the episodes, with the values that all of them carry."""
    import torch  # Here, so that reading and grading rows start without it.

    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    tree = PrefixTree.of([s.inputs for s in sequences], share, [s.images for s in sequences])
    position = np.concatenate(
        [path[[i - 1 for i in s.targets]] for s, path in zip(sequences, tree.paths, strict=True)]
    )
    token = np.array([token for s in sequences for token in s.target_tokens], dtype=np.int64)
    episode = np.repeat(np.arange(len(episodes)), [e.target_count for e in episodes])
    order = np.argsort(position, kind="stable")

    def column(array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array[order])

    values = {
        name: column(np.concatenate([e.values[name] for e in episodes], dtype=np.float32))
        for name in episodes[0].values
        if all(name in episode.values for episode in episodes)
    }
    index = column(np.arange(len(order)))
    targets = Targets(column(position), column(token), column(episode), index, values)
    return Batch(tree, targets.to(device), targets)


def walk_sorted(
    sequences: Sequence[tuple[int, ...]], share: bool = True
) -> Iterator[tuple[int, int]]:
    """Yield each sequence's index in packing order, with the length it shares with the last."""
    previous: tuple[int, ...] = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, common_prefix_length(previous, sequences[index]) if share else 0
        previous = sequences[index]


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class _Cost(NamedTuple):
    alone: int
    after_previous: int


def split_episodes(
    episodes: Sequence[Episode], budget: int, share: bool = True, multiple: int = 1
) -> list[list[Episode]]:
    """Split episodes into the fewest micro-batches that fit the budget, as evenly as possible.

    Similar episodes stay together, and a group that is split repeats its prefix. An episode that
    exceeds the budget is a micro-batch by itself, and one without targets is left out. If there are
    enough episodes, the number of micro-batches is rounded up to a `multiple`.
    """
    ordered = sorted((e for e in episodes if e.target_count), key=lambda e: e.sequences[0].contents)
    costs = _costs(ordered, share)
    fewest = len(_starts(costs, budget))
    fewest += -fewest % multiple
    tightest = bisect_left(range(budget), True, key=lambda b: len(_starts(costs, b)) <= fewest)
    return [ordered[a:b] for a, b in pairwise([*_starts(costs, tightest), len(ordered)])]


def _costs(episodes: Sequence[Episode], share: bool) -> list[_Cost]:
    costs = []
    previous: tuple[int, ...] = ()
    for episode in episodes:
        inputs = [sequence.contents for sequence in episode.sequences]
        alone = sum(len(inputs[index]) - shared for index, shared in walk_sorted(inputs, share))
        saved = common_prefix_length(previous, inputs[0]) if share else 0
        costs.append(_Cost(alone=alone, after_previous=alone - saved))
        previous = inputs[0]
    return costs


def _starts(costs: Sequence[_Cost], budget: int) -> list[int]:
    starts: list[int] = []
    used = 0
    for index, cost in enumerate(costs):
        used += cost.after_previous
        if not starts or used > budget:
            starts.append(index)
            used = cost.alone
    return starts
