"""Settings that belong to the whole process rather than to a model."""

import ctypes
import gc
import mmap
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import psutil
import torch
import torch.utils.deterministic
from transformers.utils import logging as transformers_logging

_EXPANDABLE = "expandable_segments:True"
# glibc's parameter numbers for mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# Any call of it stops the thresholds from rising with use, so afterwards they get their ceilings.
_DEFAULT_MALLOC = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 65536}
_MIN_MMAP_BYTES = 2**18


@contextmanager
def numerics(deterministic: bool, tf32: bool) -> Iterator[None]:
    """Apply a run's switches, and afterwards restore the caller's."""
    matmul, switches = torch.backends.cuda.matmul, cast(Any, torch.utils.deterministic)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    previous = matmul.fp32_precision, switches.fill_uninitialized_memory
    torch.use_deterministic_algorithms(deterministic)
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    switches.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        matmul.fp32_precision, switches.fill_uninitialized_memory = previous


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Make glibc keep freed memory for the next tensor.

    By default it returns every large block to the kernel, and each new tensor then pays a page
    fault for every 4 KiB that it touches.
    """
    with _malloc_settings({_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}) as libc:
        if libc:
            _reserve_huge_pages(libc)
        yield


def returning_memory() -> AbstractContextManager[object]:
    """Make glibc hand each freed tensor back to the kernel. It would keep those of up to 32 MiB."""
    return _malloc_settings({_MMAP_THRESHOLD: _MIN_MMAP_BYTES, _TRIM_THRESHOLD: _MIN_MMAP_BYTES})


@contextmanager
def _malloc_settings(settings: Mapping[int, int]) -> Iterator[ctypes.CDLL | None]:
    """Apply mallopt settings for a block. Yield the C library, or None if it is not glibc."""
    if platform.libc_ver()[0] != "glibc":
        yield None
        return
    libc = ctypes.CDLL(None)

    def apply(values: Mapping[int, int]) -> None:
        libc.malloc_trim(0)
        for parameter, value in values.items():
            libc.mallopt(parameter, value)

    apply(_DEFAULT_MALLOC | dict(settings))
    try:
        yield libc
    finally:
        apply(_DEFAULT_MALLOC)


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap by a range that the kernel may back with huge pages as it comes into use."""
    size = psutil.virtual_memory().total // 2
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        first_page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def use_expandable_segments() -> None:
    """Let CUDA's allocator grow its segments, unless the user has configured it.

    Otherwise it keeps a segment for each new size of tensor, and soon reserves the whole card. The
    environment is left alone, since a child would inherit it and vLLM's sleep mode refuses this.
    """
    if not _users_allocator_settings():
        torch._C._accelerator_setAllocatorSettings(_EXPANDABLE)


@contextmanager
def fixed_segments() -> Iterator[None]:
    """Undo `use_expandable_segments`, or the user's like setting, for a block."""
    settings = _users_allocator_settings() or _EXPANDABLE  # Not every torch can be asked for them.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _users_allocator_settings() -> str | None:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")


def release_memory() -> None:
    """Free dropped models and failed passes, which are in reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators, which dropout and initializers draw from, for a block."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.manual_seed(seed)
        yield


@contextmanager
def without_transformers_warnings() -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers draws on every load and save, which would tear ours."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
