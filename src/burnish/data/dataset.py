"""Prepared sources, mixed and split into the training, evaluation and test sets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from burnish.batch import Image
from burnish.config.data import SPLITS, DataConfig, InlineRows, SourceConfig, Split
from burnish.data.rows import RowStats
from burnish.utils.errors import InputError
from burnish.utils.seeds import derive_seed

T = TypeVar("T")

_SIZES = [("tokens", "<i4"), ("trained", "<i4"), ("longest", "<i4")]
FACTS = np.dtype([("prompt", "<u8"), ("opening", "<u8"), *_SIZES, ("label", "?")])
"""What is known of each row without reading it: its `RowKeys`, its token counts and its label."""


class RowOrder:
    """An endless stream of row indices, each row once in every epoch."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size, self._seed, self._shuffle = size, seed, shuffle
        self._epoch = lru_cache(maxsize=1)(self._rows_of_epoch)

    def __getitem__(self, cursor: int) -> int:
        epoch, offset = divmod(cursor, self._size)
        return int(self._epoch(epoch)[offset])

    def left_in_epoch(self, cursor: int) -> int:
        return self._size - cursor % self._size

    def _rows_of_epoch(self, epoch: int) -> NDArray[np.int64]:
        if not self._shuffle:
            return np.arange(self._size)
        generator = np.random.default_rng(derive_seed(self._seed, "order", epoch))
        return generator.permutation(self._size)


class MixedOrder(RowOrder):
    """An order in which each source fills its quota of every epoch, evenly spread.

    A source with more rows than its quota goes on where it left off, and one with fewer repeats.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], seed: int, shuffle: bool
    ) -> None:
        super().__init__(sum(sizes), seed, shuffle)
        self._starts, self._quotas = np.cumsum([0, *sizes]), quotas(sum(sizes), weights)
        self._sources = [
            RowOrder(size, derive_seed(seed, "source", index), shuffle)
            for index, size in enumerate(sizes)
        ]

    def _rows_of_epoch(self, epoch: int) -> NDArray[np.int64]:
        rows = [
            start + np.fromiter((source[epoch * quota + n] for n in range(quota)), np.int64)
            for start, source, quota in zip(self._starts, self._sources, self._quotas, strict=False)
        ]
        positions = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self._quotas])
        return np.concatenate(rows)[np.argsort(positions, kind="stable")]


def quotas(total: int, weights: Sequence[float]) -> list[int]:
    """Return counts above zero, in proportion to the weights, that add up to the total."""
    exact = np.array(weights) / sum(weights) * total
    counts = np.maximum(np.floor(exact).astype(np.int64), 1)
    while excess := counts.sum() - total:
        errors = np.where((counts > 1) | (excess < 0), (counts - exact) * np.sign(excess), -np.inf)
        counts[errors.argmax()] -= np.sign(excess)
    return counts.tolist()


class RowKeys(NamedTuple):
    """Hashes of a row's text and images as given, so that no tokenizer affects a split."""

    prompt: int
    """The hash of all that comes before the last reply."""
    opening: int
    """The hash of the first exchange, without any system prompt."""

    @classmethod
    def of(
        cls, prompt: Sequence[str], opening: Sequence[str], images: Sequence[Image] = ()
    ) -> Self:
        return cls(_hash(prompt, images), _hash(opening, images))


def _hash(texts: Sequence[str], images: Sequence[Image]) -> int:
    """Hash the list as `json.dumps` writes it, which takes longer to set up than to do this."""
    items = [*map(encode_basestring_ascii, texts)]
    if images:
        items += [str(image.digest) for image in images]
    return xxhash.xxh3_64_intdigest(f"[{', '.join(items)}]".encode())


@dataclass(frozen=True)
class RowTable(Generic[T]):
    """The usable rows of one source."""

    name: str
    read: Callable[[int], T]
    facts: NDArray[np.void]
    stats: RowStats
    fingerprint: str
    """It changes with the rows, and with how the tokenizer and its template render them."""
    image_tokens: int = 0
    modified: float = 0.0
    """When the newest of its files was saved, in seconds since the epoch."""


@dataclass(frozen=True)
class MixComponent(Generic[T]):
    """The rows that a dataset takes from one source."""

    table: RowTable[T]
    rows: NDArray[np.int64]
    weight: float | None = None
    split_off: bool = False
    """Whether these rows were taken from a training source, which reports its own drops."""


