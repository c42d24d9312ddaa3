"""Which of a run's evaluation and test rows are really held out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from burnish.config import Recipe
from burnish.config.data import Split
from burnish.data import Dataset, Encoder, Prompt, load_examples, load_prompts
from burnish.data.download import is_unchanged_legacy_data
from burnish.data.legacy import DatasetDict, LegacyMode, load_for_run
from burnish.data.rows import RowStats
from burnish.data.turns import KeyedExample, read_examples, turn_keys
from burnish.evaluation.held_out_rows import (
    FOLDER,
    Hashes,
    HeldOutRow,
    HeldOutRows,
    among,
    problem_keys,
)
from burnish.storage import RunDir
from burnish.storage.atomic import remove_dir
from burnish.storage.summary import find_run
from burnish.utils.errors import InputError
from burnish.utils.secrets import redact

TRAINED_ON = "also in the training data"
_TOO_LONG = "too long"

_Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class RunSplits:
    """A run's datasets, and which of their held-out rows were trained on after all."""

    recipe: Recipe
    """It is resolved, since its lengths decide which rows are dropped, and so the split."""
    encoder: Encoder
    loaded: Mapping[Split, Dataset[Any]]
    is_resumed: bool
    reading: LegacyMode

    @classmethod
    def load(cls, recipe: Recipe, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        """Load the recipe's data. `earlier` is the run's manifest, if it has begun."""
        mode, datasets = load_for_run(recipe, encoder, earlier, _load)
        recipe, encoder = mode.applied(recipe, encoder)
        return cls(recipe, encoder, datasets, is_resumed=bool(earlier), reading=mode)

    def for_training(self, recorded: Mapping[str, Any]) -> dict[Split, Dataset[Any]]:
        """Return the rows that a run trains on and scores. A split that has none left is absent.

        `recorded` is the manifest's account of the data, if the run is resumed. One that began
        with training rows among its held-out ones keeps them, so that its scores stay comparable.
        """
        datasets = dict(self.loaded)
        if self.reading.lost_split and self.recipe.eval.best and self.recipe.data.eval_ratio:
            raise InputError(
                "eval.best: it is not known which rows this run held out, since its data has "
                "changed or is now read differently. Restore the data, or start a new run with "
                "one of its checkpoints as model.name."
            )
        for split, trained in self._trained_on.items():
            if split in recorded and TRAINED_ON not in recorded[split].get("dropped", {}):
                continue
            datasets[split] = _without(datasets[split], trained)
            if trained.all():
                del datasets[split]
        if "eval" in datasets:
            datasets["eval"] = datasets["eval"].first(self.recipe.eval.limit)
        elif "eval" in self.loaded and self.recipe.eval.best and not self.recipe.eval.tasks:
            raise InputError(
                f"eval.best: every row of data.eval is {self._where_trained}, so no held-out "
                "score can choose a step. Give other rows, or data.eval_ratio."
            )
        return datasets

    def warnings(self, datasets: Mapping[Split, Dataset[Any]]) -> Iterator[str]:
        """Report the training rows that `datasets` does not itself count as dropped."""
        yield from self.reading.warnings()
        for split, trained in self._trained_on.items():
            if split not in datasets:
                where = self._where_trained
                yield f"data.{split}: all {len(trained)} rows are {where}, so none is scored."
            elif trained.any() and TRAINED_ON not in datasets[split].events("dropped"):
                yield (
                    f"data.{split}: this run began by scoring {trained.sum()} rows that are "
                    f"{TRAINED_ON}, and goes on so. `burnish eval --task held_out` leaves them out."
                )

    def matches_run(self, run: RunDir) -> bool:
        """Return whether a run that kept no copy of its rows had these, and split them alike."""
        train = self.loaded["train"]
        is_same = train.fingerprint == run.manifest["data"]["train"]["fingerprint"]
        is_same |= is_unchanged_legacy_data(train.modified, run.manifest, run.path)
        return is_same and not self.reading.lost_split

    def count_trained_on(self, split: Split) -> int:
        return int(self._trained_on[split].sum())

    def overlong(self, split: Split, scored: int) -> int:
        """Count the rows that were too long, in proportion if only `scored` others are used."""
        dropped = self.loaded[split].events("dropped").get(_TOO_LONG, {"rows": 0})["rows"]
        return math.ceil(dropped * scored / max(scored, int((~self._trained_on[split]).sum())))

    def held_out(self, test_first: bool = False) -> HeldOutRows:
        """Return the rows of the held_out task.

        Once `eval.best` has chosen by the evaluation rows, they flatter the result, which is what
        `test_first` is for.
        """
        order: tuple[Split, ...] = ("test", "eval") if test_first else ("eval", "test")
        if not (present := [split for split in order if split in self.loaded]):
            return HeldOutRows([], 0, self._training_keys, {})
        split = min(present, key=lambda name: bool(self._trained_on[name].all()))
        found = list(self._prompt_rows(split) if self._is_online else self._example_rows(split))
        rows = [row for row in found if row]
        dropped = self.loaded[split].events("dropped")
        unread = {reason: dropped[reason] for reason in dropped.keys() & {"bad"}}
        return HeldOutRows(rows, len(found) - len(rows), self._training_keys, unread)

    def final_held_out(self) -> HeldOutRows:
        """Return the rows on which the run's result is to be scored."""
        return self.held_out(test_first=bool(self.recipe.eval.best))

    def keep(self, run: Path, is_resumed: bool) -> None:
        """Copy the rows into the run's folder, unless the recipe writes a secret into them."""
        added = self.recipe.data.model_dump(include={"prompt", "tools"})
        if (run / FOLDER).is_dir() and not is_resumed:
            remove_dir(run / FOLDER)
        if redact(added) == added and not (run / FOLDER).is_dir():
            self.final_held_out().save(run)

    @property
    def _is_online(self) -> bool:
        return self.recipe.method.row_kind == "prompts"

    @cached_property
    def _training_keys(self) -> Hashes:
        """The keys of this run's training rows, and of those of the run that it starts from.

        That run may be gone when this one is resumed, so its keys are kept with this one's.
        """
        output, start = (Path(p).expanduser() for p in (self.recipe.output, self.recipe.model.name))
        kept = HeldOutRows.read(output) if self.is_resumed else None
        if not kept and start.is_dir() and (parent := find_run(start)):
            kept = HeldOutRows.read(parent.path)
        return np.union1d(self._run_keys, kept.training_keys) if kept else self._run_keys

    @property
    def _where_trained(self) -> str:
        inherits = len(self._training_keys) > len(self._run_keys)
        return TRAINED_ON + " of this run or of the one that it starts from" * inherits

    @cached_property
    def _run_keys(self) -> Hashes:
        train = self.loaded["train"]
        if self._is_online:
            return np.unique(np.fromiter((k for row in train for k in self._keys(row)), np.uint64))
        return np.unique(train.facts["prompt"])

    @cached_property
    def _trained_on(self) -> dict[Split, _Mask]:
        masks: dict[Split, _Mask] = {}
        for split, dataset in (item for item in self.loaded.items() if item[0] != "train"):
            if self._is_online:
                masks[split] = np.array(among([*map(self._keys, dataset)], self._training_keys))
                continue
            masks[split] = np.isin(dataset.facts["prompt"], self._training_keys)
            if self._shared_openings.intersection(dataset.facts["opening"][~masks[split]].tolist()):
                out = [r.keys.prompt for r in self._reread(split) if self._new_turns(r) is None]
                masks[split] |= np.isin(dataset.facts["prompt"], np.array(out, np.uint64))
        return masks

    @cached_property
    def _shared_openings(self) -> set[int]:
        train = self.loaded["train"].facts["opening"]
        held = [rows.facts["opening"] for split, rows in self.loaded.items() if split != "train"]
        return set(np.intersect1d(np.concatenate(held), train).tolist())

    @cached_property
    def _training_prompts(self) -> set[int]:
        return set(self._training_keys.tolist())

    @cached_property
    def _trained_turns(self) -> set[int]:
        """The keys of the training turns in those chats that open as a held-out one does."""
        return {
            key
            for _, _, keys, example in self._reread("train")
            if keys.opening in self._shared_openings and keys.prompt in self._training_prompts
            for turn in turn_keys(example).values()
            for key in turn
        }

    def _new_turns(self, row: KeyedExample) -> list[int] | None:
        """Return the turns that were not trained on, or None if the row counts as trained on.

        Many chats open with the same greeting, so one such turn does not make a training row.
        """
        if row.keys.prompt in self._training_prompts:
            return None
        turns = turn_keys(row.example)
        known = self._trained_turns if row.keys.opening in self._shared_openings else set()
        new = [turn for turn, keys in turns.items() if known.isdisjoint(keys)]
        return new if new == [*turns] or (new and new == [*turns][1:]) else None

    def _example_rows(self, split: Split) -> Iterator[HeldOutRow | None]:
        """Yield each held-out row, or None for one that was trained on."""
        # An undesirable reply is no reference to score against.
        for row in (row for row in self._reread(split) if row.example.label):
            turns = self._new_turns(row)
            yield None if turns is None else HeldOutRow.of_example(row, turns)

    def _prompt_rows(self, split: Split) -> Iterator[HeldOutRow | None]:
        """Yield each held-out row, or None for one that was trained on."""
        dataset, limit = self.loaded[split], int(self.recipe.train.max_length)
        if _TOO_LONG in dataset.events("dropped"):  # A task's limit may fit them.
            dataset = load_prompts(
                self.recipe.data, self.encoder, limit, True, self.recipe.needs_prompts
            )[split]
        for number, source in enumerate(dataset.shares):
            for prompt in map(source.table.read, source.rows.tolist()):
                row = HeldOutRow(number, self._keys(prompt), prompt)
                yield row if self._training_prompts.isdisjoint(row.keys) else None

    def _reread(self, split: Split) -> Iterator[KeyedExample]:
        """Read a split as text. Rows that a ratio held out are known by their prompts."""
        settings, row_kind = self.recipe.data, self.recipe.method.row_kind
        has_sources = bool(settings.sources(split))
        rows, _ = read_examples(
            settings, split if has_sources else "train", row_kind, self.encoder.image_use
        )
        prompts = set() if has_sources else set(self.loaded[split].facts["prompt"].tolist())
        return (row for row in rows if has_sources or row.keys.prompt in prompts)

    def _keys(self, prompt: Prompt) -> list[int]:
        return problem_keys(prompt, bool(self.recipe.multi_turn))


def _load(recipe: Recipe, encoder: Encoder) -> DatasetDict:
    length, environment = int(recipe.train.max_length), recipe.environment
    if (method := recipe.method).row_kind != "prompts":
        return load_examples(recipe.data, method.row_kind, encoder, length, method.train_on_prompts)
    reply = environment.max_tokens if environment else recipe.sampling.max_new_tokens
    return load_prompts(
        recipe.data, encoder, length - int(reply), needs_prompt=recipe.needs_prompts
    )


def _without(dataset: Dataset[Any], trained: _Mask) -> Dataset[Any]:
    """Leave rows out, and count them among those that their sources dropped."""
    sources, ends = [], np.cumsum([len(source.rows) for source in dataset.shares])
    for source, mask in zip(dataset.shares, np.split(trained, ends[:-1]), strict=True):
        if mask.any():
            events = {} if source.split_off else source.table.stats.events
            first = f"{source.table.name}, usable row {source.rows[mask][0] + 1}"
            entry = {TRAINED_ON: {"rows": int(mask.sum()), "first": first}}
            stats = RowStats(events=events | {"dropped": events.get("dropped", {}) | entry})
            table = replace(source.table, stats=stats)
            source = replace(source, table=table, rows=source.rows[~mask], split_off=False)
        sources.append(source)
    return Dataset(sources)
