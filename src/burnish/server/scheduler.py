"""Start queued jobs as room appears, monitor them, and decide what comes after each attempt."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from burnish.server.database import now
from burnish.server.jobs import JobRecord
from burnish.server.quota import bytes_in
from burnish.server.resources import Allocation
from burnish.server.workers import WorkerPool, kill_orphan
from burnish.server.workspace import Workspace
from burnish.utils.child_process import ChildCrashed, ChildProcess
from burnish.utils.errors import (
    BurnishError,
    Interrupted,
    RankFailure,
    ServiceUnavailable,
    WriteError,
)
from burnish.utils.http_error import HTTPError

log = logging.getLogger(__name__)

Transition = Callable[[JobRecord], JobRecord]

_RETRYABLE = (ChildCrashed, Interrupted, ServiceUnavailable, RankFailure, WriteError)
"""Any other failure would only come again."""
# A server's death is seldom a job's doing, but a job that does cause it must not do so forever.
_MAX_SERVER_CRASHES = 25
_MAX_STOPS = 25
_POLL_SECONDS, _RECORD_SECONDS, _SAVE_SECONDS = 0.1, 1.0, 60.0


@dataclass
class _Attempt:
    """One run of a job in a worker. `job` is the record as it was at the start."""

    job: JobRecord
    child: ChildProcess
    allocation: Allocation
    started: float = field(default_factory=time.monotonic)
    recorded: float = field(default_factory=time.monotonic)
    counted_bytes: int = 0
    """It is the size of the job's files when the quota last counted them."""

    @property
    def seconds(self) -> float:
        return round(self.job.seconds + time.monotonic() - self.started, 3)


