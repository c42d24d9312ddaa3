"""Find the rows that a recipe's data source names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from burnish.data.files import READERS, Record, read_file
from burnish.data.tasks import TASKS
from burnish.errors import InputError, did_you_mean, first_line
from burnish.recipe.schema import TASK_PREFIX, Rows, Source

Role = Literal["train", "eval"]

_SPLITS: dict[Role, tuple[str, ...]] = {
    "train": ("train",),
    "eval": ("validation", "valid", "val", "dev", "eval", "test"),
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {*READERS, ".csv", ".tsv", ".txt", ".gz"}


def read_source(source: Source | Rows, role: Role) -> Iterator[Record]:
    key = f"data.{role}"
    if isinstance(source, Rows):
        return _numbered(key, source.rows)
    path = Path(source.path).expanduser()
    on_hub = _HUB_ID.fullmatch(source.path) and path.suffix.lower() not in _FILE_SUFFIXES
    if on_hub and not path.exists():
        return _from_hub(source, role)
    if source.config:
        raise InputError(f"{key}.config: only a Hub dataset has configurations. Remove it.")
    if source.path.startswith(TASK_PREFIX):
        return _from_task(source, role)
    if path.is_dir():
        return (record for file in _files_in(path, source, role) for record in read_file(file))
    if not path.exists():
        raise InputError(
            f"{key}: there is no file or folder {source.path}. Paths start from {Path.cwd()}; "
            "a Hub id looks like openai/gsm8k."
        )
    if source.split:
        raise InputError(f"{key}.split: a single file has no splits. Remove it.")
    return read_file(path)


def _numbered(origin: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(f"{origin}, row {number}", row) for number, row in enumerate(rows, start=1))


def _choose_split(available: Iterable[str], source: Source, role: Role) -> str:
    names = sorted(available)
    for name in (source.split,) if source.split else _SPLITS[role]:
        if name in names:
            return name
    raise InputError(
        f"data.{role}: {source.path} has no {source.split or role} split. "
        f"Set data.{role}.split to one of: {', '.join(names)}."
    )


def _from_task(source: Source, role: Role) -> Iterator[Record]:
    name = source.path.removeprefix(TASK_PREFIX)
    if name not in TASKS:
        raise InputError(f"data.{role}: there is no task {name!r}. {did_you_mean(name, TASKS)}")
    held_out = _choose_split(("train", "test"), source, role) == "test"
    return _numbered(source.path, TASKS[name](held_out))


def _files_in(folder: Path, source: Source, role: Role) -> list[Path]:
    """The files of one split, where their names speak of splits; otherwise all of them."""
    names = sorted(file.relative_to(folder) for file in folder.rglob("*"))
    words = {
        folder / name: set(re.split(r"[^a-z0-9]+", str(name).lower()))
        for name in names
        if name.suffix.lower() in READERS and not any(part[0] == "." for part in name.parts)
    }
    if not words:
        raise InputError(f"data.{role}: {folder} holds no {', '.join(READERS)} files.")
    known = {*_SPLITS["train"], *_SPLITS["eval"], source.split}
    splits = {word for found in words.values() for word in found if word in known}
    if not splits and not source.split:
        return list(words)
    split = _choose_split(splits, source, role)
    return [file for file, found in words.items() if split in found]


def _from_hub(source: Source, role: Role) -> Iterator[Record]:
    import datasets

    try:
        try:
            splits = datasets.load_dataset(source.path, source.config)
        except ValueError as error:
            # GSM8K and others have no default configuration, but one that is called main.
            if source.config or "'main'" not in str(error):
                raise
            splits = datasets.load_dataset(source.path, "main")
    except Exception as error:  # datasets raises its own, its file systems' and its HTTP client's.
        raise InputError(
            f"data.{role}: {source.path} is not a local path, and could not be loaded from the "
            f"Hub: {' '.join(str(error).split())[:400] or first_line(error)}"
        ) from None
    return _numbered(source.path, splits[_choose_split(splits, source, role)])
