"""Queue chats for one process, which lasts while it is used and no job needs its room."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import JsonObject
from burnish.server import worker_tasks
from burnish.server.borrowed import INITIAL_MEMORY, BorrowedProcess, ProcessDied
from burnish.server.chat.request import ChatRequest, model_not_found
from burnish.server.resources import HOST_MEMORY_PER_GPU
from burnish.server.service import Service

log = logging.getLogger(__name__)

MAX_RUNNING = MAX_WAITING = 64
IDLE_SECONDS = 300.0
RECALL_SECONDS = 60.0
"""A reply may keep a job waiting for this long."""
SILENT_SECONDS = 900.0
"""This is enough to load a large model."""
_TICK_SECONDS, _HANDOVER_SECONDS = 0.2, 2.0


def _start_process(service: Service) -> BorrowedProcess:
    """Start it on a GPU that no job has, or else on the CPU."""
    pool = service.resources
    if not (first := pool.borrow(1, HOST_MEMORY_PER_GPU) or pool.borrow(0, INITIAL_MEMORY)):
        message = "Jobs hold all of the server's memory. Try again when one has ended."
        raise ChatError(message, code="out_of_memory", status=503)
    return BorrowedProcess(service.settings, first, worker_tasks.serve_chat, "chat")


@dataclass(eq=False)
class QueuedChat:
    request: ChatRequest
    location: str
    """This is the model's folder or Hub id."""
    is_job_result: bool
    is_withdrawn: bool = False
    # Unbounded, so that a slow reader holds nobody up. The reply's own length bounds it.
    outbox: asyncio.Queue[JsonObject | ChatError] = field(default_factory=asyncio.Queue)

    @property
    def is_deleted(self) -> bool:
        return self.is_job_result and not os.path.isdir(self.location)

    async def events(self) -> AsyncIterator[JsonObject]:
        """Yield the event that says it has started, each piece, and the usage."""
        while not isinstance(event := await self.outbox.get(), ChatError):
            yield event
            if "usage" in event:
                return
        raise event


class ChatScheduler:
    """It is used from the event loop alone."""

    def __init__(self, service: Service) -> None:
        self._service, self._waiting = service, deque[QueuedChat]()
        self._running: dict[int, QueuedChat] = {}
        self._numbers = count()
        self._process: BorrowedProcess | None = None
        self._working: asyncio.Task[None] | None = None
        self._arrived = asyncio.Event()

    @contextmanager
    def queued(self, chat: QueuedChat) -> Iterator[None]:
        """Queue a chat. Leaving the block withdraws it, if it is not over."""
        if len(self._waiting) >= MAX_WAITING:
            message = f"{MAX_WAITING} chat requests are waiting already. Try again shortly."
            raise ChatError(message, code="rate_limit_exceeded", status=429)
        self._waiting.append(chat)
        self._arrived.set()
        if self._running:  # It joins them at once, without waiting for their next event.
            self._send_waiting()
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        try:
            yield
        finally:
            chat.is_withdrawn = True
            with suppress(ValueError):
                self._waiting.remove(chat)

    async def close(self) -> None:
        if self._working:
            self._working.cancel()
            await asyncio.wait([self._working])

    async def _work(self) -> None:
        last_used = time.monotonic()
        try:
            while (process := self._process) or self._waiting:
                is_idle = not self._waiting and time.monotonic() - last_used > IDLE_SECONDS
                if process and (is_idle or process.is_recalled or process.child.is_done):
                    await self._end_process()
                elif self._waiting:
                    await self._serve()
                    last_used = time.monotonic()
                else:
                    self._arrived.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_TICK_SECONDS):
                            await self._arrived.wait()
        finally:
            if self._process:
                await self._process.end()

    async def _serve(self) -> None:
        """Serve until no chat is running. A failure ends the process, and all of its chats."""
        try:
            self._process = self._process or _start_process(self._service)
            self._send_waiting()
            await self._relay(self._process)
            return
        except ChatError as error:
            failure = error
        except ProcessDied:
            message = "The chat process died, perhaps for want of memory. It starts again."
            failure = ChatError(message, status=500)
        except Exception:
            log.exception("A chat request failed.")
            failure = ChatError("Chat failed. The log has the cause.", status=500)
        failed = self._running.values() if self._process else [self._waiting.popleft()]
        for chat in failed:
            chat.outbox.put_nowait(failure)
        self._running = {}
        await self._end_process()

    def _send_waiting(self) -> None:
        process = self._process
        while process and self._waiting and len(self._running) < MAX_RUNNING:
            if self._running and process.is_recalled:
                break
            self._running[number := next(self._numbers)] = chat = self._waiting.popleft()
            process.send(id=number, request=chat.request, location=chat.location)

    async def _relay(self, process: BorrowedProcess) -> None:
        """Pass the chats' events on. If this raises, the process is of no more use."""
        last_event = last_unrecalled = time.monotonic()
        while self._running:
            message, now = await process.receive(_TICK_SECONDS) or {}, time.monotonic()
            last_event = now if message else last_event
            last_unrecalled = last_unrecalled if process.is_recalled else now
            if now - last_unrecalled > RECALL_SECONDS:
                raise ChatError("A job needed the chat model's memory. Try again.", status=503)
            if now - last_event > SILENT_SECONDS:
                raise ChatError(f"The model was silent for {SILENT_SECONDS:g} seconds.", status=504)
            if "need" in message:
                process.send(grants=process.grow_to(message["need"]))
            for number, event in message.get("events", ()):
                self._deliver(number, event)
            for number, chat in [*self._running.items()]:
                if chat.is_withdrawn or chat.is_deleted:
                    process.send(cancel=number)
                    # Nobody reads this if the chat was withdrawn.
                    error = model_not_found(f"{chat.request.model} has been deleted.")
                    self._deliver(number, {"error": error})
            if self._running:
                self._send_waiting()

    def _deliver(self, number: int, event: JsonObject) -> None:
        if chat := self._running.get(number):
            chat.outbox.put_nowait(event.get("error", event))
        if event.keys() & {"error", "usage"}:
            self._running.pop(number, None)
        if event.get("is_fatal"):
            raise ChatError("The chat process failed, and starts again.", status=500)

    async def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.end()
        if process and process.is_recalled:  # The job gets the room before the next request can.
            self._service.scheduler.wake()
            await asyncio.sleep(_HANDOVER_SECONDS)