class JobScheduler:
    """All its work is done by one thread, so only the database is shared with the routes."""

    def __init__(self, workspace: Workspace, workers: WorkerPool) -> None:
        self._workspace, self._store, self._workers = workspace, workspace.store, workers
        self._attempts: dict[str, _Attempt] = {}
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self.is_healthy = True

    def recover(self) -> None:
        """Requeue or cancel the jobs that a server left when it died."""
        retry = self._retry("server_crashes", _MAX_SERVER_CRASHES, "The server died.")
        for job in self._store.find({"status": ["running", "cancelling"]}):
            if job.worker:
                kill_orphan(*job.worker)
            self._change(job, partial(_after_attempt, retry))

    def start(self) -> None:
        self.recover()
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Have running jobs save a checkpoint, and put them back at the head of the queue."""
        self._stopping.set()
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            self._guarded(self._tick)
            self._woken.wait(_POLL_SECONDS if self._attempts else _RECORD_SECONDS)
        deadline = time.monotonic() + _SAVE_SECONDS
        while self._attempts and time.monotonic() < deadline:
            for attempt in self._attempts.values():
                attempt.child.ask_to_stop()
            time.sleep(_POLL_SECONDS)
            self._guarded(self._poll_attempts)
        for attempt in [*self._attempts.values()]:
            self._guarded(partial(self._finish, attempt, _after_shutdown))
        self._workers.close()

    def _guarded(self, work: Callable[[], None]) -> None:
        """Survive any error, since a full disk must not leave the queue without a scheduler."""
        try:
            work()
            self.is_healthy = True
        except Exception:
            if self.is_healthy:
                log.exception("The queue is held up, and will be tried again.")
            self.is_healthy = False
            self._stopping.wait(_RECORD_SECONDS)

    def _tick(self) -> None:
        self._poll_attempts()
        while any(map(self._try_to_start, self._store.heads_of_queues())):
            pass
        self._workers.end_expired()

    def _try_to_start(self, job: JobRecord) -> bool:
        """Return whether the job has left the queue."""
        workspace = self._workspace
        try:
            workspace.resources.check(job.needs)
            task = workspace.training_task(job)
        except (BurnishError, HTTPError) as error:  # The server was restarted with less.
            self._dequeue(job, _fail(workspace.redactor.hide(str(error), job.snapshots)))
            return True
        if (allocation := workspace.resources.reserve(job.needs)) is None:
            return False
        try:
            self._launch(job, task, allocation)
        finally:
            if job.id not in self._attempts:
                allocation.release()
        return True

    def _launch(self, job: JobRecord, task: Callable[[], None], allocation: Allocation) -> None:
        if not job.attempts and (excess := self._workspace.quota.excess(job.owner, job.disk_bytes)):
            self._dequeue(job, _fail(excess))
            return
        child = self._workers.acquire(allocation)
        gpus = f" on GPU {', '.join(allocation.gpus)}" if allocation.gpus else ""
        message = f"Attempt {job.attempts + 1} started{gpus}."
        worker = child.process.pid, child.process.create_time()
        changes: dict[str, Any] = {"attempts": job.attempts + 1, "worker": worker}
        try:
            # This is on the disk before the work is sent, so the next server knows whom to end.
            if self._dequeue(job, lambda job: job.with_status("running", message, **changes)):
                self._attempts[job.id] = _Attempt(job, child, allocation)
                child.start(task, partial(self._workspace.append_log, job))
        finally:
            if job.id not in self._attempts:
                child.end()

    def _poll_attempts(self) -> None:
        for attempt in [*self._attempts.values()]:
            # The operator's limit may have been lowered since the job was submitted.
            limits = attempt.job.time_limit, self._workspace.settings.time_limit
            limit = min(filter(None, limits), default=None)
            if attempt.child.is_done:
                self._finish(attempt, self._outcome(attempt))
            elif self._store.get(attempt.job.id).status == "cancelling":
                self._finish(attempt, lambda job: job)
            elif limit and attempt.seconds > limit:
                self._finish(attempt, _fail(f"It ran past its time limit of {limit:g} seconds."))
            elif time.monotonic() - attempt.recorded > _RECORD_SECONDS:
                attempt.recorded = time.monotonic()
                self._record_progress(attempt)

    def _record_progress(self, attempt: _Attempt) -> None:
        self._count_files(attempt)
        # A job that has started may write what it planned, whatever else fills the quota.
        is_over_plan = attempt.counted_bytes > attempt.job.disk_bytes
        if is_over_plan and (excess := self._workspace.quota.excess(attempt.job.owner)):
            self._finish(attempt, _fail(excess))
        else:
            self._store.change(attempt.job.id, partial(self._with_progress, attempt))

    def _count_files(self, attempt: _Attempt) -> None:
        workspace, job = self._workspace, attempt.job
        size = bytes_in([workspace.folder(job).path, workspace.cache_folder(job)])
        workspace.quota.add(job.owner, max(0, size - attempt.counted_bytes))
        attempt.counted_bytes = size

    def _outcome(self, attempt: _Attempt) -> Transition:
        try:
            attempt.child.result()
        except BurnishError as error:
            cause = self._workspace.redactor.hide(str(error), attempt.job.snapshots)
            if not isinstance(error, _RETRYABLE):
                return _fail(cause)
            if self._stopping.is_set():
                return _after_shutdown
            if isinstance(error, Interrupted):  # systemd may signal a worker before the server.
                return self._retry("stops", _MAX_STOPS, "A signal stopped it.")
            return self._retry("crashes", self._workspace.settings.retries, cause)
        return _complete

    def _finish(self, attempt: _Attempt, outcome: Transition) -> None:
        if outcome is not _complete:  # A job's processes end before its status says so.
            attempt.child.end()
        self._count_files(attempt)
        progressed = partial(self._with_progress, attempt)
        self._change(attempt.job, lambda job: _after_attempt(outcome, progressed(job)))
        del self._attempts[attempt.job.id]
        if outcome is _complete:
            self._workers.release(attempt.child, attempt.job.needs)
        attempt.allocation.release()

    def _with_progress(self, attempt: _Attempt, job: JobRecord) -> JobRecord:
        lines, latest = self._workspace.metrics(job), dict(job.latest)
        for line in lines[max(0, min(job.step, len(lines)) - 1) :]:
            latest |= {k: v for k, v in line.items() if isinstance(v, int | float) and k != "step"}
        step = lines[-1]["step"] if lines else 0
        return replace(job, step=step, latest=latest, seconds=attempt.seconds, updated_at=now())

    def _retry(
        self, counter: Literal["crashes", "server_crashes", "stops"], limit: int, cause: str
    ) -> Transition:
        """Requeue a job, unless this has happened `limit` times since its last new checkpoint."""

        def transition(job: JobRecord) -> JobRecord:
            saved = max(self._workspace.folder(job).run.checkpoints.steps(), default=0)
            if saved > job.saved_step:
                job = replace(job, saved_step=saved, crashes=0, server_crashes=0, stops=0)
            if (count := getattr(job, counter) + 1) <= limit:
                return job.with_status("queued", f"{cause} It will be resumed.", **{counter: count})
            tries = f" It was tried {count} times without progress." if count > 1 else ""
            return job.with_status("failed", cause + tries)

        return transition

    def _dequeue(self, job: JobRecord, transition: Transition) -> bool:
        """Change a queued job. Return False if it has been cancelled or deleted meanwhile."""
        with suppress(HTTPError):
            self._change(job, transition, only_if_queued=True)
            return True
        return False

    def _change(self, job: JobRecord, transition: Transition, only_if_queued: bool = False) -> None:
        def logged(current: JobRecord) -> JobRecord:
            if only_if_queued and current.status != "queued":
                raise HTTPError(409, f"{job.id} is {current.status}.")
            # This is inside the transaction, so whoever sees the status finds the whole log.
            message = (changed := transition(current)).events[-1]["message"]
            with suppress(OSError):
                self._workspace.folder(job).path.mkdir(exist_ok=True)
            self._workspace.append_log(job, message)
            log.info("%s: %s", job.id, message)
            return changed

        self._store.change(job.id, logged)


def _after_attempt(outcome: Transition, job: JobRecord) -> JobRecord:
    job = replace(job, worker=None)
    is_cancelled = job.status == "cancelling"
    return job.with_status("cancelled", "Cancelled.") if is_cancelled else outcome(job)


def _complete(job: JobRecord) -> JobRecord:
    return job.with_status("completed", "Completed.")


def _after_shutdown(job: JobRecord) -> JobRecord:
    return job.with_status("queued", "The server stopped. The job resumes when it is back.")


def _fail(message: str) -> Transition:
    return lambda job: job.with_status("failed", message)
