"""Run an environment's calls on the right thread, within its concurrency and its time-out.

Users' code never runs on the caller's event loop, where blocking would stall every episode.
"""

import asyncio
import inspect
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from burnish.config.fields import Auto
from burnish.data.rows import BadRow
from burnish.utils.calls import CallError, CallFailure, threads
from burnish.utils.calls.failures import CallTimeout
from burnish.utils.errors import WriteError

log = logging.getLogger(__name__)

Call = Callable[[], Any]
MainThread = Callable[[Call], Awaitable[Any]]
"""It runs a call on the thread that drives the engine."""

_ASYNC_CONCURRENCY = 256
# Waiting out every call to something that is dead could take hours.
_MAX_CONSECUTIVE_TIMEOUTS = 16
_HINT_SECONDS, _HINT_FRACTION = 10.0, 0.25


def result_of(outcome: Any) -> Any:
    """Return what a call returned, or raise its failure as a `CallError`."""
    if isinstance(outcome, CallFailure):
        raise CallError(outcome.reason) from outcome.error
    return outcome


@contextmanager
def checking_result() -> Iterator[None]:
    try:
        yield
    except BadRow as fault:
        raise CallError(f"returned something unusable: {fault}") from None


def reading(call: Call, read: Callable[[Any], Any]) -> Call:
    """Return a call that also reads its result, which may take long or need the same thread."""

    def checked(result: Any) -> Any:
        with checking_result():
            return read(result)

    async def checked_later(result: Awaitable[Any]) -> Any:
        return checked(await result)

    return lambda: checked_later(r) if inspect.isawaitable(r := call()) else checked(r)


class InstanceThread:
    """Runs calls on one thread, a daemon, so that a hung call cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Call, Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    def submit(self, call: Call) -> Future[Any]:
        if self._last is None:
            threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
            weakref.finalize(self, self._calls.put, None)
        elif not self._last.done():  # A call has timed out, and `close` may end it.
            return threads.on_new_thread(call)
        self._last = future = Future[Any]()
        future.set_running_or_notify_cancel()
        self._calls.put((call, future))
        return future


class Dispatcher:
    """Each method returns a call's result, or a `CallFailure`.

    A call is never tried again, since it may have had its effect before it failed.
    """

    def __init__(self, concurrency: int | Auto, timeout: float) -> None:
        is_auto = concurrency == "auto"
        self._threads, self._tasks = (1, _ASYNC_CONCURRENCY) if is_auto else (int(concurrency),) * 2
        self.timeout, self.loop = timeout, threads.BackgroundLoop()
        self.can_use_main_thread = (
            self._threads == 1 and threading.current_thread() is threading.main_thread()
        )
        self._slots = weakref.WeakKeyDictionary[Any, dict[int, asyncio.Semaphore]]()
        self._timeouts, self._gave_up_at = 0, 0.0
        self._may_hint, self._waited, self._first_call = is_auto, 0.0, 0.0

    async def on_loop(self, call: Call, limit: int | None = None) -> Any:
        """Run even a plain function on the event loop that all async code shares."""
        limit = min(self._tasks, limit or self._tasks)
        return await self._limited(lambda: self.loop.submit(_awaited(call)), limit)

    async def on_thread(self, call: Call, thread: InstanceThread) -> Any:
        return await self._limited(lambda: thread.submit(call), self._threads)

    async def on_main_thread(self, call: Call, main_thread: MainThread) -> Any:
        queued_at = time.monotonic()

        def run() -> Any:
            if self._gave_up_at > queued_at:
                return CallFailure(CallTimeout(self.timeout))
            started, computed = time.monotonic(), time.thread_time()
            result = threads.on_main_thread(call, self.timeout).result()
            self._hint_if_slow(started, time.thread_time() - computed)
            return self._counted(result, 1)

        result = await main_thread(run)
        return await self.on_loop(lambda: result) if inspect.isawaitable(result) else result

    def close(self) -> None:
        self.loop.close()

    async def _limited(self, start: Callable[[], Future[Any]], limit: int) -> Any:
        queued_at, slots = time.monotonic(), self._slots.setdefault(asyncio.get_running_loop(), {})
        async with slots.setdefault(limit, asyncio.Semaphore(limit)):
            if self._gave_up_at > queued_at:
                return CallFailure(CallTimeout(self.timeout))
            try:
                async with asyncio.timeout(self.timeout):
                    result = await asyncio.wrap_future(start())
                    if inspect.isawaitable(result):
                        result = await asyncio.wrap_future(self.loop.submit(result))
            except TimeoutError:
                result = CallFailure(CallTimeout(self.timeout))
            return self._counted(result, limit)

    def _counted(self, result: Any, limit: int) -> Any:
        """After many time-outs in a row, the calls that are already waiting fail untried."""
        error = result.error if isinstance(result, CallFailure) else None
        if isinstance(error, WriteError):  # The disk is full, which is not the episode's fault.
            raise error
        self._timeouts = self._timeouts + 1 if isinstance(error, CallTimeout) else 0
        if self._timeouts >= _MAX_CONSECUTIVE_TIMEOUTS + limit:
            self._timeouts, self._gave_up_at = 0, time.monotonic()
        return result

    def _hint_if_slow(self, started: float, cpu_seconds: float) -> None:
        """Only waiting counts, since threads would not speed up Python that computes."""
        now, self._first_call = time.monotonic(), self._first_call or started
        self._waited += now - started - cpu_seconds
        elapsed = now - self._first_call
        if self._may_hint and self._waited > max(_HINT_SECONDS, _HINT_FRACTION * elapsed):
            self._may_hint = False
            log.warning(
                "environment: the run has spent %.0f of its last %.0f seconds waiting for "
                "synchronous calls, one at a time. If they are safe in threads, set "
                "environment.concurrency=32, or else make them async.",
                self._waited,
                elapsed,
            )


@dataclass
class Caller:
    """Runs one episode's calls. All of its synchronous ones run on one thread."""

    dispatcher: Dispatcher
    main_thread: MainThread
    thread: InstanceThread = field(default_factory=InstanceThread)
    has_timed_out: bool = False

    async def __call__(self, call: Call, on_loop: bool = False) -> Any:
        """Return the call's result, or a `CallFailure`."""
        if on_loop:
            result = await self.dispatcher.on_loop(call)
        elif self.dispatcher.can_use_main_thread:
            result = await self.dispatcher.on_main_thread(call, self.main_thread)
        else:
            result = await self.dispatcher.on_thread(call, self.thread)
        self.has_timed_out |= isinstance(result, CallFailure) and type(result.error) is CallTimeout
        return result


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


async def _awaited(call: Call) -> Any:
    result = call()
    return await result if inspect.isawaitable(result) else result


def _serve(calls: SimpleQueue[tuple[Call, Future[Any]] | None]) -> None:
    while request := calls.get():
        call, future = request
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_result(CallFailure(error))
        del request, call, future  # They would keep the episode, and so this thread, alive.
