"""The running server, as its APIs use it."""

import logging
from collections import defaultdict
from contextlib import closing, suppress
from typing import Self

from burnish.server.intake import IsDisconnected, JobIntake
from burnish.server.jobs import JobRecord, Submission
from burnish.server.planner import Planner
from burnish.server.scheduler import JobScheduler
from burnish.server.settings import ServerSettings
from burnish.server.worker_tasks import ResourceEstimate
from burnish.server.workers import WorkerPool
from burnish.server.workspace import Workspace
from burnish.utils.http_error import HTTPError

log = logging.getLogger(__name__)


class Service(Workspace):
    """A workspace that takes in jobs and runs them."""

    def __init__(
        self,
        settings: ServerSettings,
        planner: Planner | None = None,
        workers: WorkerPool | None = None,
    ) -> None:
        super().__init__(settings)
        with self.cleanup as cleanup:
            assign_unowned(self)
            self.planner = cleanup.enter_context(closing(planner or Planner(settings)))
            self.scheduler = JobScheduler(self, workers or WorkerPool(settings))
            self._intake = JobIntake(self, self.planner)
            self.cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup.close()

    def start(self) -> None:
        """Resume what an earlier server left, and run jobs from now on."""
        # Jobs that resume get the processor first. The planner then starts when it is needed.
        if not self.store.count({"status": ["queued", "running"]}):
            self.planner.warm_up()
        self.scheduler.start()
        self.cleanup.callback(self.scheduler.stop)

    async def submit(
        self, submission: Submission, is_disconnected: IsDisconnected | None = None
    ) -> JobRecord:
        """Check and queue a job. Once this returns, the job is on the disk."""
        job = await self._intake.submit(submission, is_disconnected)
        self.scheduler.wake()
        return job

    async def preview(self, submission: Submission) -> ResourceEstimate:
        return await self._intake.preview(submission)

    def cancel(self, name: str) -> JobRecord:
        """Cancel a job. One that is running is `cancelling` until its processes are gone."""

        def cancelled(job: JobRecord) -> JobRecord:
            if job.status in ("completed", "failed"):
                raise HTTPError(409, f"{job.id} has {job.status} already.")
            if job.status == "running":
                return job.with_status("cancelling", "Cancelling.")
            return job.with_status("cancelled", "Cancelled.") if job.status == "queued" else job

        job = self.store.change(self._get_writable(name).id, cancelled)
        self.scheduler.wake()
        return job


def assign_unowned(workspace: Workspace) -> None:
    """Give it all to the first key, except for uploads that other keys have trained on."""
    if not (first := next(iter(workspace.settings.keys), None)):
        return
    count, unowned = workspace.store.give_unowned_to(first), workspace.datasets.uploads
    users = _users_in_format_1(workspace) if unowned.names() else {}
    for record in workspace.entities.all("dataset"):
        repository = "/".join(record.body["files_url"].split("/")[3:5])
        for key in users.get(repository, set()) - {first}:
            with suppress(HTTPError):  # A start that was cut short has made it.
                entities = workspace.entities.for_key(key)
                entities.create("dataset", record.namespace, record.name, record.body)
    for name in unowned.names():
        stores = (workspace.datasets.for_key(key).uploads for key in users.get(name, {first}))
        if False in [store.copy(name, unowned) for store in stores]:
            log.warning("The dataset %s stays without an owner, since its name is taken.", name)
        else:
            unowned.remove(name)
            count += 1
    if count := count + workspace.entities.give_unowned_to(first):
        log.info(
            f"{count} stored jobs, datasets and records had no owner. They now belong to the key "
            f"{first}, or to the keys that have trained on them."
        )


def _users_in_format_1(workspace: Workspace) -> dict[str, set[str]]:
    """Return the keys that trained on each unowned upload. Later jobs used their key's own."""
    users = defaultdict(set)
    for job in workspace.store.find({"owner": [*workspace.settings.keys]}):
        if job.owner and job.cache is None:
            for repository in job.snapshots:
                users[repository].add(job.owner)
    return users
