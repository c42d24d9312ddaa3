"""A run's folder, which one process at a time may lock and write to."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from burnish.config.serialization import dump_yaml
from burnish.storage import atomic
from burnish.storage.checkpoints import CheckpointStore, verify_if_checkpoint
from burnish.storage.dir_handle import DirHandle
from burnish.storage.jsonl import JsonlFile
from burnish.storage.lock import LOCK_FILE, lock_dir
from burnish.utils.errors import InputError, WriteError, check_format, report_write_errors

FORMAT_VERSION = 1
RunStatus = Literal["running", "interrupted", "failed", "complete"]
MANIFEST_FILE = "manifest.json"
RESTARTS = "restarts"
"""The manifest's key for the step and the cause of each restart after a lost rank."""

T = TypeVar("T")
R = TypeVar("R")


class RunDir:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle: DirHandle | None = None
        self.manifest: dict[str, Any] = {}

    @classmethod
    @contextmanager
    def locked(cls, output: str) -> Iterator[Self]:
        folder = cls(Path(output).expanduser())
        lock = lock_dir(folder.path, "another process is training", MANIFEST_FILE, folder._check)
        with lock as handle, folder.following(handle):
            folder._open()
            yield folder

    @contextmanager
    def following(self, handle: DirHandle) -> Iterator[None]:
        """Follow the folder if it moves, so that a run that takes its place is not written to."""
        self._handle = handle
        try:
            yield
            self._path = handle.path()
        finally:
            self._handle = None

    @property
    def path(self) -> Path:
        return self._handle.path() if self._handle else self._path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def metrics(self) -> JsonlFile:
        return JsonlFile(self.path / "metrics.jsonl")

    @property
    def samples(self) -> JsonlFile:
        return JsonlFile(self.path / "samples.jsonl")

    @property
    def showcase(self) -> JsonlFile:
        return JsonlFile(self.path / "showcase.jsonl")

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path / "checkpoints")

    @property
    def has_progress(self) -> bool:
        return any(self.metrics) or bool(self.checkpoints.steps()) or self.model.exists()

    def begin(self, manifest: Mapping[str, Any], step: int) -> None:
        """Write the manifest, and drop what was logged after the step that it continues from."""
        # Trackers know a run by its id. One that starts again from nothing is another run to them.
        run_id = self.manifest["id"] if step and "id" in self.manifest else uuid.uuid4().hex
        restarts = {RESTARTS: self.manifest[RESTARTS]} if RESTARTS in self.manifest else {}
        self.manifest = {"format_version": FORMAT_VERSION, "id": run_id, **manifest, **restarts}
        self.set_status("running")
        atomic.atomic_write_text(self.path / "recipe.yaml", dump_yaml(manifest["recipe"]))
        self.metrics.rewind(step)
        self.samples.rewind(step)

    def set_status(self, status: RunStatus) -> None:
        self.manifest["status"] = status
        atomic.atomic_write_json(self.path / MANIFEST_FILE, self.manifest)

    def begin_checkpoint(self, step: int, write: Callable[[Path], T]) -> T:
        """Have `write` begin to fill a folder, which counts only after `commit_checkpoint`."""
        # A checkpoint must never be ahead of the records that lead up to it.
        self.metrics.sync()
        self.samples.sync()

        def save(fill: Callable[[Path], T]) -> T:
            with report_write_errors(self.checkpoints.path(step)):
                return fill(self.checkpoints.begin(step))

        return self._save(write, save)

    def commit_checkpoint(
        self, step: int, state: Mapping[str, Any], checksums: Mapping[str, str]
    ) -> None:
        """It may run on another thread, while the folder or the working directory changes."""
        store = CheckpointStore(self.checkpoints.folder.absolute())
        try:
            store.commit(step, state, checksums)
        except WriteError:
            if self.checkpoints.folder.absolute() == store.folder:
                raise
            if not self.checkpoints.path(step).is_dir():
                self.commit_checkpoint(step, state, checksums)

    def save_model(self, write: Callable[[Path], object]) -> None:
        self.save_folder(self.model.name, write)

    def save_folder(self, name: str, write: Callable[[Path], object]) -> None:
        """Replace the folder `name`, within the run, with one that `write` fills."""

        def save(fill: Callable[[Path], object]) -> None:
            with atomic.atomic_write(self.path / name) as partial:
                partial.mkdir(parents=True)
                fill(partial)

        self._save(write, save)

    def _save(self, write: Callable[[Path], T], save: Callable[[Callable[[Path], T]], R]) -> R:
        """Call `save(write)`, and begin again if the run's folder is moved meanwhile."""
        start = self.path

        def fill(partial: Path) -> T:
            written = write(partial)
            if self.path != start:
                raise WriteError(f"{start} was moved while it was written to.")
            return written

        try:
            return save(fill)
        except WriteError:
            if self.path == start:
                raise
            atomic.remove_partial_writes(self.path)  # Not a checkpoint's, which may be under way.
            return self._save(write, save)

    def _check(self) -> None:
        """Refuse a folder that holds something other than a run."""
        paths = self.path.iterdir() if self.path.exists() else ()
        names = {path.name for path in paths if not atomic.is_partial_write(path)} - {LOCK_FILE}
        if names and MANIFEST_FILE not in names:
            raise InputError(
                f"output: {self.path} holds files, such as {min(names)}, but is not a run. "
                "Choose a new or empty folder."
            )

    def _open(self) -> None:
        if (path := self.path / MANIFEST_FILE).exists():
            try:
                self.manifest = json.loads(path.read_bytes())
                version, _ = int(self.manifest["format_version"]), self.manifest["recipe"]
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"output: {path} is not a run's manifest, or is damaged. "
                    "Restore it, or choose another output."
                ) from None
            check_format(version, FORMAT_VERSION, self.path)
        atomic.remove_partial_writes(self.path)
        atomic.remove_partial_writes(self.checkpoints.folder)


def check_starting_point(path: Path) -> None:
    """Refuse to start from a damaged checkpoint, or from a run whose model is out of date."""
    verify_if_checkpoint(path)
    with suppress(OSError, ValueError, KeyError, TypeError):  # Then it is not a run.
        status = json.loads((path / MANIFEST_FILE).read_bytes())["status"]
        if status != "complete" and (path / "checkpoints").is_dir():
            raise InputError(
                f"model.name: {path} has not finished. Give a folder in {path / 'checkpoints'}."
            )
