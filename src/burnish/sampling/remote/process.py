"""The process of a server that Burnish starts. No other user can call it, and it ends with us."""

import io
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from burnish.sampling.remote.client import PRIVATE_FOLDER, EngineClient
from burnish.utils import watchdog
from burnish.utils.secrets import redact

_PRIVATE_ENV = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# With the launcher's variables, a server would try to join training's process group.
_TORCHRUN_VARIABLES = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_")
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception|error): .*")
_QUOTED_CHARACTERS = 300
_DRAIN_SECONDS = 2.0


class ServerProcess:
    def __init__(
        self, client: type[EngineClient], command: Sequence[str], env: Mapping[str, str], log: Path
    ) -> None:
        self.log, key = log, secrets.token_hex()
        self._private_dir = TemporaryDirectory(prefix="burnish-", ignore_cleanup_errors=True)
        self.address, listening = client.listen_privately(Path(self._private_dir.name), key)
        env = {k: self._private_dir.name if v == PRIVATE_FOLDER else v for k, v in env.items()}
        env = {**client.env, **env, client.key_variable: key}
        inherited = {k: v for k, v in os.environ.items() if not _TORCHRUN_VARIABLES.match(k)}
        # As if its environment were activated: it runs tools from there, such as ninja.
        path = os.pathsep.join([str(Path(command[0]).parent), os.environ.get("PATH", os.defpath)])
        watched = [sys.executable, "-I", watchdog.__file__, str(os.getpid()), *command]
        with ExitStack() as opened:
            file = opened.enter_context(log.open("ab", buffering=0))
            self._watchdog = subprocess.Popen(
                [*watched, *listening],
                env={**inherited, **env, **_PRIVATE_ENV, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the run, which then stops the server.
            )
            opened.pop_all()
        self._first_error = ""
        self._log_thread = threading.Thread(target=self._write_log, args=(file, key), daemon=True)
        self._log_thread.start()

    def exit_reason(self) -> str | None:
        """Return how the server ended, or None if it is running."""
        if (status := self._watchdog.poll()) is None:
            return None
        if status == 128 + signal.SIGKILL:  # Nothing in its log would be the cause.
            return "was killed, perhaps for want of memory"
        self._log_thread.join(_DRAIN_SECONDS)
        cause = self._first_error
        return f"ended with status {status}" + (f" ({cause})" if cause else "")

    def ask_to_stop(self) -> None:
        self._watchdog.terminate()

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # Stuck in a driver; it has been sent SIGKILL.
            self._watchdog.wait(2 * watchdog.GRACE_SECONDS)
        self._log_thread.join(_DRAIN_SECONDS)
        self._private_dir.cleanup()

    def _write_log(self, file: BinaryIO, key: str) -> None:
        """Copy the server's output without secrets, since it may print its settings and its key."""
        assert self._watchdog.stdout is not None
        output = io.TextIOWrapper(self._watchdog.stdout, "utf-8", "replace", newline="")
        with file, output:
            for text in output:
                line = redact(text.replace(key, "***"))
                with suppress(OSError):  # On a full disk the pipe must still be emptied.
                    file.write(line.encode())
                # Later errors only say that a worker has failed.
                if self._first_error or "WARNING" in line:
                    continue
                if found := _ERROR_LINE.search(line):
                    self._first_error = found[0][:_QUOTED_CHARACTERS].rstrip(". \r")
