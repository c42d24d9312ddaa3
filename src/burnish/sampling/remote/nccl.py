"""The trainer's side of an NCCL group with the servers, which is a process of its own.

An NCCL call that hangs can only be ended with its process. That process can also have the
network interface and the settings that the servers need, whatever training's own are.
"""

import os
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from burnish.distributed.rendezvous import address_towards, interface_of
from burnish.sampling.remote import nccl_sender
from burnish.sampling.remote.buckets import Handle
from burnish.sampling.remote.client import LABEL_PREFIX, LOOPBACK, EngineClient, is_loopback
from burnish.sampling.remote.replica import EngineFailure
from burnish.utils import interrupt, watchdog
from burnish.utils.calls.threads import POLL_SECONDS
from burnish.utils.errors import first_line, report_write_errors
from burnish.utils.serialization import python_path


class NcclSender:
    """`size` counts its own rank. It listens on loopback unless a URL is on another host."""

    def __init__(
        self,
        engine: type[EngineClient],
        size: int,
        urls: Sequence[str],
        device: torch.device,
        log: Path,
    ) -> None:
        self.group, self._log = f"{LABEL_PREFIX}{uuid.uuid4().hex[:8]}", log
        remote = [urlsplit(url).hostname or "" for url in urls if not is_loopback(url)]
        try:
            host = address_towards(remote[0]) if remote else LOOPBACK
        except OSError as error:  # Only a proxy may know the way.
            raise self._failure(f"has no route to {remote[0]} ({first_line(error)})") from None
        env, interface = {**engine.nccl_env, **os.environ}, interface_of(host)
        for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            # Between hosts, the user's choice holds. Loopback is the choice of a one-node launch.
            if interface and (not remote or env.get(name, "lo") == "lo"):
                env[name] = interface
        watched = [sys.executable, "-I", watchdog.__file__, str(os.getpid())]
        self._pipe, other_end = Pipe()
        with report_write_errors(log), log.open("ab") as file, other_end:
            self._log_start = file.tell()
            self._process = subprocess.Popen(
                [*watched, sys.executable, "-P", nccl_sender.__file__],
                env=python_path(env),
                stdin=other_end.fileno(),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._tell((engine.name, self.group, size, host, device))

    def send(self, handle: Handle) -> None:
        """Start a broadcast. It answers when it has the bytes, and when every server has them."""
        self._tell((handle.rebuild, handle.arguments))

    def answer(self, seconds: float, setting: str) -> Any:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.check()
            interrupt.check()
            try:
                if self._pipe.poll(POLL_SECONDS):
                    return self._pipe.recv()
            except (EOFError, OSError):  # It is ending.
                time.sleep(POLL_SECONDS)
        raise self._failure(f"was still waiting after {seconds:g} s ({setting})")

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            written = self._log.read_bytes()[self._log_start :].decode(errors="replace")
            errors = [line for line in written.splitlines() if "Error: " in line]
            cause = f" ({errors[-1].strip()[:200]})" if errors else ""
            raise self._failure(f"ended with status {status}{cause}")

    def close(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):  # Stuck in a driver; it has been sent SIGKILL.
            self._process.wait(2 * watchdog.GRACE_SECONDS)
        self._pipe.close()

    def _tell(self, message: Any) -> None:
        with suppress(OSError):  # It has ended, which `check` reports.
            self._pipe.send(message)

    def _failure(self, reason: str) -> EngineFailure:
        return EngineFailure.of(f"the process that broadcasts the weights {reason}", self._log)
