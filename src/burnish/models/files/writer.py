"""Write safetensors files one tensor at a time, at once or later from copies on the host.

The library needs a whole file's tensors at once, and holds the GIL while it writes them.
"""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from burnish.utils.checksums import checksum_of
from burnish.utils.errors import WriteError, report_write_errors

TYPE_NAMES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""They are in the order in which the library stores them, which keeps every tensor aligned."""


@dataclass(frozen=True)
class _File:
    stream: BinaryIO
    unwritten: dict[str, tuple[int, int]]
    """The position and the size of each tensor that is still to come."""


class TensorWriter:
    """The first `staging_bytes` of the tensors are copied to the host, and `flush` writes them.

    A failure is kept until `flush`, so that a rank with a full disk still takes part in the
    collectives that produce the tensors. Files stay open, so their folder may be moved meanwhile.
    """

    def __init__(self, staging_bytes: int = 0) -> None:
        self._room = staging_bytes
        self._files: dict[Path, _File] = {}
        self._staged: deque[tuple[Path, str, Tensor]] = deque()
        self._error: WriteError | None = None

    def create(
        self, path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> None:
        """Begin a file for tensors of these names, shapes and dtypes, which may be meta tensors."""
        order, entries, starts, end = [*TYPE_NAMES], {}, {}, 0
        for name in sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name)):
            tensor = tensors[name]
            starts[name], end = end, end + tensor.nbytes
            kind, span = TYPE_NAMES[tensor.dtype], [starts[name], end]
            entries[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": span}
        header = encode_header(entries, metadata or {})
        with self._keeping_errors(path):
            places = {name: (len(header) + starts[name], t.nbytes) for name, t in tensors.items()}
            self._files[path] = _File(path.open("w+b"), places)
            self._files[path].stream.write(header)

    def put(self, path: Path, name: str, tensor: Tensor, is_copy: bool = False) -> None:
        """Add a tensor's present values. `is_copy` promises that nothing will change it."""
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._staged.append((path, name, tensor.detach().to("cpu", copy=not is_copy)))
        else:
            self._write(path, name, tensor)

    def flush(self) -> None:
        """Write what was staged, and raise the first failure so far."""
        while self._staged:
            self._write(*self._staged.popleft())
        for path, file in self._files.items():
            with self._keeping_errors(path):
                file.stream.flush()
        if self._error:
            raise self._error
        # A gap would read as zeros, under a valid checksum.
        if missing := [name for file in self._files.values() for name in file.unwritten]:
            raise ValueError(f"{missing[0]} was never written.")

    def sync(self) -> dict[Path, str]:
        """Flush, wait until the files are on disk, and return their checksums."""
        self.flush()
        checksums = {}
        for path, file in self._files.items():
            with report_write_errors(path):
                os.fsync(file.stream.fileno())
                checksums[path] = checksum_of(file.stream)
        return checksums

    def close(self) -> None:
        self._staged.clear()
        for file in self._files.values():
            with suppress(OSError):  # `flush` has reported it, or the file is being given up.
                file.stream.close()

    def _write(self, path: Path, name: str, tensor: Tensor) -> None:
        if not self._error:
            with self._keeping_errors(path):
                file = self._files[path]
                position, size = file.unwritten.pop(name)
                if tensor.nbytes != size:
                    raise ValueError(f"{name} has {tensor.nbytes} bytes instead of {size}.")
                file.stream.seek(position)
                file.stream.write(bytes_of(tensor))

    @contextmanager
    def _keeping_errors(self, path: Path) -> Iterator[None]:
        try:
            with report_write_errors(path):
                yield
        except WriteError as error:
            self._error = self._error or error


def encode_header(entries: Mapping[str, object], metadata: Mapping[str, str]) -> bytes:
    header = {"__metadata__": {"format": "pt", **metadata}, **entries}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    # A contiguous tensor of one value may have any stride, which `view` would refuse.
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
