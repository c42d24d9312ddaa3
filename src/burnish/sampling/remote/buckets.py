"""Pack a stream of weights into buckets of bytes, and let other processes open them on a GPU."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from burnish.models.runtime import fixed_segments

BUCKET_BYTES = 2**28
"""A larger tensor has a bucket of its own size."""
DEVICE_ARGUMENT = 6  # The place of the device's index among a `Handle`'s arguments.
# SGLang joins these two of latent attention. For some models it drops one that comes alone.
_PAIRED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa)\.")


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
    for unit in _units(tensors):
        size = sum(tensor.nbytes for tensor in unit.values())
        if entries and (end + size > len(data) or any(end % t.itemsize for t in unit.values())):
            yield Bucket(entries, data[:end])
            entries = []
        if not entries:
            del data
            data, end = _allocate(max(BUCKET_BYTES, size), next(iter(unit.values())).device), 0
        for name, tensor in unit.items():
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


def _units(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Group the tensors that must be in one bucket. Most are alone."""
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        if (pair := _PAIRED.sub(".", name)) == name or pair in waiting:
            yield waiting.pop(pair, {}) | {name: tensor}
        else:
            waiting[pair] = {name: tensor}
    yield from waiting.values()


def _allocate(size: int, device: torch.device) -> Tensor:
    """To open an expandable segment, a server would need the right to trace this process."""
    free_shared()
    with fixed_segments() if device.type == "cuda" else nullcontext():
        return torch.empty(size, dtype=torch.uint8, device=device)
