"""Compile the kernels once for this kind of processor, and call them."""

import ctypes
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xxhash
from torch import Tensor

from burnish.utils.cache import cache_root
from burnish.utils.errors import first_line

log = logging.getLogger(__name__)

ALIGNMENT = 16  # Every width that the kernels see is a multiple of this.
DTYPES = (torch.float32, torch.bfloat16)
RECORDED_CALLS: ContextVar[list[Callable[[], object]] | None] = ContextVar("calls", default=None)
"""While this holds a list, each kernel call is added to it."""
Argument = Tensor | int | tuple[Tensor | int, ...]
"""A tensor is passed as its address, and a tuple as the address of a struct of its values."""

_SOURCES = sorted(p for p in Path(__file__).parent.iterdir() if p.suffix in (".cpp", ".h"))
# g++, because its OpenMP runtime is the one that torch has loaded: both then share their threads.
_COMMAND = (
    *("g++", "-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing"),
    *("-fopenmp", "-shared", "-fPIC"),
    "--param=avoid-fma-max-bits=0",  # Or a lone sum would round otherwise than several at once.
    "-fno-gnu-unique",  # Libraries for two targets would share their buffers of vectors.
)
_TARGETS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}


def native_target() -> str | None:
    """Return the instruction set for which the kernels are built, or None if they are unusable."""
    target = torch.backends.cpu.get_cpu_capability()
    if sys.platform != "linux" or target not in _TARGETS or os.environ.get("BURNISH_NATIVE") == "0":
        return None
    return target if _library(target) else None


def run_kernel(
    name: str, dtype: torch.dtype, target: str, *args: Argument, scalar: float | None = None
) -> None:
    """Call a kernel with these arguments, and then a double if it takes one.

    Nothing is checked: the caller answers for shapes, layouts and lifetimes.
    """
    values = [*map(_value, args)]
    scalars = () if scalar is None else (scalar,)
    function = _function(name, dtype, target, len(values), len(scalars))
    if (calls := RECORDED_CALLS.get()) is not None:
        calls.append(partial(function, *values, *scalars))
    function(*values, *scalars)


def _value(arg: Argument) -> Any:
    if isinstance(arg, tuple):
        return (ctypes.c_int64 * len(arg))(*map(_value, arg))
    return arg if isinstance(arg, int) else arg.data_ptr()


@cache
def _function(name: str, dtype: torch.dtype, target: str, ints: int, doubles: int) -> Any:
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * ints, *[ctypes.c_double] * doubles)
    library = _library(target)
    assert library is not None
    exported = ctypes.c_void_p.in_dll(library, f"{name}_{str(dtype).removeprefix('torch.')}")
    return ctypes.cast(exported, signature)


@cache
def _library(target: str) -> ctypes.CDLL | None:
    sources = [source for source in _SOURCES if source.suffix == ".cpp"]
    command = [*_COMMAND, *_TARGETS[target]]
    content = b"".join([" ".join(command).encode(), *map(Path.read_bytes, _SOURCES)])
    path = cache_root() / f"kernels-{xxhash.xxh3_128_hexdigest(content)}.so"
    try:
        if not path.exists():
            _compile([*command, *map(str, sources)], path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(
            "Training without Burnish's own CPU kernels, which is slower: %s.",
            first_line(error) if shutil.which(_COMMAND[0]) else "g++ is not installed",
        )
        return None


def _compile(command: list[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        subprocess.run([*command, "-o", draft], check=True, capture_output=True)
        draft.replace(path)
