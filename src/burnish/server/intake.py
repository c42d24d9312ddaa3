"""Check a submission, and make a queued job of it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config import Recipe, load_recipe
from burnish.server.allowlist import Registry, apply_allowlist
from burnish.server.database import now
from burnish.server.jobs import JobRecord, Submission
from burnish.server.planner import Planner
from burnish.server.quota import bytes_in
from burnish.server.worker_tasks import ResourceEstimate
from burnish.server.workspace import Workspace
from burnish.utils.errors import BurnishError, InputError
from burnish.utils.http_error import HTTPError

IsDisconnected = Callable[[], Awaitable[bool]]

_NEMO_SPELLINGS = {"distill": "distillation"}
"""The stored label `training_type` is the method's name as NeMo's clients filter by it."""
_DEPENDS = "The adapter will depend on"


class JobIntake:
    """It is used from the event loop, and waits for the disk and the planner in threads."""

    def __init__(self, workspace: Workspace, planner: Planner) -> None:
        self._workspace, self._planner, self._being_checked = workspace, planner, 0

    async def submit(
        self, submission: Submission, is_disconnected: IsDisconnected | None
    ) -> JobRecord:
        if duplicate := self._workspace.store.find_duplicate(submission):
            return duplicate
        async with self._checking(submission) as pending:
            record = await pending.build(self._planner)
            # A client that gave up will send it again, and only a key would tell us so.
            is_idempotent = submission.idempotency_key or submission.alias
            if not is_idempotent and is_disconnected and await is_disconnected():
                raise HTTPError(408, "The client hung up, so no job was made.")
            job = await asyncio.to_thread(self._add, record, submission)
            pending.is_stored = True
            return job

    async def preview(self, submission: Submission) -> ResourceEstimate:
        """Check a submission as `submit` does, but make no job."""
        async with self._checking(submission) as pending:
            return (await pending.plan(self._planner))[1]

    @asynccontextmanager
    async def _checking(self, submission: Submission) -> AsyncIterator["_PendingJob"]:
        self._check_limits(submission)
        workspace = self._workspace
        pending = _PendingJob(workspace.for_key(submission.owner), submission)
        self._being_checked += 1
        try:
            yield pending
        except BurnishError as error:
            raise HTTPError(422, workspace.redactor.hide(str(error), pending.snapshots)) from None
        finally:
            self._being_checked -= 1
            held = [*pending.snapshots.values(), pending.cache]
            await asyncio.to_thread(workspace.snapshots.release, held, sweep=not pending.is_stored)

    def _check_limits(self, submission: Submission) -> None:
        settings, store = self._workspace.settings, self._workspace.store
        if (limit := settings.time_limit) and (submission.time_limit or 0) > limit:
            raise HTTPError(422, f"time_limit: on this server it can be at most {limit:g} seconds.")
        if store.count({"status": "queued"}) + self._being_checked >= (limit := settings.max_queue):
            raise HTTPError(429, f"The queue is full: {limit:,} jobs may wait. Try again later.")

    def _add(self, job: JobRecord, submission: Submission) -> JobRecord:
        quota, folder = self._workspace.quota, self._workspace.snapshots.folder
        if excess := quota.excess(job.owner, job.disk_bytes):
            raise HTTPError(413, excess)
        added = self._workspace.store.add(job, submission)
        quota.add(job.owner, bytes_in(folder / name for name in job.retained))
        return added


class _PendingJob:
    """A submission that is being checked. Each name in it is resolved once, and stays the job's."""

    def __init__(self, workspace: Workspace, submission: Submission) -> None:
        self._workspace, self._submission, self.cache = workspace, submission, ""
        self._bases: dict[str, JobRecord] = {}
        self.snapshots: dict[str, str] = {}
        self.is_stored = False

    async def plan(self, planner: Planner) -> tuple[Recipe, ResourceEstimate]:
        workspace = self._workspace
        resolved, recipe = await asyncio.to_thread(self._resolve)
        estimate = await planner.estimate(resolved, workspace.snapshots.folder / self.cache)
        warnings = [workspace.redactor.hide(text, self.snapshots) for text in estimate.warnings]
        return recipe, replace(estimate, warnings=warnings)

    async def build(self, planner: Planner) -> JobRecord:
        workspace, submission = self._workspace, self._submission
        recipe, estimate = await self.plan(planner)
        workspace.resources.check(needs := workspace.resources.request_for(estimate))
        job_id, created = f"job-{secrets.token_hex(12)}", now()
        spec = replace(
            submission,
            time_limit=submission.time_limit or workspace.settings.time_limit,
            warnings=[*submission.warnings, *estimate.warnings],
            labels=_labels(job_id, submission, recipe),
        )
        job = JobRecord(
            **{name: value for name, value in vars(spec).items() if name != "idempotency_key"},
            id=job_id,
            needs=needs,
            snapshots=self.snapshots,
            cache=self.cache,
            disk_bytes=estimate.disk_bytes,
            bases={name: base.id for name, base in self._bases.items()},
            created_at=created,
            updated_at=created,
            steps=estimate.steps,
            steps_per_epoch=estimate.steps_per_epoch,
        )
        return self._with_adapter_base(job).with_status("queued", "Queued.")

    def _resolve(self) -> tuple[dict[str, Any], Recipe]:
        settings, submission = self._workspace.settings, self._submission
        registry = Registry(settings, self._locate_upload, self._locate_result)
        resolved = apply_allowlist(submission.recipe, registry)
        resolved["output"] = str(settings.dir / "jobs" / "planned")
        recipe = load_recipe(resolved)
        if submission.merge and not recipe.model.lora:
            raise InputError("merge: there is no adapter to merge. Set model.lora, or remove it.")
        self.cache = self._workspace.snapshots.take_cache(submission.owner, resolved)
        return resolved, recipe

    def _locate_upload(self, repository: str) -> Path | None:
        if repository not in self.snapshots:
            if (dataset := self._workspace.datasets.find(repository)) is None:
                return None
            self.snapshots[repository] = self._workspace.snapshots.take(dataset)
        return self._workspace.snapshots.folder / self.snapshots[repository]

    def _locate_result(self, name: str) -> Path | None:
        if name in self._workspace.settings.models:  # A registered name wins.
            return None
        try:
            self._bases[name] = self._bases.get(name) or self._workspace.get_completed(name)
            return self._workspace.model_folder(self._bases[name])
        except HTTPError as error:
            if error.status == 404:
                return None
            raise InputError(error.message) from None

    def _with_adapter_base(self, job: JobRecord) -> JobRecord:
        start = self._bases.get(job.recipe["model"]["name"]) if job.is_adapter else None
        # An adapter that is continued is copied, so only its own base is still needed.
        if not start or not (base := start.adapter_base if start.is_adapter else start.id):
            return job
        # The plan's own warning is of a run that is trained further, which a job's never is.
        warnings = [warning for warning in job.warnings if not warning.startswith(_DEPENDS)]
        warnings.append(f"{_DEPENDS} the model of {base}. To use it elsewhere, download both.")
        return replace(job, adapter_base=base, warnings=warnings)


def _labels(job_id: str, submission: Submission, recipe: Recipe) -> dict[str, str]:
    source = submission.recipe["data"]["train"]
    source = source[0] if isinstance(source, list) else source
    lora_type = "lora_merged" if submission.merge else "lora"
    derived = {
        "namespace": "default",
        "dataset": source["path"] if isinstance(source, Mapping) else source,
        "base_model": submission.recipe["model"]["name"],
        "output_model": f"{submission.labels.get('namespace') or 'default'}/{job_id}",
        "training_type": _NEMO_SPELLINGS.get(recipe.method.name, recipe.method.name),
        "finetuning_type": lora_type if recipe.model.lora else "all_weights",
        "epochs": None if recipe.train.steps else f"{recipe.train.epochs or 1:g}",
        "batch_size": recipe.train.batch_size,
    }
    both = [*derived.items(), *submission.labels.items()]
    labels = {label: str(value) for label, value in both if value is not None}
    return {"model": labels["output_model"].partition("@")[0]} | labels
