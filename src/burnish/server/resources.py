"""The cores, GPUs and memory of this machine, and who has them."""

import os
import shutil
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

import psutil

from burnish.server.jobs import ResourceRequest
from burnish.server.settings import ServerSettings
from burnish.server.worker_tasks import ResourceEstimate
from burnish.utils.console import format_gib, pluralize
from burnish.utils.errors import InputError

_MAX_THREADS = 8
_HOLD_SECONDS = 5.0  # What was recalled for a job is held for it until it asks again.
_AWAIT_SECONDS = 1.0  # A borrower that waits keeps its place until it asks again.
HOST_MEMORY_PER_GPU = 2**31  # A plan predicts only the device's.


@dataclass(eq=False)
class Allocation:
    """Resources that are in use. `gpus` are named as in CUDA_VISIBLE_DEVICES."""

    needs: ResourceRequest
    gpus: list[str]
    is_job: bool
    pool: "ResourcePool"
    is_recalled: bool = False
    """A job is waiting for what this borrower holds."""

    def release(self) -> None:
        with self.pool.lock:
            self.pool.allocations.discard(self)


class ResourcePool:
    """It is thread-safe."""

    def __init__(self, settings: ServerSettings, cores: int, gpus: list[str], memory: int) -> None:
        self._settings, self.cores, self.gpus, self.memory = settings, cores, gpus, memory
        self.allocations: set[Allocation] = set()
        self.lock, self._held_until, self._awaited_until = threading.Lock(), 0.0, 0.0

    @classmethod
    def detect(cls, settings: ServerSettings) -> Self:
        return cls(settings, _cores(), _gpus(), settings.memory or host_memory())

    def request_for(self, estimate: ResourceEstimate) -> ResourceRequest:
        device, processes = estimate.device, estimate.processes
        gpus = processes if device == "cuda" else 0
        cores = self.cores // max(1, len(self.gpus)) if gpus else self.cores
        threads = self._settings.threads or min(cores, _MAX_THREADS)
        each = HOST_MEMORY_PER_GPU if gpus else estimate.peak_bytes
        threads = max(1, threads if gpus else threads // processes)
        return ResourceRequest(device, gpus, processes, threads, each * processes)

    def check(self, needs: ResourceRequest) -> None:
        """Refuse what could not start even on an idle server."""
        has, unit = (len(self.gpus), "GPU") if needs.gpus else (self.cores, "core")
        if needs.processes > has:
            raise InputError(
                f"parallel.processes: the job needs {pluralize(needs.processes, unit)}, and this "
                f"server has {has}."
            )
        if needs.memory > self.memory:
            raise InputError(
                f"The job needs {format_gib(needs.memory)} of memory, and this server gives jobs "
                f"{format_gib(self.memory)}. Lower train.max_memory, or use LoRA."
            )

    def reserve(self, needs: ResourceRequest) -> Allocation | None:
        """Allocate for a job if there is room now. Borrowers in its way are recalled."""
        with self.lock:
            if self._held_until < time.monotonic() < self._awaited_until:
                return None
            jobs = [each for each in self.allocations if each.is_job]
            if not self._has_slot(needs, jobs) or not self._has_room(needs, jobs):
                return None
            if self._has_room(needs, self.allocations):
                self._held_until = 0.0
                return self._allocate(needs, is_job=True)
            for each in self.allocations - set(jobs):
                each.is_recalled = True
            self._held_until = time.monotonic() + _HOLD_SECONDS
            return None

    def borrow(
        self, gpus: int, memory: int, is_waiting: bool = False, has_turn: bool = False
    ) -> Allocation | None:
        """Allocate for work that gives way to jobs, if there is room now.

        One that `is_waiting` goes before the next job, and recalls other borrowers, so that all
        take turns. One that `has_turn` may grow although a job is waiting.
        """
        needs = ResourceRequest("cuda" if gpus else "cpu", gpus, 1, 0, memory)
        with self.lock:
            if time.monotonic() < self._held_until and not has_turn:
                return None
            if self._has_room(needs, self.allocations):
                return self._allocate(needs, is_job=False)
            if is_waiting:
                self._awaited_until = time.monotonic() + _AWAIT_SECONDS
                for each in self.allocations:
                    each.is_recalled |= not each.is_job
            return None

    def _has_slot(self, needs: ResourceRequest, jobs: list[Allocation]) -> bool:
        if (most := self._settings.max_running) and len(jobs) >= most:
            return False
        alike = [each.needs for each in jobs if each.needs.device == needs.device]
        if needs.gpus or not alike:
            return True
        threads = sum(each.threads * each.processes for each in (*alike, needs))
        return needs.device == "cpu" and threads <= self.cores

    def _has_room(self, needs: ResourceRequest, held: Iterable[Allocation]) -> bool:
        wanted = [needs, *(each.needs for each in held)]
        gpus, memory = sum(each.gpus for each in wanted), sum(each.memory for each in wanted)
        return gpus <= len(self.gpus) and memory <= self.memory

    def _allocate(self, needs: ResourceRequest, is_job: bool) -> Allocation:
        taken = {gpu for allocation in self.allocations for gpu in allocation.gpus}
        gpus = [gpu for gpu in self.gpus if gpu not in taken][: needs.gpus]
        self.allocations.add(added := Allocation(needs=needs, gpus=gpus, is_job=is_job, pool=self))
        return added


def _cores() -> int:
    physical = int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    allowed = getattr(os, "sched_getaffinity", None)
    return min(physical, len(allowed(0))) if allowed else physical


def host_memory() -> int:
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # A container may have less than its host.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in visible.split(","))
        return list(takewhile(lambda name: name not in ("", "-1"), names))
    with suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            command = [program, "--query-gpu=uuid", "--format=csv,noheader"]
            return subprocess.check_output(command, text=True, timeout=60).split()
    return []
