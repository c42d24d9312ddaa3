"""Make the first try of a reward's call in the background, as soon as its episode has ended.

Scoring then goes on as if it had just made that try. So results, retries and failures are the same.
"""

import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from burnish.utils import interrupt
from burnish.utils.calls import CallExecutor, CallFailure
from burnish.utils.calls.failures import CallTimeout
from burnish.utils.calls.http import rate_limit_delay
from burnish.utils.calls.threads import POLL_SECONDS, on_new_thread

_UNTRIED = object()


class EarlyCall:
    def __init__(self, call: Callable[[], Any]) -> None:
        self.call, self.outcome = call, _UNTRIED

    def __call__(self) -> Any:
        """Return the outcome of the early try if there was one, and after that try again."""
        outcome, self.outcome = self.outcome, _UNTRIED
        return self.call() if outcome is _UNTRIED else outcome


class EarlyCalls:
    """Runs calls within an executor's concurrency and time-out."""

    def __init__(self, executor: CallExecutor) -> None:
        self._executor, self._changed = executor, threading.Condition()
        self._queue: deque[EarlyCall] = deque()
        self._workers, self._is_paused = 0, False

    def start(self, call: Callable[[], Any]) -> EarlyCall:
        with self._changed:
            self._queue.append(early := EarlyCall(call))
            self._add_worker()
        return early

    @contextmanager
    def finishing(self, calls: Sequence[EarlyCall | None]) -> Iterator[None]:
        """Wait for these calls. If the block has any left to make, no others run meanwhile."""
        started = [call for call in calls if call]
        try:
            with self._changed:
                self._wait(
                    lambda: self._is_paused or all(c.outcome is not _UNTRIED for c in started)
                )
                if len(started) < len(calls) or any(
                    type(c.outcome) is CallFailure for c in started
                ):
                    self._is_paused = True
                if self._is_paused:
                    self._wait(lambda: not self._workers)
            yield
        finally:
            with self._changed:
                taken = set(started)
                self._queue = deque(call for call in self._queue if call not in taken)
                self._is_paused = False
                for _ in self._queue:
                    self._add_worker()

    def close(self) -> None:
        with self._changed:
            self._queue.clear()

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(condition, POLL_SECONDS):
            interrupt.check()

    def _add_worker(self) -> None:
        if not self._is_paused and self._workers < self._executor.concurrency:
            self._workers += 1
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while early := self._next():
            outcome = self._try(early.call)
            with self._changed:
                early.outcome = outcome
                # The executor has the rules for a server that hangs, or asks for a pause.
                if isinstance(outcome, CallFailure):
                    error = outcome.error
                    self._is_paused |= type(error) is CallTimeout
                    self._is_paused |= rate_limit_delay(error) is not None

    def _next(self) -> EarlyCall | None:
        with self._changed:
            self._changed.notify_all()
            if self._queue and not self._is_paused:
                return self._queue.popleft()
            self._workers -= 1
            return None

    def _try(self, call: Callable[[], Any]) -> Any:
        timeout, future = self._executor.timeout, on_new_thread(call)
        deadline = time.monotonic() + timeout
        try:
            result = future.result(None if math.isinf(timeout) else timeout)
            if inspect.isawaitable(result):
                with self._changed:  # The first call starts the loop.
                    future = self._executor.loop.submit(result)
                result = future.result(deadline - time.monotonic())
        except TimeoutError:
            future.cancel()
            return CallFailure(CallTimeout(timeout))
        return result
