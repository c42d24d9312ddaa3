"""A child process that serves requests on resources which it borrows from the jobs."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import Pipe
from typing import Any

from burnish.server.resources import Allocation
from burnish.server.settings import ServerSettings
from burnish.server.workers import child_environment
from burnish.utils.child_process import ChildProcess

log = logging.getLogger(__name__)

INITIAL_MEMORY = 2**29


class ProcessDied(Exception):
    pass


class BorrowedProcess:
    """`task` gets the descriptor of the pipe by which the two exchange messages."""

    def __init__(
        self, settings: ServerSettings, first: Allocation, task: Callable[[int], None], name: str
    ) -> None:
        self._pool, self._allocations = first.pool, [first]
        self._sender = ThreadPoolExecutor(1)  # A long message blocks until the child reads it.
        try:
            self._pipe, child_end = Pipe()
            with child_end:
                environment = child_environment(settings, first.gpus, settings.threads)
                self.child = ChildProcess(environment, settings.nice, [fd := child_end.fileno()])
        except BaseException:
            first.release()
            raise
        self.child.start(partial(task, fd), partial(log.info, "%s: %s", name))

    @property
    def is_recalled(self) -> bool:
        return any(allocation.is_recalled for allocation in self._allocations)

    def grow_to(self, memory: int, has_turn: bool = False) -> bool:
        """Return whether the process may hold this much memory in all."""
        extra = memory - sum(allocation.needs.memory for allocation in self._allocations)
        if extra > 0 and (allocation := self._pool.borrow(0, extra, has_turn=has_turn)):
            self._allocations.append(allocation)
            return True
        return extra <= 0

    def send(self, **message: Any) -> None:
        self._sender.submit(self._pipe.send, message)

    async def receive(self, timeout: float) -> dict[str, Any] | None:
        try:
            is_ready = await asyncio.to_thread(self._pipe.poll, timeout)
            return self._pipe.recv() if is_ready else None
        except (EOFError, OSError):
            raise ProcessDied from None

    async def end(self) -> None:
        try:
            await asyncio.to_thread(self.child.end)
        finally:
            self._sender.submit(self._pipe.close)
            for allocation in self._allocations:
                allocation.release()
