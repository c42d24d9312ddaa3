"""The server's data folder: its jobs, uploads and records, and who may reach them."""

import copy
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from filelock import FileLock, Timeout

from burnish.analysis.episodes.index import EpisodeIndex
from burnish.server import worker_tasks
from burnish.server.allowlist import Registry, apply_allowlist
from burnish.server.database import Database
from burnish.server.datasets import DatasetStore
from burnish.server.entities import EntityStore
from burnish.server.job_files import EpisodeIndexes, JobFolder, MetricsCache, Record
from burnish.server.jobs import EVERY_KEY, JobRecord
from burnish.server.outputs import find_output
from burnish.server.quota import Quota
from burnish.server.redaction import Redactor
from burnish.server.resources import ResourcePool
from burnish.server.settings import SNAPSHOTS, ServerSettings
from burnish.server.snapshots import SnapshotStore
from burnish.server.store import JobStore
from burnish.server.tinker import checkpoints
from burnish.server.tinker.checkpoints import CheckpointStore
from burnish.server.uploads import UploadStore
from burnish.storage.samples import is_tool_error
from burnish.utils.errors import InputError, did_you_mean
from burnish.utils.http_error import HTTPError

DATABASE = "server.sqlite"
_LOCK_FILE = "server.lock"
_KEYS_UPLOADS = "uploads-by-key"
_FOLDERS = ("jobs", "scratch", SNAPSHOTS, "uploads", _KEYS_UPLOADS, checkpoints.FOLDER)
_SAVE_MINUTES = 10


