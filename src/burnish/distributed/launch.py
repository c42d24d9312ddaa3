"""`burnish.launch`, which runs a function with several processes at its service.

The caller starts `agent.py`, which is torchrun, and that starts `worker.py` for each rank. Rank 0
gets the function on standard input, so that its secrets are in no file and no command line. After
a loss the caller starts torchrun again, since torchrun's own restarts follow any error too.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from codecs import getincrementaldecoder
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeVar

import psutil

from burnish.distributed.outcome import read_outcome
from burnish.distributed.rank_info import RankInfo, find_rank_info
from burnish.utils import interrupt, watchdog
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.errors import InputError, Interrupted, RankFailure, RankLost, rewrite_error
from burnish.utils.imports import fast_imports
from burnish.utils.process_tree import is_alive
from burnish.utils.serialization import encode_or_refuse, python_path

if TYPE_CHECKING:
    from burnish.distributed.cluster import Cluster

T = TypeVar("T")

_WORKER = "burnish.distributed.worker"
_POLL_SECONDS = 0.2
_PIPE_BYTES = 2**20  # One read of this size empties a pipe.
_UNPICKLABLE = (
    "The job cannot be sent to other processes: {cause}. In a script, create that object inside "
    "`main`. In a recipe, give functions as file.py:function, and data as files."
)

_RESUME = "The same command resumes from the last checkpoint."

_cluster: "Cluster | None" = None
_has_joined = False
_loss: str | None = None


def launch(
    main: Callable[[], T], processes: int, *, device: str = "auto", timeout: float = 60.0
) -> T | None:
    """Start `processes` ranks, call `main()` on rank 0, and return its result or raise its error.

    The other ranks serve the trainers that `main` creates. Each rank takes a GPU, unless there are
    none or `device` is "cpu". A rank that is silent for `timeout` seconds ends the job, and `main`
    is not called again.

    Ctrl-C makes the trainer's next pass raise `Interrupted`, and a second one ends every rank.

    `main` and its result are pickled. If torchrun or Slurm has already started this script on every
    rank, nothing is started or pickled, and the other ranks return None once `main` has ended.
    """
    if not isinstance(processes, int) or processes < 1:
        raise InputError(f"processes: it must be a whole number from 1 up, not {processes!r}.")
    if device not in ("auto", "cpu", "cuda", "mps"):
        raise InputError(f"device: it must be auto, cpu, cuda or mps, not {device!r}.")
    with rewrite_error(lambda text: text.replace("parallel.", "")):
        place = find_rank_info(processes)
    if processes == 1 or _cluster:
        return main()
    if place:
        return run_rank(partial(_run_script, main), place, device, timeout, _print_failure)
    return _run_ranks(main, processes, device, timeout)


def launch_resumable(
    main: Callable[[], T], processes: int, device: str, timeout: float, restarts: int
) -> T | None:
    """Launch a function that resumes by itself, and call it again if a rank is lost."""
    place = find_rank_info(processes)
    if processes == 1 or _cluster:
        return main()
    if place:
        return run_rank(main, place, device, timeout, partial(_print_failure, advice=_RESUME))
    attempt = main
    for done in count():
        try:
            return _run_ranks(attempt, processes, device, timeout)
        except RankFailure as error:
            if done == restarts or not isinstance(error, RankLost):
                spent = f" All of parallel.restarts ({done}) are used." * (0 < done == restarts)
                error.args = (f"{error}{spent} {_RESUME}",)
                raise
            interrupt.check()
            attempt = partial(_after_loss, str(error), main)
    raise AssertionError("the loop has no end")


def restart_cause() -> str | None:
    """On rank 0, return the loss that this process was started after, if there was one."""
    return _loss


def current_cluster() -> "Cluster | None":
    """Return the cluster inside a `launch` of several processes, and None anywhere else."""
    return _cluster


def run_rank(
    main: Callable[[], T] | None,
    place: RankInfo,
    device: str,
    timeout: float,
    report: Callable[[RankFailure], None],
) -> T | None:
    """Join the other ranks. Then call `main` on rank 0, and serve its calls on any other rank."""
    global _cluster, _has_joined
    with fast_imports():
        from burnish.distributed.cluster import join_cluster

    # What a script's earlier launch left in the store is no sign of a restart.
    on_restart = None if _has_joined else partial(_check_restart, place)
    with join_cluster(place, device, timeout, report, on_restart) as cluster:
        _cluster, _has_joined = cluster, True
        try:
            if main and place.rank == 0:
                return main()
            logging.getLogger("burnish").setLevel(logging.ERROR)  # Rank 0 says it all once.
            with ConsoleLogHandler():
                cluster.serve()
            return None
        finally:
            _cluster = None


def _check_restart(place: RankInfo, ending: RankFailure) -> None:
    """The user's torchrun restarts after any failure, but an error would only come again."""
    global _loss
    if isinstance(ending, RankLost):
        # Only rank 0 reads it. Another rank may have seen the attempt that rank 0 has just begun.
        _loss = str(ending)
    elif place.rank:
        raise SystemExit(0)
    else:
        raise RankFailure(
            f"torchrun has restarted a job that lost no rank, so it is not run again. {ending}"
        )


