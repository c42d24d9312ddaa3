"""Count what a rank sends: by its calls to torch.distributed, and by what its sockets carry."""

import socket
import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_KINDS = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
}
_SILENT = ("barrier", "wait_tensor", "_wrap_tensor_autograd")
_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors")
_BYTES_RECEIVED = struct.Struct("128xQ")  # Its place in Linux's `struct tcp_info`.


class CollectiveCounter(TorchDispatchMode):
    """Adds up the bytes that this rank sends, from the tensors that reach torch's collectives.

    Reductions and gathers are taken to run on a ring in the order of the ranks, and what crosses
    between nodes to be shared evenly by the group's ranks on each node.
    """

    def __init__(self, per_node: int, ignored: tuple[Any, ...] = ()) -> None:
        super().__init__()
        self._per_node, self._ignored = per_node, {group.group_name for group in ignored}
        self.sent: Counter[str] = Counter()
        self.between_nodes = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It then turns into local operations and collectives.
        if "c10d" in op.namespace and op._opname not in _SILENT:
            names = (argument.name for argument in op._schema.arguments)
            self._count(op._opname, dict(zip(names, args, strict=False)) | (kwargs or {}))
        return op(*args, **kwargs or {})

    def _count(self, name: str, arguments: dict[str, Any]) -> None:
        group = _group_in(arguments)
        if group.group_name in self._ignored:
            return
        (kind,) = (kind for part, kind in _KINDS.items() if part in name.replace("_", ""))
        size = sum(t.nbytes for t in tree_leaves([arguments.get(key, []) for key in _INPUTS]))
        nodes = [rank // self._per_node for rank in dist.get_process_group_ranks(group)]
        ranks, here = len(nodes), group.rank()
        if kind == "all_to_all":
            rows = arguments["input_split_sizes"] or [1] * ranks
            parts = [size * count / (sum(rows) or 1) for count in rows]
            sent = size - parts[here]
            far = sum(part for part, node in zip(parts, nodes, strict=True) if node != nodes[here])
        else:
            # gloo has no reduce-scatter. It all-reduces a copy, and keeps a part.
            is_whole = kind == "all_reduce" or (kind == "reduce_scatter" and group.name() == "gloo")
            sent = size * (ranks - 1) * (1 if kind == "all_gather" else (1 + is_whole) / ranks)
            hops = sum(node != nodes[index - 1] for index, node in enumerate(nodes))
            far = sent * hops / ranks
        self.sent[kind] += round(sent)
        self.between_nodes += far


def _group_in(arguments: dict[str, Any]) -> Any:
    if "process_group" in arguments:
        return dist.ProcessGroup.unbox(arguments["process_group"])
    group = arguments["group_name"]
    return _resolve_process_group(group) if isinstance(group, str) else group


def received_bytes() -> int:
    """Return what Linux has counted on this process's TCP connections, whoever made them."""
    total = 0
    for entry in Path("/proc/self/fd").iterdir():
        # Most files are no sockets, and the listing's own is closed by now.
        with suppress(OSError):
            if not entry.is_socket():
                continue
            with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                total += _BYTES_RECEIVED.unpack(info)[0]
    return total
