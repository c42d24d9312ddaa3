"""Call functions in a child process that can be killed, and that never outlives its parent."""

import runpy
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

import psutil

from burnish.utils import interrupt
from burnish.utils.errors import BurnishError
from burnish.utils.process_tree import kill_process_tree
from burnish.utils.secrets import redact
from burnish.utils.serialization import encode, python_path

T = TypeVar("T")

_REPEAT_SIGTERM_SECONDS, _DRAIN_SECONDS, _POLL_SECONDS = 3.0, 5.0, 0.1


class ChildCrashed(BurnishError):
    """The process ended without a result."""


class ChildProcess:
    """A Python process that runs one call at a time.

    It prints a marker after each call, and only then sends the result. So all of a call's output
    is relayed before its result is ready.
    """

    def __init__(
        self, environment: Mapping[str, str], niceness: int = 0, pass_fds: Sequence[int] = ()
    ) -> None:
        self._marker = secrets.token_hex(16)
        self._connection, child_end = Pipe()
        command = [sys.executable, "-P", "-u", "-m", "burnish.utils.child_main"]
        with child_end:
            self._process = subprocess.Popen(
                [*command, str(child_end.fileno()), self._marker, str(niceness)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=python_path(environment),
                pass_fds=[child_end.fileno(), *pass_fds],
                start_new_session=True,  # Signals reach it through us, once.
            )
        self.process = psutil.Process(self._process.pid)
        self._on_output: Callable[[str], None] = lambda line: None
        self._outcome: tuple[Any, BurnishError | None] = None, None
        self._has_result = threading.Event()
        self._last_line, self._sigterm_time, self._is_closed = "", 0.0, False
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def call(self, function: Callable[[], T], timeout: float = float("inf")) -> T:
        """Return the function's result. A `TimeoutError` or an interrupt kills the process."""
        self.start(function, lambda line: None)
        deadline = time.monotonic() + timeout
        try:
            while not self.wait(min(_POLL_SECONDS, timeout)):
                interrupt.check()
                if time.monotonic() >= deadline:
                    raise TimeoutError
        except BaseException:
            self.end()
            raise
        return self.result()

    def start(
        self, function: Callable[[], Any], on_output: Callable[[str], None], last: bool = False
    ) -> None:
        """Start a call. `on_output` gets its redacted lines. After the `last`, the child exits."""
        message = encode(function, {}), last
        self._on_output, self._last_line, self._sigterm_time = on_output, "", 0.0
        self._has_result.clear()
        # A long message blocks until the child reads it.
        threading.Thread(target=self._send, args=(message,), daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def is_done(self) -> bool:
        return self._has_result.is_set() or self.has_ended

    @property
    def was_asked_to_stop(self) -> bool:
        return bool(self._sigterm_time)

    def wait(self, seconds: float) -> bool:
        """Return whether `result` is ready within that time."""
        deadline = time.monotonic() + seconds
        while not self.is_done and time.monotonic() < deadline:
            self._has_result.wait(_POLL_SECONDS)
        return self.is_done

    def result(self) -> Any:
        """Return the call's result, or raise its `BurnishError`, or else `ChildCrashed`."""
        if not self._has_result.is_set():
            self.end()  # The result may still be on its way.
        if not self._has_result.is_set():
            raise ChildCrashed(self.describe_exit())
        value, error = self._outcome
        if error:
            raise error
        return value

    def ask_to_stop(self) -> None:
        """Send SIGTERM, and again later, since a run that is just finishing swallows it."""
        now = time.monotonic()
        if not self._sigterm_time or now - self._sigterm_time > _REPEAT_SIGTERM_SECONDS:
            self._sigterm_time = now
            self._process.terminate()

    def end(self) -> None:
        """Kill the process and its descendants."""
        if self._is_closed:  # Its id may be another process's by now.
            return
        self._is_closed = True
        kill_process_tree(self.process)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DRAIN_SECONDS)
        self._relay.join(_DRAIN_SECONDS)
        self._connection.close()

    def describe_exit(self) -> str:
        status = self._process.returncode
        if status is None or status == -signal.SIGKILL:
            return "It was killed, perhaps for want of memory."
        if status < 0:
            return f"It was ended by a signal: {signal.strsignal(-status)}."
        return self._last_line or f"It ended with status {status}."

    def _send(self, message: Any) -> None:
        with suppress(OSError):
            self._connection.send(message)

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output, suppress(EOFError, OSError):
            for raw in output:
                text, marker, _ = raw.decode(errors="replace").partition(self._marker)
                if text or not marker:
                    line = redact(text.rstrip())
                    self._last_line = line or self._last_line
                    self._on_output(line)
                if marker:
                    self._outcome = self._connection.recv()
                    self._has_result.set()


_load_script = cache(runpy.run_path)


def call_in_script(path: str, name: str, *arguments: Any) -> Any:
    """Call a function of a standalone file, without importing the package that holds it."""
    return _load_script(path)[name](*arguments)