class Dataset(Sequence[T]):
    """The rows of one split, which are read from their sources on demand."""

    def __init__(self, sources: Sequence[MixComponent[T]]) -> None:
        self.shares = [source for source in sources if len(source.rows) or not source.split_off]
        self.facts = np.concatenate([source.table.facts[source.rows] for source in sources])
        self._starts = np.cumsum([0, *(len(source.rows) for source in self.shares)])

    def __len__(self) -> int:
        return len(self.facts)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        source = self.shares[number]
        return source.table.read(int(source.rows[index - self._starts[number]]))

    def __iter__(self) -> Iterator[T]:
        return (source.table.read(int(row)) for source in self.shares for row in source.rows)

    def events(self, kind: str) -> dict[str, dict[str, Any]]:
        """Return the sources' statistics for one kind of event, added up."""
        total: dict[str, dict[str, Any]] = {}
        for source in (source for source in self.shares if not source.split_off):
            for reason, entry in source.table.stats.of(kind).items():
                total.setdefault(reason, entry | {"rows": 0})["rows"] += entry["rows"]
        return total

    @property
    def fingerprint(self) -> str:
        joined = " ".join(source.table.fingerprint for source in self.shares)
        return joined if len(self.shares) == 1 else xxhash.xxh3_128_hexdigest(joined.encode())

    @property
    def modified(self) -> float:
        return max(source.table.modified for source in self.shares)

    @property
    def image_fraction(self) -> float:
        """The largest fraction of any source's tokens that stand for images."""
        tables = (source.table for source in self.shares)
        return max(t.image_tokens / max(1, int(t.facts["tokens"].sum())) for t in tables)

    def order(self, seed: int, shuffle: bool) -> RowOrder:
        if weights := [source.weight for source in self.shares if source.weight]:
            return MixedOrder([len(source.rows) for source in self.shares], weights, seed, shuffle)
        return RowOrder(len(self), seed, shuffle)

    def first(self, count: int | None) -> "Dataset[T]":
        """Return so many rows, taken from the start of each source in proportion."""
        if count is None or count >= len(self):
            return self
        counts = np.diff(self._starts * count // len(self))
        return Dataset(
            [replace(s, rows=s.rows[:n]) for s, n in zip(self.shares, counts, strict=True)]
        )

    def count_overlap(self, other: "Dataset[Any]") -> int:
        shared = (np.isin(self.facts[key], other.facts[key]) for key in RowKeys._fields)
        return int(np.logical_or(*shared).sum())


def build_splits(
    settings: DataConfig, prepare: Callable[[SourceConfig | InlineRows, Split], RowTable[T]]
) -> dict[Split, Dataset[T]]:
    """Prepare every source, and hold out rows of the training sources as the ratios ask."""
    sources: dict[Split, list[MixComponent[T]]] = {split: [] for split in SPLITS}
    for split in SPLITS:
        for config in settings.sources(split):
            table = prepare(config, split)
            _check_not_empty(table, split)
            weight = config.weight if isinstance(config, SourceConfig) else None
            sources[split].append(MixComponent(table, np.arange(len(table.facts)), weight))
    seen = {f for part in sources.values() for c in part for f in c.table.stats.flags_seen}
    if unseen := [flag for flag in settings.drop_if if flag not in seen]:
        raise InputError(f"data.drop_if: no row has a column {unseen[0]!r}.")
    total = sum(len(source.rows) for source in sources["train"])
    ratios: dict[Split, float] = {"test": settings.test_ratio, "eval": settings.eval_ratio}
    for split, ratio in ratios.items():
        if ratio:
            sources["train"], sources[split] = _hold_out(
                sources["train"], max(1, round(ratio * total))
            )
            if emptied := [
                source.table.name for source in sources["train"] if not len(source.rows)
            ]:
                raise InputError(
                    f"data.{split}_ratio: it leaves no row of {emptied[0]} to train on. "
                    "Lower it, or add rows with other prompts."
                )
    return {split: Dataset(part) for split, part in sources.items() if part}


def _hold_out(
    sources: Sequence[MixComponent[T]], count: int
) -> tuple[list[MixComponent[T]], list[MixComponent[T]]]:
    """Hold out the prompts with the lowest keys whose rows fit into the count.

    So the split depends on no seed and on no order, and rows with one prompt stay together.
    """
    keys = [source.table.facts["prompt"][source.rows] for source in sources]
    prompts, sizes = np.unique(np.concatenate(keys), return_counts=True)
    chosen = []
    for prompt, size in zip(prompts, sizes, strict=True):
        if size <= count:
            chosen.append(prompt)
            if not (count := count - size):
                break
    held_out_keys = np.array(chosen or [prompts[sizes.argmin()]], np.uint64)
    kept, held_out = [], []
    for source, row_keys in zip(sources, keys, strict=True):
        mask = np.isin(row_keys, held_out_keys)
        kept.append(replace(source, rows=source.rows[~mask]))
        held_out.append(MixComponent(source.table, source.rows[mask], split_off=True))
    return kept, held_out


def _check_not_empty(table: RowTable[Any], split: Split) -> None:
    if len(table.facts):
        return
    dropped = table.stats.of("dropped")
    if not dropped:
        raise InputError(f"data.{split}: {table.name} holds no rows.")
    reasons = "; ".join(f"{e['rows']} {why} (first: {e['first']})" for why, e in dropped.items())
    advice = " Raise train.max_length." if "too long" in dropped else ""
    raise InputError(f"data.{split}: all rows of {table.name} were dropped: {reasons}.{advice}")
