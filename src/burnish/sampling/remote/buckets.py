"""Pack a stream of weights into buckets of bytes, and let other processes open them on a GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

BUCKET_BYTES = 2**28
"""A larger tensor has a bucket of its own size."""
DEVICE_ARGUMENT = 6  # The place of the device's index among a `Handle`'s arguments.


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Handle(NamedTuple):
    """A CUDA IPC handle. One other process may call `rebuild(*arguments)`, and only once."""

    gpu_uuid: str
    rebuild: Callable[..., Tensor]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Bucket:
    """Tensors that lie one after another, without padding, as both kinds of server expect."""

    entries: list[Entry]
    data: Tensor
    handles: Mapping[int, Handle] = field(default_factory=dict)
    """A handle to the same bytes on each GPU that was asked for."""


def pack(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
    """Each bucket is new memory, since a server may still read the last after it has answered."""
    entries: list[Entry] = []
    data, end = torch.empty(0), 0
    for name, tensor in tensors:
        if entries and (end + tensor.nbytes > len(data) or end % tensor.itemsize):
            yield Bucket(entries, data[:end])
            entries = []
        if not entries:
            del data
            data, end = _allocate(max(BUCKET_BYTES, tensor.nbytes), tensor.device), 0
        entries.append(Entry(name, tensor.dtype, tuple(tensor.shape), end, end + tensor.nbytes))
        unpack(data, entries[-1]).copy_(tensor)
        end += tensor.nbytes
    if entries:
        yield Bucket(entries, data[:end])


def unpack(data: Tensor, entry: Entry) -> Tensor:
    return data[entry.start : entry.stop].view(entry.dtype).view(entry.shape)


def share(data: Tensor, gpu: int) -> Handle:
    """Export the bytes on that GPU. torch keeps them until whoever opens them has let go."""
    if data.device.index != gpu:
        data = _allocate(len(data), torch.device("cuda", gpu)).copy_(data)
    torch.cuda.synchronize(gpu)
    return Handle(str(torch.cuda.get_device_properties(gpu).uuid), *reduce_tensor(data))


def free_shared() -> None:
    """Take back the buckets that other processes have let go of."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()


def _allocate(size: int, device: torch.device) -> Tensor:
    """Avoid expandable segments. Opening one takes the right to trace us, which few have."""
    free_shared()
    settings = torch._C._accelerator_getAllocatorSettings() if device.type == "cuda" else ""
    if expands := "expandable_segments:True" in settings.replace(" ", ""):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    finally:
        if expands:
            torch._C._accelerator_setAllocatorSettings(settings)
