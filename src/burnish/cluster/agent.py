"""torchrun on this host alone: python -m burnish.cluster.agent PROCESSES MODULE [OPTION ...]"""

import logging
import socket
import sys

from torch.distributed import TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from burnish.cluster.launching import report_outcome
from burnish.errors import Interrupted, RankFailure

_LOOPBACK = "127.0.0.1"


def main(processes: str, module: str, *options: str) -> None:
    logging.disable(logging.ERROR)  # Its reports of a failure would bury the leader's.
    # torchrun's own store would listen on every address. It shares one that is on its port already.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    address = [
        "--master-addr",
        _LOOPBACK,
        "--master-port",
        str(store.port),
        "--local-addr",
        _LOOPBACK,
    ]
    arguments = ["--nproc-per-node", processes, *address, "--module", module, *options]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
        report_outcome(RankFailure(f"Rank {rank} ended with {how}. The same command resumes."))
    except SignalException:
        report_outcome(Interrupted("Interrupted. Run the same command to continue."))


if __name__ == "__main__":
    main(*sys.argv[1:])
