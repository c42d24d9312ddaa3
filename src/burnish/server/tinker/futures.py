"""Requests whose results are fetched later, and the order in which a model's requests run."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from burnish.utils.errors import BurnishError, InputError
from burnish.utils.http_error import HTTPError

log = logging.getLogger(__name__)

Result = dict[str, Any] | bytes
"""It is JSON, or a protobuf message."""

MAX_OPEN, MAX_OPEN_BYTES = 4096, 2**28
"""A key may have this many requests that it has not fetched, with bodies of this size in all."""
GAP_SECONDS = 60.0
_UNFETCHED_SECONDS, _FETCHED_SECONDS = 3600.0, 120.0  # A poll is repeated if its answer is lost.


@dataclass
class _Future:
    owner: str | None
    size: int
    task: asyncio.Task[Result]
    is_open: bool = True
    expiry: float = float("inf")


class Futures:
    """A request's id follows from its number, so one that is sent again finds the first."""

    def __init__(self, hide: Callable[[str], str]) -> None:
        self._hide = hide
        self._futures: dict[str, _Future] = {}
        self._open, self._open_bytes = Counter[str | None](), Counter[str | None]()

    def start(
        self,
        id: str,
        owner: str | None,
        work: Callable[[], Awaitable[Result]],
        size: int = 0,
        is_awaited: bool = False,
    ) -> dict[str, Any]:
        """Start the work, unless that has been done. Limits spare one that others wait for."""
        if id not in self._futures:
            is_full = self._open[owner] >= MAX_OPEN or self._open_bytes[owner] > MAX_OPEN_BYTES
            if is_full and not is_awaited:
                raise HTTPError(429, "This key has too many open requests. Wait for some results.")
            self._futures[id] = _Future(owner, size, asyncio.create_task(self._run(id, work)))
            self._open[owner] += 1
            self._open_bytes[owner] += size
        return {"request_id": id}

    async def result(self, id: str, owner: str | None, seconds: float) -> Result | None:
        """Return None if it is not ready within that time."""
        if (future := self._futures.get(id)) is None or future.owner != owner:
            message = "This request is not known. The server may have restarted since it was sent."
            return {"error": message, "category": "server"}
        if not (await asyncio.wait([future.task], timeout=seconds))[0]:
            return None
        self._close(future)
        future.expiry = time.monotonic() + _FETCHED_SECONDS
        return future.task.result()

    def forget_expired(self) -> None:
        for id in [id for id, each in self._futures.items() if each.expiry < time.monotonic()]:
            self._close(self._futures.pop(id))

    def _close(self, future: _Future) -> None:
        self._open[future.owner] -= future.is_open
        self._open_bytes[future.owner] -= future.is_open * future.size
        future.is_open = False

    async def _run(self, id: str, work: Callable[[], Awaitable[Result]]) -> Result:
        """Return a failure as a result, since the SDK would repeat a failed poll without end."""
        try:
            return await work()
        except ValidationError as error:
            message, is_users = explain(error), True
        except HTTPError as error:
            message, is_users = error.message, error.status < 500
        except BurnishError as error:
            message, is_users = str(error), isinstance(error, InputError)
        except Exception:
            log.exception("A request of the Tinker API failed.")
            message, is_users = "The server failed. Its log has the cause.", False
        finally:
            self._futures[id].expiry = time.monotonic() + _UNFETCHED_SECONDS
        return {"error": self._hide(message), "category": "user" if is_users else "server"}


def explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"])) or "The body"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}."


class Order:
    """It runs requests one at a time, by their numbers, whichever way they arrive."""

    def __init__(self) -> None:
        self.next = 0
        self._arrived: set[int] = set()
        self._moved = asyncio.Condition()

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        self._arrived.add(number)
        async with self._moved:
            try:
                while self.next < number:
                    await self._wait_for_next()
                if self.next > number:
                    raise InputError(
                        f"Request {number} was not run now: it has run before, or an earlier one "
                        "never arrived."
                    )
                yield
            finally:
                self.next += self.next == number
                self._arrived.discard(number)
                self._moved.notify_all()

    async def drain(self) -> None:
        async with self._moved:
            await self._moved.wait_for(lambda: not self._arrived)

    async def _wait_for_next(self) -> None:
        """If it never comes, skip those behind it, so that no step is taken on half a batch."""
        missing = self.next
        with suppress(TimeoutError):
            async with asyncio.timeout(GAP_SECONDS):
                await self._moved.wait()
                return
        if self.next == missing and missing not in self._arrived:
            self.next = max(self._arrived) + 1
