"""Broadcast the trainer's buckets to servers, as rank 0 of a group that they join.

This is a script, and imports only torch. `nccl.py` starts it and talks to it on its standard input.
"""

import base64
import ctypes
import socket
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Announce = Callable[[dict[str, Any]], None]
"""It passes on what the servers need to find this process, in the words of their API."""
Broadcast = Callable[[Tensor], None]

_UINT8, _FLOAT32, _SUM = 1, 7, 0  # From nccl.h.
_FOREVER = timedelta(days=7)  # The trainer keeps the time, and ends this process.


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


def join_vllm(announce: Announce, name: str, size: int, host: str, device: Any) -> Broadcast:
    """vLLM calls NCCL itself, and no process group of torch's can join it."""
    nccl = ctypes.CDLL("libnccl.so.2")  # torch has loaded it already.
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    unique_id, communicator = _UniqueId(), ctypes.c_void_p()

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(nccl, function)(*arguments):
            raise RuntimeError(f"{function}: {nccl.ncclGetErrorString(status).decode()}")

    def in_place(function: str, tensor: Tensor, kind: int, operand: int) -> None:
        address, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(len(tensor))
        default_stream = ctypes.c_void_p()
        call(function, address, address, count, kind, operand, communicator, default_stream)

    warm_up = torch.zeros(1, device=device)
    call("ncclGetUniqueId", ctypes.byref(unique_id))
    announce({"nccl_unique_id_b64": base64.b64encode(bytes(unique_id)).decode()})
    call("ncclCommInitRank", ctypes.byref(communicator), size, unique_id, 0)
    in_place("ncclAllReduce", warm_up, _FLOAT32, _SUM)  # Its workers do this as they join.
    return lambda data: in_place("ncclBroadcast", data, _UINT8, 0)


def join_sglang(announce: Announce, name: str, size: int, host: str, device: Any) -> Broadcast:
    """SGLang makes a process group under its name, beside its default one. So must we."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)  # torch's would be on every address.
    port, backend = listener.getsockname()[1], dist.get_default_backend_for_device(device)
    store = dist.TCPStore(
        host, port, is_master=True, timeout=_FOREVER, master_listen_fd=listener.detach()
    )
    announce({"master_address": host, "master_port": port, "backend": backend})
    c10d: Any = dist.distributed_c10d
    group, _ = c10d._new_process_group_helper(
        *(size, 0, [], dist.Backend(backend), dist.PrefixStore(name, store), name),
        timeout=_FOREVER,
        # With a device it connects at once, as SGLang's side may.
        device_id=device if device.type == "cuda" else None,
    )
    return lambda data: group.broadcast(data, 0).wait()


def main() -> None:
    trainer = Connection(0)
    engine, name, size, host, device = trainer.recv()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    join = {"vllm": join_vllm, "sglang": join_sglang}[engine]
    broadcast = join(trainer.send, name, size, host, device)
    while True:
        rebuild, arguments = trainer.recv()
        data = rebuild(*arguments)
        trainer.send(None)
        broadcast(data)
        if device.type == "cuda":
            torch.cuda.synchronize()
        del data  # The trainer may now use its memory again.
        trainer.send(None)


if __name__ == "__main__":
    main()
