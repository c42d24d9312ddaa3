"""Run an environment's calls on the right thread, within its concurrency and its time-out.

Users' code never runs on the caller's event loop, where blocking would stall every episode.
"""

import asyncio
import inspect
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from burnish.utils.calls import CallError, CallFailure, threads
from burnish.utils.calls.failures import CallTimeout

Call = Callable[[], Any]
MainThread = Callable[[Call], Awaitable[Any]]
"""It runs a call on the thread that drives the engine."""
Runner = Callable[[Call], Awaitable[Any]]
"""It runs one episode's calls, and returns each one's result or a `CallFailure`."""

# Waiting out every call to something that is dead could take hours.
_MAX_CONSECUTIVE_TIMEOUTS = 16


def result_of(outcome: Any) -> Any:
    """Return what a call returned, or raise its failure as a `CallError`."""
    if isinstance(outcome, CallFailure):
        raise CallError(outcome.reason) from outcome.error
    return outcome


class Dispatcher:
    """A call is never tried again, since it may have had its effect before it failed."""

    def __init__(self, concurrency: int, timeout: float) -> None:
        self._concurrency, self._timeout = concurrency, timeout
        self.can_use_main_thread = (
            concurrency == 1 and threading.current_thread() is threading.main_thread()
        )
        self._loop = threads.BackgroundLoop()
        self._slots = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()
        self._timeouts, self._gave_up_at = 0, 0.0

    def runner(self, is_async: bool, on_main_thread: MainThread) -> Runner:
        """Return what runs all calls to one instance on one thread."""
        if is_async:
            return partial(self._in_background, lambda call: self._loop.submit(_awaited(call)))
        if self.can_use_main_thread:
            return partial(self._on_main_thread, on_main_thread)
        return partial(self._in_background, _EpisodeThread().submit)

    def close(self) -> None:
        self._loop.close()

    async def _on_main_thread(self, on_main_thread: MainThread, call: Call) -> Any:
        queued_at = time.monotonic()

        def run() -> Any:
            if self._gave_up_at > queued_at:
                return CallFailure(CallTimeout(self._timeout))
            return self._counted(threads.on_main_thread(call, self._timeout).result())

        result = await on_main_thread(run)
        if inspect.isawaitable(result):
            return await self._in_background(self._loop.submit, result)
        return result

    async def _in_background(self, submit: Callable[[Any], Future[Any]], call: Any) -> Any:
        queued_at, loop = time.monotonic(), asyncio.get_running_loop()
        async with self._slots.setdefault(loop, asyncio.Semaphore(self._concurrency)):
            if self._gave_up_at > queued_at:
                return CallFailure(CallTimeout(self._timeout))
            try:
                async with asyncio.timeout(self._timeout):
                    result = await asyncio.wrap_future(submit(call))
                    if inspect.isawaitable(result):
                        result = await asyncio.wrap_future(self._loop.submit(result))
            except TimeoutError:
                result = CallFailure(CallTimeout(self._timeout))
            return self._counted(result)

    def _counted(self, result: Any) -> Any:
        """After many time-outs in a row, the calls that are already waiting fail untried."""
        timed_out = isinstance(result, CallFailure) and isinstance(result.error, CallTimeout)
        self._timeouts = self._timeouts + 1 if timed_out else 0
        if self._timeouts >= _MAX_CONSECUTIVE_TIMEOUTS + self._concurrency:
            self._timeouts, self._gave_up_at = 0, time.monotonic()
        return result


async def _awaited(call: Call) -> Any:
    """Run even a plain function on the event loop's thread, where the async methods run."""
    result = call()
    return await result if inspect.isawaitable(result) else result


class _EpisodeThread:
    """Runs calls on one thread, a daemon, so that a hung call cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Call, Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, call: Call) -> Future[Any]:
        if self._last and not self._last.done():  # A call has timed out, and `close` may end it.
            return threads.on_new_thread(call)
        self._last = future = Future[Any]()
        future.set_running_or_notify_cancel()
        self._calls.put((call, future))
        return future


def _serve(calls: SimpleQueue[tuple[Call, Future[Any]] | None]) -> None:
    while request := calls.get():
        call, future = request
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_result(CallFailure(error))
        del request, call, future  # They would keep the episode, and so this thread, alive.