def _after_loss(cause: str, main: Callable[[], T]) -> T:
    global _loss
    _loss = cause
    return main()


def _run_script(main: Callable[[], T]) -> T:
    if _loss:
        print(f"{_loss} torchrun has restarted the script from its beginning.", file=sys.stderr)
    return main()


def _print_failure(error: RankFailure, advice: str = "") -> None:
    print(f"Error: {error} {advice}".rstrip(), file=sys.stderr, flush=True)


def _run_ranks(main: Callable[[], T], processes: int, device: str, timeout: float) -> T:
    job = encode_or_refuse((main, sys.argv), {}, _UNPICKLABLE)
    started: set[psutil.Process] = set()
    with TemporaryDirectory() as folder:
        outcome = Path(folder, "outcome")
        # The first Ctrl-C raises `Interrupted` in `main`, which can then still save.
        stopping = interrupt.stop_on_signals(notice="Stopping at the trainer's next pass.")
        with nullcontext() if interrupt.is_watched() else stopping:
            status = _run_agent(job, processes, outcome, [device, str(timeout)], started)
        try:
            if not outcome.exists():
                raise RankLost(f"The processes ended with status {status}.")
            return read_outcome(outcome)
        except RankLost:
            _end_orphans(started)
            raise


def _end_orphans(processes: set[psutil.Process]) -> None:
    """What a lost rank started may hold a GPU, a port or the run folder's lock."""
    _send_signal(processes, signal.SIGTERM)
    deadline = time.monotonic() + watchdog.GRACE_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _send_signal(processes, signal.SIGKILL)


def _run_agent(
    job: bytes, processes: int, outcome: Path, options: list[str], started: set[psutil.Process]
) -> int:
    """Return the agent's exit status. However this ends, no rank is left running.

    `started` is kept filled with the living processes that descend from the agent, or once did.
    """
    cores = psutil.cpu_count(logical=False) or 1
    environment = {
        "OMP_NUM_THREADS": str(max(1, cores // processes)),
        **python_path(os.environ),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    arguments = [str(os.getpid()), _WORKER, str(processes), str(outcome), *options]
    ranks: set[psutil.Process] = set()
    asked_to_stop: set[psutil.Process] = set()
    with subprocess.Popen(
        [sys.executable, "-m", "burnish.distributed.agent", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Signals reach the ranks through us, once.
    ) as agent:
        assert agent.stdin and agent.stdout
        process, relay = psutil.Process(agent.pid), _stdout_relay(agent.stdout.fileno())
        try:
            with suppress(BrokenPipeError), agent.stdin:
                agent.stdin.write(job)
            while agent.poll() is None:
                relay(_POLL_SECONDS)
                with suppress(psutil.Error):
                    ranks.update(process.children())
                    started.update(process.children(recursive=True))
                started.intersection_update([*filter(is_alive, started)])
                try:
                    interrupt.check()
                except Interrupted:
                    _send_signal(ranks - asked_to_stop, signal.SIGTERM)
                    asked_to_stop |= ranks
            relay(0)
        finally:
            with suppress(psutil.Error):
                process.suspend()  # It must not start a rank that we have not seen.
                ranks.update(process.children())
            _send_signal({process, *ranks}, signal.SIGKILL)
    return agent.returncode


def _stdout_relay(pipe: int) -> Callable[[float], None]:
    """Return a function that copies from the pipe to `sys.stdout`, which may be a notebook's."""
    decoder = getincrementaldecoder(sys.getfilesystemencoding())("replace")

    def relay(timeout: float) -> None:
        if wait([pipe], timeout):
            print(decoder.decode(os.read(pipe, _PIPE_BYTES)), end="", flush=True)

    return relay


def _send_signal(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
