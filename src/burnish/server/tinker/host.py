"""The process that holds one registered model, which takes turns with the queued jobs."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from burnish.server import worker_tasks
from burnish.server.borrowed import INITIAL_MEMORY, BorrowedProcess, ProcessDied
from burnish.server.resources import HOST_MEMORY_PER_GPU, Allocation
from burnish.server.service import Service
from burnish.utils.errors import BurnishError

log = logging.getLogger(__name__)

TURN_SECONDS = 600.0
"""Once started, a busy process may keep others waiting for this long."""
IDLE_SECONDS, IDLE_WHILE_WANTED_SECONDS = 600.0, 10.0
SILENT_SECONDS = 3600.0
_TICK_SECONDS = 0.2
_STOPPING = "The server is stopping."


@dataclass(frozen=True)
class _Call:
    method: str
    arguments: tuple[Any, ...]
    result: asyncio.Future[Any]
    starts_process: bool


class _NoRoom(Exception):
    """The model does not fit now. Nothing has run yet, so its calls wait for another process."""


class ModelHost:
    """It is used from the event loop alone. Its worker saves its clients before it is ended."""

    def __init__(self, service: Service, name: str) -> None:
        self._service, self._name = service, name
        self._waiting, self._numbers = deque[_Call](), count()
        self._running: dict[int, _Call] = {}
        self._accepting: BorrowedProcess | None = None
        self._working: asyncio.Task[None] | None = None
        self._memory = INITIAL_MEMORY  # A later process needs as much as the last was granted.
        self._last_heard = 0.0
        self.is_paused = self.is_stopping = False

    async def call(self, method: str, *arguments: Any, starts_process: bool = True) -> Any:
        """Call a method of `TinkerWorker`. Without `starts_process`, only if there is one."""
        is_working = self._working is not None and not self._working.done()
        if not starts_process and (self.is_paused or not is_working):
            return None
        if starts_process and self.is_stopping:
            raise BurnishError(_STOPPING)
        call = _Call(method, arguments, asyncio.get_running_loop().create_future(), starts_process)
        if self._accepting:
            self._send(self._accepting, call)
        else:
            self._waiting.append(call)
        if not is_working:
            self._working = asyncio.create_task(self._work())
        return await call.result

    async def close(self) -> None:
        if self._working:
            self._working.cancel()
            await asyncio.wait([self._working])

    async def _work(self) -> None:
        while self._waiting:
            try:
                await self._run_process(await self._borrow())
            except Exception as error:
                if not isinstance(error, BurnishError):
                    log.exception("The Tinker process of %s failed.", self._name)
                    error = BurnishError("The server failed. Its log has the cause.")
                for call in (*self._running.values(), *self._waiting):
                    if not call.result.cancelled():
                        call.result.set_exception(error)
                self._running, self._waiting = {}, deque()
            for call in [call for call in self._waiting if not call.starts_process]:
                self._waiting.remove(call)
                call.result.set_result(None)

    async def _borrow(self) -> Allocation:
        pool = self._service.resources
        gpus, memory = (1, HOST_MEMORY_PER_GPU) if pool.gpus else (0, self._memory)
        if memory > pool.memory:
            raise BurnishError("The server's --memory is too small for any model.")
        while not (allocation := pool.borrow(gpus, memory, is_waiting=True)):
            if self.is_stopping:
                raise BurnishError(_STOPPING)
            self.is_paused = True
            await asyncio.sleep(_TICK_SECONDS)
        self.is_paused = False
        return allocation

    async def _run_process(self, allocation: Allocation) -> None:
        settings = self._service.settings
        model = settings.models[self._name], settings.tinker_precision
        task = partial(worker_tasks.serve_tinker, *model, self._service.scratch)
        process = BorrowedProcess(settings, allocation, task, "tinker")
        try:
            await self._serve(process)
        except _NoRoom:
            self._waiting.extendleft(reversed(self._running.values()))
            self._running = {}
        except ProcessDied:
            raise BurnishError(
                f"The process of {self._name} died, perhaps for want of memory, and its training "
                "clients with it. Go on from a checkpoint."
            ) from None
        finally:
            self._accepting = None
            await process.end()
            self._service.scheduler.wake()

    async def _serve(self, process: BorrowedProcess) -> None:
        self._accepting = process
        while self._waiting:
            self._send(process, self._waiting.popleft())
        started = self._last_heard = time.monotonic()
        while True:
            await self._receive(process)
            now = time.monotonic()
            idle = 0.0 if self._running else now - self._last_heard
            is_due = now - started > TURN_SECONDS or idle > IDLE_WHILE_WANTED_SECONDS
            if idle > IDLE_SECONDS or (process.is_recalled and is_due):
                break
        self._accepting = None
        while self._running:
            await self._receive(process)
        parking = _Call("park_all", (), asyncio.get_running_loop().create_future(), False)
        self._send(process, parking)
        while self._running:
            await self._receive(process)
        with suppress(BurnishError):  # Each client that is lost says so when it is next used.
            parking.result.result()

    def _send(self, process: BorrowedProcess, call: _Call) -> None:
        self._last_heard = self._last_heard if self._running else time.monotonic()
        self._running[number := next(self._numbers)] = call
        process.send(id=number, method=call.method, arguments=call.arguments)

    async def _receive(self, process: BorrowedProcess) -> None:
        if (message := await process.receive(_TICK_SECONDS)) is None:
            if self._running and time.monotonic() - self._last_heard > SILENT_SECONDS:
                raise BurnishError(f"{self._name} was silent for {SILENT_SECONDS:g} seconds.")
            return
        self._last_heard = time.monotonic()
        if "need" in message:
            self._grant(process, message["need"], message["is_first"])
        elif (result := self._running.pop(message["id"]).result).cancelled():
            return
        elif isinstance(message["result"], BurnishError):
            result.set_exception(message["result"])
        else:
            result.set_result(message["result"])

    def _grant(self, process: BorrowedProcess, need: int, is_first: bool) -> None:
        if grants := process.grow_to(need, has_turn=True):
            self._memory = need
        elif is_first and need <= self._service.resources.memory:
            self._memory = need
            raise _NoRoom
        process.send(grants=grants)
