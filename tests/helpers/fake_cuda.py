"""CUDA IPC and NCCL without a GPU: mapped files, and a library that speaks over sockets.

The real vLLM's workers import this too, so at the top it imports only torch.
"""

import ctypes
import os
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

LIBRARY_VARIABLE = "FAKE_NCCL_LIBRARY"


def build_nccl(folder):
    library, source = Path(folder, "libnccl.so.2"), Path(__file__).with_name("fake_nccl.c")
    subprocess.run(["g++", "-x", "c", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def pretend(patch, library=None, bucket_bytes=100_000):
    """Let this process take the routes that need CUDA, with buckets that a tiny model fills."""
    patch.setattr("burnish.sampling.remote.checks.EngineSpec._has_gpu_routes", True)
    patch.setattr("burnish.sampling.remote.buckets.share", share)
    patch.setattr("burnish.sampling.remote.buckets.BUCKET_BYTES", bucket_bytes)
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if library:
        patch.setenv(LIBRARY_VARIABLE, str(library))
        patch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)


def uuid_of(gpu):
    return f"00000000-0000-0000-0000-{gpu:012}"


def share(data, gpu):
    """The arguments have the places and the types of those from torch's `reduce_tensor`."""
    from burnish.sampling.remote.buckets import Handle

    prefix = f"gpu-{gpu}-rank-{os.environ.get('RANK', 0)}-"
    with NamedTemporaryFile(prefix=prefix, dir=".", delete=False) as file:
        file.write(data.numpy())
    tensor = torch.Tensor, data.size(), data.stride(), 0, torch.storage.TypedStorage, data.dtype
    memory = gpu, os.fsencode(os.path.abspath(file.name)), len(data), 0
    return Handle(uuid_of(gpu), rebuild_cuda_tensor, (*tensor, *memory, False, b"", 0, b"", True))


def rebuild_cuda_tensor(kind, size, stride, offset, storage, dtype, device, handle, *others):
    """A handle opens once, and only on its own GPU. `device` is that GPU's number or UUID."""
    path = Path(os.fsdecode(handle))
    gpu = int(path.name.split("-")[1])
    assert len(others) == 7 and device in (gpu, uuid_of(gpu)), (device, path)
    data = torch.from_file(str(path), shared=True, size=size[0], dtype=dtype)
    path.unlink()
    data.source = path.name
    return data


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Communicator:
    """A rank of vLLM's, which makes an all-reduce of one float as it joins."""

    def __init__(self, unique_id, rank, world_size, device=None):
        self._nccl, self._handle = ctypes.CDLL(os.environ[LIBRARY_VARIABLE]), ctypes.c_void_p()
        unique_id = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._handle), world_size, unique_id, rank)
        self._collective("ncclAllReduce", torch.zeros(1), 7, 0)

    def broadcast(self, tensor, src):
        self._collective("ncclBroadcast", tensor, {torch.uint8: 1}[tensor.dtype], src)

    def _collective(self, function, tensor, kind, operand):
        address, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        self._call(function, None, address, count, kind, operand, self._handle, None)

    def _call(self, function, *arguments):
        if status := getattr(self._nccl, function)(*arguments):
            raise RuntimeError(f"NCCL error {status}")
