"""A server that Burnish starts, on loopback, and that never outlives it."""

import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from burnish.recipe.environment import redact
from burnish.sampling.remote import guard

_HOST = "127.0.0.1"
_PRIVATE = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# With the launcher's variables, a server would try to join training's process group.
_LAUNCHERS = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_")
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception|error): .*")
_QUOTED_CHARACTERS = 300


class ServerProcess:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self.log, port = log, _free_port()
        self.url = f"http://{_HOST}:{port}"
        inherited = {k: v for k, v in os.environ.items() if not _LAUNCHERS.match(k)}
        # As if its environment were activated: it runs tools from there, such as ninja.
        path = os.pathsep.join([str(Path(command[0]).parent), os.environ.get("PATH", os.defpath)])
        guarded = [sys.executable, "-I", guard.__file__, str(os.getpid()), *command]
        with log.open("ab") as file:
            self._log_start = file.tell()
            self._guard = subprocess.Popen(
                [*guarded, "--host", _HOST, "--port", str(port)],
                env={**inherited, **variables, **_PRIVATE, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C is for the run, which then stops the server.
            )

    def ending(self) -> str | None:
        """How it ended, if it has."""
        if (status := self._guard.poll()) is None:
            return None
        if status == 128 + signal.SIGKILL:  # Nothing in its log would be the cause.
            return "was killed, perhaps for want of memory"
        cause = self._first_error()
        return f"ended with status {status}" + (f" ({cause})" if cause else "")

    def ask_to_stop(self) -> None:
        self._guard.terminate()

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # Stuck in a driver; it has been sent SIGKILL.
            self._guard.wait(2 * guard.GRACE_SECONDS)

    def _first_error(self) -> str:
        """Later ones only say that a worker has failed."""
        with suppress(OSError), self.log.open(errors="replace") as file:
            file.seek(self._log_start)
            for line in (line for line in file if "WARNING" not in line):
                if found := _ERROR_LINE.search(line):
                    return redact(found[0])[:_QUOTED_CHARACTERS].rstrip(". ")
        return ""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]
