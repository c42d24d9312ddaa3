"""Run a server, and end it with all its children once its owner is gone, however that happened.

    python watchdog.py OWNER_PID[:GRACE_SECONDS] PROGRAM [ARGUMENT ...]

This is a script, and imports only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.1


def run_server(owner: int, command: list[str], grace: float) -> int:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    # Slurm's warning reaches every process of a job. The server inherits this, and lives on.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    server = subprocess.Popen(command, process_group=0)
    while server.poll() is None and not signals and os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    _signal_group(server.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(grace)
    _signal_group(server.pid, signal.SIGKILL)
    status = server.wait()
    return status if status >= 0 else 128 - status


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for zombies.
        os.killpg(group, number)


if __name__ == "__main__":
    pid, _, seconds = sys.argv[1].partition(":")
    sys.exit(run_server(int(pid), sys.argv[2:], float(seconds or GRACE_SECONDS)))
