"""A run's checkpoints. Each holds a loadable model, the optimizer's state, and checksums."""

import json
import logging
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from burnish.storage.atomic import commit, discard, partial_path, remove_dir
from burnish.utils.checksums import checksum_of
from burnish.utils.errors import InputError, check_format, report_write_errors

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_STATE_FILE = "state.json"
CRITIC_FOLDER = "critic"
PENDING_FOLDER = "pending"
_READERS = 8
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def begin(self, step: int) -> Path:
        """Return an empty folder, which is no checkpoint until it is committed."""
        discard(self.path(step))
        (draft := partial_path(self.path(step))).mkdir(parents=True)
        return draft

    def commit(self, step: int, state: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
        with report_write_errors(self.path(step)):
            write_state(partial_path(self.path(step)), {"step": step, **state}, checksums)
            commit(self.path(step))

    def prune(self, keep: int | None, best: int | None, named: Collection[int] = ()) -> None:
        """Remove all but the last `keep` and `best`. The `named` lose only their optimizer."""
        for old in set(self.steps()[:-keep] if keep else []) - {best}:
            if old in named:
                self.drop_optimizer(old)
            else:
                remove_dir(self.path(old))

    def drop_optimizer(self, step: int) -> None:
        """Reduce a checkpoint to a model, from which the run can no longer resume."""
        for path in self.path(step).glob("optimizer.*"):
            path.unlink()

    def is_intact(self, step: int) -> bool:
        """Return whether a checkpoint is undamaged, apart from its optimizer's state."""
        return _find_damage(self.path(step), check_optimizer=False) is None

    def latest_intact(self) -> Checkpoint | None:
        """Return the latest checkpoint that can be resumed, and set later, damaged ones aside."""
        damaged: dict[Path, str] = {}
        for step in reversed(self.steps()):
            folder = self.path(step)
            if damage := _find_damage(folder, check_optimizer=True):
                damaged[folder] = f"{folder} is damaged: {damage}."
                continue
            for path, message in damaged.items():
                aside = path.with_name(f"damaged-{path.name}")
                if aside.exists():
                    remove_dir(aside)
                path.rename(aside)
                log.warning("%s It is now %s; falling back to step %d.", message, aside.name, step)
            return Checkpoint(folder, step, json.loads((folder / _STATE_FILE).read_bytes()))
        if not damaged:
            return None
        latest = self.steps()[-1]
        if not any(self.path(latest).glob("optimizer.*")) and self.is_intact(latest):
            raise InputError(
                f"{self.folder.parent} cannot be resumed, because its optimizer's state has been "
                "removed, as a study does once a run is finished. Its weights are intact. To train "
                f"them further, start a new run with model.name={self.path(latest)} and another "
                "output. With train.keep_checkpoints=all, a study keeps that state."
            )
        raise InputError(
            f"{' '.join(damaged.values())} No checkpoint is intact. "
            f"Restore one, or remove {self.folder} to train from the start."
        )


def write_state(folder: Path, state: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
    """Finish a checkpoint: store the state, with a checksum of it and of each file.

    `checksums` are those that the files' writers have taken, by the files' paths in the folder.
    """
    for name in checksums:
        # Its writer cannot tell if it was deleted, and the older checkpoints are about to go.
        (folder / name).stat()
    # A network file system may not yet list what other nodes wrote.
    listed = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    names = sorted({*listed, *checksums} - {_STATE_FILE})
    state = {"format_version": FORMAT_VERSION, **state}
    state["files"] = {name: checksums.get(name) or _checksum(folder / name) for name in names}
    state["checksum"] = _state_checksum(state)
    (folder / _STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")


def read_state(folder: Path) -> dict[str, Any]:
    """Return the state of a checkpoint that training can resume from."""
    if not (folder / _STATE_FILE).is_file():
        raise InputError(
            f"{folder} holds no training state. Name a folder from save_state, or a run's "
            "checkpoints/step-N."
        )
    if damage := _find_damage(folder, check_optimizer=True):
        raise InputError(f"{folder} is damaged: {damage}.")
    return dict(json.loads((folder / _STATE_FILE).read_bytes()))


def verify_if_checkpoint(folder: Path) -> None:
    """Refuse to start a new run from a checkpoint whose weights are damaged."""
    is_checkpoint = _NAME.search(folder.name) and (folder / _STATE_FILE).is_file()
    if is_checkpoint and (damage := _find_damage(folder, check_optimizer=False)):
        raise InputError(f"model.name: {folder} is damaged: {damage}.")


def _find_damage(folder: Path, check_optimizer: bool) -> str | None:
    try:
        state = json.loads((folder / _STATE_FILE).read_bytes())
        check_format(state["format_version"], FORMAT_VERSION, folder)
        if state.pop("checksum") != _state_checksum(state):
            return f"{_STATE_FILE} does not match its checksum"
    except (OSError, ValueError, KeyError, TypeError):
        return f"{_STATE_FILE} is missing or unreadable"
    files = state["files"]
    names = [name for name in files if check_optimizer or not name.startswith("optimizer.")]
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        return f"{missing} is missing"
    with ThreadPoolExecutor(_READERS) as threads:
        found = zip(names, threads.map(_checksum, (folder / name for name in names)), strict=True)
        changed = next((name for name, checksum in found if checksum != files[name]), None)
    return changed and f"{changed} does not match its checksum"


def _state_checksum(state: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state, sort_keys=True).encode())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum_of(file)
