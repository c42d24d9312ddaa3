"""Run episodes as coroutines on a background thread, while the trainer's thread drives the engine.

An episode awaits its replies and its tools, so only `lockstep.py` makes one wait for another. With
servers, the episodes go on while the trainer's thread learns.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, TypeVar

from burnish.sampling import Job, Request, Response, Session
from burnish.sampling.session import Groups
from burnish.utils import interrupt
from burnish.utils.calls.threads import POLL_SECONDS, BackgroundLoop
from burnish.utils.seeds import derive_seed
from burnish.utils.timer import Timer

T = TypeVar("T")


class Scheduler:
    """`lockstep` is the recipe's `engine.lockstep`."""

    def __init__(self, lockstep: bool | Literal["auto"] = "auto") -> None:
        self.lockstep, self._needs_lockstep = lockstep, False
        self.tokens_per_request: int | None = None
        """If set, a longer response is asked for in parts, which may come from newer weights."""
        self._loop = BackgroundLoop()
        self._lock = threading.Lock()  # No job may reach a session that has been left.
        self._session: Session | None = None
        self._held: list[Job] = []  # These came between two sessions.
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._tasks: dict[Future[Any], asyncio.Task[Any] | None] = {}
        self._has_work = threading.Event()

    # Coroutines call these.

    @property
    def in_lockstep(self) -> bool:
        """Whether episodes take turns together. By default, only if a run needs it to repeat."""
        return self._needs_lockstep if self.lockstep == "auto" else self.lockstep

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            if self._session:
                self._session.submit(jobs)
            else:
                self._held += jobs
        self._has_work.set()

    async def sample(self, job: Job) -> Groups:
        if (size := self.tokens_per_request) and job.params.max_new_tokens > size:
            return await gather(
                gather(self._sample_in_parts(job, request, seed, size) for seed in request.seeds)
                for request in job.requests
            )
        self.submit([job])
        return await asyncio.wrap_future(job.future)

    async def _sample_in_parts(self, job: Job, request: Request, seed: int, size: int) -> Response:
        async def after(tokens: tuple[int, ...]) -> Response:
            seeds = (derive_seed(seed, len(tokens)) if tokens else seed,)
            rest = replace(request, prompt=request.prompt + tokens, seeds=seeds)
            params = replace(job.params, max_new_tokens=min(size, limit - len(tokens)))
            ((part,),) = await self.sample(Job([rest], params, job.affinity, job.episodes))
            return part

        limit = job.params.max_new_tokens
        response = await after(())
        while response.stop_reason == "length" and len(response.tokens) < limit:
            response = response.followed_by(await after(response.tokens))
        return response

    async def on_main_thread(self, call: Callable[[], T]) -> T:
        """Have the thread that drives the engine make a call, which may then use signals."""
        self._calls.append((call, future := Future[T]()))
        self._has_work.set()
        return await asyncio.wrap_future(future)

    # The trainer's thread calls these.

    def run(self, work: Coroutine[Any, Any, T], session: Session | None = None) -> T:
        with self.serving(session):
            return self.result(self.start(work))

    @contextmanager
    def serving(self, session: Session | None) -> Iterator[None]:
        """Send jobs to this session during the block. An error in it cancels all work."""
        self._needs_lockstep = bool(session and self.lockstep == "auto" and session.needs_lockstep)
        with self._lock:
            self._session, held, self._held = session, self._held, []
        try:
            self.submit(held)
            yield
        except BaseException as error:
            self.cancel(wait_for_it=not isinstance(error, KeyboardInterrupt))
            raise
        finally:
            with self._lock:
                self._session = None

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        async def run() -> None:
            self._tasks[future] = asyncio.current_task()
            try:
                future.set_result(await work)
            except BaseException as error:
                future.set_exception(error)
            finally:
                del self._tasks[future]
                self._has_work.set()

        self._tasks[future := Future[T]()] = None
        self._loop.submit(run())
        return future

    def result(self, future: Future[T], timer: Timer | None = None) -> T:
        self.run_until(future.done, timer)
        return future.result()

    def run_until(self, is_done: Callable[[], object], timer: Timer | None = None) -> None:
        """Drive the engine and make the coroutines' calls, which `timer` counts as rewards."""
        while not is_done():
            self._has_work.clear()
            while self._calls:
                with timer.timing("rewards") if timer else nullcontext():
                    _make_call(*self._calls.popleft())
            if not (self._session and self._session.step()) and not is_done():
                self._has_work.wait(POLL_SECONDS)
                interrupt.check()

    def cancel(self, wait_for_it: bool = True) -> None:
        """Cancel all work. Its clean-up may need this thread, to close an environment."""

        async def cancel_tasks() -> None:
            for task in filter(None, list(self._tasks.values())):
                task.cancel()

        if self._tasks:
            with self._lock:
                self._session = None
            self._loop.submit(cancel_tasks())
            with interrupt.deferred():
                self.run_until(lambda: not (wait_for_it and self._tasks))

    def close(self) -> None:
        self.cancel()
        self._loop.close()


async def gather(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the calls at once. The first error cancels the others, and is raised as it is.

    Unlike the replicas' `gather_or_cancel`, it cancels only once, so that clean-up can finish.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


def _make_call(call: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            if not isinstance(error, Exception):
                future.set_exception(asyncio.CancelledError())
                raise
            future.set_exception(error)