class Workspace:
    """It locks the data folder until `cleanup` closes. An event loop can afford its reads.

    It reaches everything, as the user who runs the server may. `for_key` narrows it to one API key.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.redactor = settings, Redactor(settings)
        self._jobs, self.scratch = settings.dir / "jobs", settings.dir / "scratch"
        self._metrics, self.resources = MetricsCache(), ResourcePool.detect(settings)
        self._episodes = EpisodeIndexes()
        with ExitStack() as cleanup:
            cleanup.callback(_lock(settings.dir).release)
            database = cleanup.enter_context(closing(Database(settings.dir / DATABASE)))
            self.store, self.entities = JobStore(database), EntityStore(database)
            self.snapshots = SnapshotStore(settings.dir / SNAPSHOTS, self.scratch, self.store)
            self._prepare_folder()
            self.quota = Quota(settings, self._folders_of)
            self.datasets = DatasetStore(database, self._open_uploads(), settings.datasets)
            self.cleanup = cleanup.pop_all()

    @property
    def key(self) -> str | None:
        return self.store.key

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.entities, self.settings.dir / checkpoints.FOLDER)

    def for_key(self, key: str | None) -> Self:
        """Return a view with only the jobs, datasets and records that this key can reach."""
        if key is None:
            return self
        view = copy.copy(self)
        view.store, view.entities = self.store.for_key(key), self.entities.for_key(key)
        view.datasets = self.datasets.for_key(key)
        return view

    def get(self, name: str) -> JobRecord:
        return self.store.get(name)

    def delete(self, name: str) -> JobRecord:
        """Delete a job with its files."""
        aside = self.scratch / (job := self._get_writable(name)).id

        def set_aside() -> None:  # Whatever is there goes at the next start, should we die.
            with suppress(FileNotFoundError):
                self.folder(job).path.rename(aside)

        job = self.store.delete(job.id, set_aside)
        shutil.rmtree(aside, ignore_errors=True)
        self.snapshots.sweep()
        return job

    def share_job(self, name: str, reader: str, is_shared: bool) -> JobRecord:
        """Let another key read a job and use its model, or take that back."""

        def change(job: JobRecord) -> JobRecord:
            others = {*job.readers} - {reader}
            return replace(job, readers=sorted({*others, reader} if is_shared else others))

        self.check_reader(reader, is_shared)
        return self.store.change(self._get_writable(name).id, change)

    def get_completed(self, name: str) -> JobRecord:
        """Return the completed job with this id or alias, or the newest with this output model."""
        with suppress(HTTPError):
            if (job := self.get(name)).status == "completed":
                return job
        if newest := find_output(self.store, name):
            return newest
        raise _no_model(self.get(name))

    def folder(self, job: JobRecord) -> JobFolder:
        return JobFolder(self._jobs / job.id)

    def cache_folder(self, job: JobRecord) -> Path:
        return self.snapshots.folder / job.cache if job.cache else self.folder(job).path / "cache"

    def model_folder(self, job: JobRecord) -> Path:
        if job.status != "completed":
            raise _no_model(job)
        folder = self.folder(job)
        if not (model := folder.merged if job.merge else folder.run.model).is_dir():
            raise HTTPError(410, f"The files of {job.id} have been removed from the server.")
        return model

    def model_files(self, job: JobRecord) -> tuple[Path, dict[str, bytes]]:
        """Return the model's folder, and what a download holds in place of some of its files."""
        folder = self.model_folder(job)
        return folder, self.redactor.rewritten_in(folder, job.snapshots)

    def metrics(self, job: JobRecord) -> list[Record]:
        """Return the lines of a job's metrics.jsonl. They are shared, so do not change them."""
        return self._metrics.read(self._jobs / job.id / "run" / "metrics.jsonl")

    def logs(self, job: JobRecord, offset: int = 0) -> tuple[str, int]:
        text, end = self.folder(job).read_log(offset)
        return self.redactor.hide(text), end  # A log of format 1 names registered models by path.

    def samples(
        self, job: JobRecord, offset: int | None = None, limit: int = 50, step: int | None = None
    ) -> tuple[list[Record], int]:
        rows, end = self.folder(job).read_samples(offset, limit, step)
        return [self.hide_failures(job, row) for row in rows], end

    def episodes(self, job: JobRecord) -> AbstractContextManager[EpisodeIndex]:
        """It reads the whole file the first time, which an event loop cannot afford."""
        return self._episodes.refreshed(self.folder(job).run.samples.path)

    def hide_failures(self, job: JobRecord, value: Any) -> Any:
        """Mask the parts of a sample that say where in the operator's code something failed."""
        if isinstance(value, list):
            return [self.hide_failures(job, item) for item in value]
        if not isinstance(value, dict):
            return value
        is_error = is_tool_error(value)
        return {
            key: self.redactor.hide(item, job.snapshots)
            if isinstance(item, str) and (is_error or key.endswith("failure"))
            else self.hide_failures(job, item)
            for key, item in value.items()
        }

    def training_task(self, job: JobRecord) -> Callable[[], None]:
        """Return a worker's call. Registered names are looked up anew, since none is stored."""
        folder, kept = self.folder(job), job.snapshots
        paths = {repository: self.snapshots.folder / name for repository, name in kept.items()}
        results = {name: self.model_folder(self.get(base)) for name, base in job.bases.items()}
        recipe = apply_allowlist(job.recipe, Registry(self.settings, paths.get, results.get))
        recipe |= {"output": str(folder.run.path), "device": job.needs.device}
        recipe["train"] = {"save_minutes": _SAVE_MINUTES, **(recipe.get("train") or {})}
        merged = folder.merged if job.merge else None
        return partial(worker_tasks.train, recipe, merged, cache=self.cache_folder(job))

    def append_log(self, job: JobRecord, line: str) -> None:
        self.folder(job).append_log(self.redactor.hide(line, job.snapshots))

    def _get_writable(self, name: str) -> JobRecord:
        if self.store.owns((job := self.get(name)).owner):
            return job
        raise HTTPError(403, f"{job.id} belongs to the key {job.owner}, so it can only be read.")

    def check_reader(self, reader: str, is_shared: bool) -> None:
        if not (keys := self.settings.keys):
            raise HTTPError(409, "This server has no API keys, so there is nobody to share with.")
        if is_shared and reader not in (*keys, EVERY_KEY):
            hint = did_you_mean(reader[:200], keys)
            raise HTTPError(422, f"This server has no key named {reader!r:.200}. {hint}")

    def _uploads_folder(self, owner: str | None) -> Path:
        root = self.settings.dir
        return root / _KEYS_UPLOADS / quote(owner, safe="") if owner else root / "uploads"

    def _open_uploads(self) -> dict[str | None, UploadStore]:
        """Open every key's uploads. A withdrawn key's stay, for those that it shared them with."""
        stored = (unquote(folder.name) for folder in self.settings.dir.glob(f"{_KEYS_UPLOADS}/*/"))
        limit, claim = self.settings.max_upload, self.quota.claim
        return {
            owner: UploadStore(
                self._uploads_folder(owner), self.scratch, limit, partial(claim, owner)
            )
            for owner in {None, *self.settings.keys, *stored}
        }

    def _folders_of(self, owner: str | None) -> list[Path]:
        jobs, snapshots = self.store.holdings(owner)
        kept = [self.snapshots.folder / name for name in snapshots]
        saved = CheckpointStore(self.entities.for_key(owner or ""), self.checkpoints.root)
        kept += map(saved.folder, saved.all())
        return [self._uploads_folder(owner), *(self._jobs / job for job in jobs), *kept]

    def _prepare_folder(self) -> None:
        """Close the folder to other users, and clear what a server left when it died."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        root = self.settings.dir
        for name in _FOLDERS:
            (root / name).mkdir(exist_ok=True)
        ours = {*(root / name for name in (*_FOLDERS, _LOCK_FILE)), *root.glob(f"{DATABASE}*")}
        # A folder that holds other things too, such as /tmp, is not the server's to close.
        for path in ours | ({root} if ours >= {*root.iterdir()} else set()):
            path.chmod(path.stat().st_mode & ~0o077)
        self.snapshots.sweep()
        self.checkpoints.sweep()


def _lock(folder: Path) -> FileLock:
    """Lock the folder. The system drops the lock when the process dies, so none goes stale."""
    lock = FileLock(folder / _LOCK_FILE, blocking=False, thread_local=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        taken = any((folder / name).exists() for name in _FOLDERS)
        if taken and not (folder / DATABASE).exists():
            raise InputError(
                f"dir: {folder} has folders that the server would take for its own, but no "
                f"{DATABASE}. Restore that, or choose a new folder."
            )
        lock.acquire()
    except Timeout:
        raise InputError(f"dir: another server is using {folder}. Stop it first.") from None
    except OSError as error:
        raise InputError(f"dir: cannot use {folder}: {error.strerror}.") from None
    return lock


def _no_model(job: JobRecord) -> HTTPError:
    return HTTPError(409, f"{job.id} has no model, since its status is {job.status}.")
