"""Offload weights and optimizer state to the host while the device samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from burnish.config.parallel import OffloadTarget

Offloadable = Mapping[OffloadTarget, Iterable[Tensor]]


class Offloader:
    """One offloader serves all of a process's workers.

    Storages are emptied and refilled in place, so every view of them, and whatever FSDP or
    DeepSpeed holds, stays valid. Reading an offloaded tensor crashes the process, so a worker
    calls `onload` before it touches any.
    """

    def __init__(self, parts: Sequence[OffloadTarget] = ()) -> None:
        self.parts = parts
        self._owners: list[tuple[Callable[[], Offloadable], torch.device]] = []
        self._kept: set[int] = set()
        self._offloaded: dict[OffloadTarget, list[tuple[UntypedStorage, Tensor]]] = {
            part: [] for part in parts
        }

    def track(self, tensors: Callable[[], Offloadable], device: torch.device) -> None:
        if self.parts:
            self._owners.append((tensors, device))

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Leave these on the device from now on, since the sampler reads them."""
        self._kept |= {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def offload(self) -> None:
        for tensors, device in self._owners:
            held = tensors()
            for part in self.parts:
                for tensor in (t for t in held[part] if t.device.type == device.type):
                    self._move(tensor.untyped_storage(), part)

    def onload(self, *parts: OffloadTarget) -> None:
        """Bring back these parts, or all of them, if they are offloaded."""
        for offloaded in (self._offloaded.get(part, []) for part in parts or self.parts):
            while offloaded:
                storage, copy = offloaded.pop()
                storage.resize_(len(copy))
                storage.copy_(copy.untyped_storage())

    def _move(self, storage: UntypedStorage, part: OffloadTarget) -> None:
        # Tensors may share a storage. One that is mapped from a file is the host's already.
        if storage.nbytes() and storage.resizable() and storage.data_ptr() not in self._kept:
            pinned = storage.device.type == "cuda"
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned)
            copy.untyped_storage().copy_(storage)
            self._offloaded[part].append((storage, copy))
            storage.resize_(0)
