"""The program that `launch` starts: torchrun, confined to this host and to its caller's life."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from burnish.distributed.outcome import write_error
from burnish.distributed.rendezvous import LOOPBACK, loopback_store
from burnish.utils.errors import Interrupted, RankLost

_POLL_SECONDS = 0.2


def main(caller: str, worker: str, processes: str, outcome: str, *options: str) -> None:
    logging.disable(logging.ERROR)  # torchrun's reports of a failure would bury rank 0's.
    # Slurm signals every process of a job. This one must stay while the ranks save.
    signal.signal(signal.SIGUSR1, lambda number, frame: None)
    threading.Thread(target=_end_with_caller, args=[int(caller)], daemon=True).start()
    store = loopback_store()
    arguments = [f"--master-addr={LOOPBACK}", f"--master-port={store.port}"]
    arguments += [f"--local-addr={LOOPBACK}", f"--nproc-per-node={processes}"]
    arguments += ["--module", worker, processes, outcome, *options]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
        write_error(Path(outcome), RankLost(f"Rank {rank} ended with {how}."))
    except SignalException:
        write_error(Path(outcome), Interrupted("Interrupted. Run the same command to continue."))


def _end_with_caller(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_POLL_SECONDS)
    for rank in psutil.Process().children():
        with suppress(psutil.Error):
            rank.kill()
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
