"""Where an agent's episodes run: a child process that can be killed, and never outlives the run.

There the agent's Python does not compete with the engine's for the interpreter, and whatever
processes it starts are that child's descendants.
"""

import asyncio
import copy
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from burnish.rollouts.agents.program import Outcome, Program, ProgramSpec
from burnish.utils.calls.threads import BackgroundLoop, blocking_sigusr1, on_new_thread
from burnish.utils.child_process import ChildProcess
from burnish.utils.errors import InputError
from burnish.utils.process_tree import kill_process_tree

log = logging.getLogger(__name__)

_SECONDS_TO_CANCEL, _MAX_THREADS = 5.0, 4096


class HostLost(Exception):
    """The process has died or is stuck, which any of the episodes in it may have caused."""

    def __init__(self, reason: str, episodes: int) -> None:
        super().__init__(reason)
        self.episodes = episodes


class ProcessHost:
    def __init__(self, spec: ProgramSpec) -> None:
        self._connection, child_end = Pipe()
        with child_end, blocking_sigusr1():
            self._child = ChildProcess(os.environ, pass_fds=[child_end.fileno()])
            serve = partial(_serve, spec, child_end.fileno())
        self._child.start(serve, lambda line: log.info("%s", line))
        self._sender = ThreadPoolExecutor(1)  # A stuck process must not block the episodes' loop.
        self._numbers, self._closing = count(1), threading.Lock()
        self._loaded: Future[tuple[str, str]] = Future()
        self._replies: dict[int, Future[Any]] = {0: self._loaded}
        self._lost: HostLost | None = None
        threading.Thread(target=self._receive, daemon=True).start()

    async def identify(self) -> tuple[str, str]:
        """Wait until it has loaded the program, and return that one's label and fingerprint."""
        try:
            return await asyncio.shield(asyncio.wrap_future(self._loaded))
        except HostLost as error:
            raise InputError(f"agent: loading it {error}") from None

    async def run(self, row: dict[str, Any], base_url: str, api_key: str) -> Outcome:
        if self._lost:
            raise HostLost(str(self._lost), self._lost.episodes + 2)  # This one is not at fault.
        number = next(self._numbers)
        self._replies[number] = reply = Future[Any]()
        self._sender.submit(self._connection.send, (number, (row, base_url, api_key)))
        if self._lost:
            raise self._lost
        try:
            return await asyncio.wrap_future(reply)
        except asyncio.CancelledError:
            self._replies[number] = ended = Future[Any]()
            self._sender.submit(self._connection.send, (number, None))
            if not await asyncio.wrap_future(on_new_thread(partial(self._ends, ended))):
                assert self._lost is not None
                raise self._lost from None
            raise

    def close(self) -> None:
        with self._closing:
            self._child.end()

    def _ends(self, reply: Future[Any]) -> bool:
        if self._lost or wait([reply], _SECONDS_TO_CANCEL).done:
            return not self._lost
        self._lose("blocked the event loop that all async episodes share")
        self.close()
        return False

    def _lose(self, reason: str) -> None:
        self._lost = self._lost or HostLost(reason, len(self._replies))

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, value = self._connection.recv()
                if reply := self._replies.pop(number, None):
                    _resolve(reply, value)
        self.close()
        self._lose(f"ended its process. {self._child.describe_exit()}")
        for reply in list(self._replies.values()):
            _resolve(reply, self._lost)


class ThreadHost:
    """A function that is given from Python runs here, with the objects that it refers to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._program, self._loop = Program(function), _agents_loop()

    async def identify(self) -> tuple[str, str]:
        return self._program.label, self._program.fingerprint

    async def run(self, row: dict[str, Any], base_url: str, api_key: str) -> Outcome:
        work = self._program.run(copy.deepcopy(row), base_url, api_key)
        return await asyncio.wrap_future(self._loop.submit(work))

    def close(self) -> None:
        self._loop.close()
        self._program.close()


def _agents_loop() -> BackgroundLoop:
    """asyncio's own few threads would let only a few episodes call blocking code at a time."""

    async def add_threads() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MAX_THREADS))

    (loop := BackgroundLoop()).submit(add_threads()).result()
    return loop


def _resolve(future: Future[Any], value: Any) -> None:
    with suppress(InvalidStateError):
        future.set_exception(value) if isinstance(value, Exception) else future.set_result(value)


def _serve(spec: ProgramSpec, descriptor: int) -> None:
    """This runs in the child. Each message starts an episode or cancels one, and is answered."""
    os.set_inheritable(descriptor, False)
    parent, loop = Connection(descriptor), _agents_loop()
    tasks: dict[int, asyncio.Task[Any]] = {}
    try:
        program = Program(spec)
    except InputError as error:
        parent.send((0, InputError(str(error))))
        return
    parent.send((0, (program.label, program.fingerprint)))

    async def answer(number: int, arguments: tuple[Any, ...] | None) -> None:
        outcome = None
        if arguments:
            tasks[number] = asyncio.create_task(program.run(*arguments))
            try:
                outcome = await tasks[number]
            finally:
                del tasks[number]
        elif task := tasks.get(number):
            task.cancel()
            await asyncio.wait([task])
        parent.send((number, outcome))

    with suppress(EOFError, OSError):
        while True:
            loop.submit(answer(*parent.recv()))
    kill_process_tree(psutil.Process())  # Returning would end this one before its descendants.
