"""Run jobs as child processes, as many at once as the devices allow."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from burnish.utils import child_process, interrupt
from burnish.utils.errors import BurnishError, InputError, first_line, report_write_errors
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class JobRequirements(NamedTuple):
    gpus: int = 0
    processes: int = 1
    running_servers: bool = False
    """Whether it uses engine servers that are already running, which serve one run at a time."""


@dataclass(frozen=True)
class StudyJob(ABC):
    name: str
    needs: JobRequirements

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def perform(self) -> None: ...


class StudyResources(NamedTuple):
    workers: int
    threads: int
    """The threads of each job, which divides them among its processes."""
    gpus: list[str]
    """The GPUs, as CUDA_VISIBLE_DEVICES names them."""


class JobProcess(child_process.ChildProcess):
    """The process of one job, whose output goes to a log."""

    def __init__(self, job: StudyJob, env: Mapping[str, str], log_file: Path) -> None:
        with report_write_errors(log_file):
            log_file.parent.mkdir(exist_ok=True)
            log_file.touch()
        self._name, self._log_file = job.name, log_file
        super().__init__({**os.environ, **env})
        try:
            self.start(job.perform, self._record, last=True)
        except Exception as error:  # Pickling runs the objects' own code.
            self.end()
            raise InputError(
                f"{job.name} cannot be sent to another process: {first_line(error)}. "
                "Give functions as file.py:function, and data as files."
            ) from None

    def close(self) -> str | None:
        """End the process and whatever it started, and return its error message, if any."""
        self.end()
        try:
            self.result()
        except BurnishError as error:
            return redact(" ".join(str(error).split()))
        return None

    def _record(self, line: str) -> None:
        line = redact(line)
        with suppress(OSError), self._log_file.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        if line and not self.was_asked_to_stop:
            log.info("%s: %s", self._name, line)


class StudyScheduler:
    def __init__(self, resources: StudyResources, log_file: Callable[[str], Path]) -> None:
        self._resources, self._log_file = resources, log_file
        self._running: dict[str, tuple[StudyJob, list[str], JobProcess]] = {}
        self.failures: dict[str, str] = {}
        self._started: set[str] = set()

    def run(self, ready: Callable[[], Iterable[StudyJob]], ended: Callable[[], object]) -> None:
        """Try each job once. `ready` is asked again, and `ended` is called, whenever one ends."""
        try:
            interrupt.check()
            self._start(ready())
            while self._running:
                time.sleep(_POLL_SECONDS)
                interrupt.check()
                if self._collect():
                    ended()
                    self._start(ready())
        except BurnishError:
            self._stop()
            raise
        finally:
            for _, _, child in self._running.values():
                child.close()

    def _start(self, jobs: Iterable[StudyJob]) -> None:
        for job in jobs:
            taken = {gpu for _, gpus, _ in self._running.values() for gpu in gpus}
            free = [gpu for gpu in self._resources.gpus if gpu not in taken]
            if job.name in self._started or not self._has_room(job.needs, len(free)) or job.is_done:
                continue
            gpus = free[: job.needs.gpus]
            threads = self._resources.threads // job.needs.processes
            env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, threads)))
            env |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if self._resources.gpus else {}
            log.info("Starting %s%s.", job.name, f" on GPU {', '.join(gpus)}" if gpus else "")
            self._running[job.name] = job, gpus, JobProcess(job, env, self._log_file(job.name))
            self._started.add(job.name)

    def _has_room(self, needs: JobRequirements, free_gpus: int) -> bool:
        others = [job.needs for job, _, _ in self._running.values()]
        clash = needs.running_servers and any(other.running_servers for other in others)
        return len(others) < self._resources.workers and needs.gpus <= free_gpus and not clash

    def _collect(self) -> bool:
        ended = [name for name, (_, _, child) in self._running.items() if child.has_ended]
        for name in ended:
            job, _, child = self._running.pop(name)
            error = child.close()
            if job.is_done:
                log.info("%s is done.", name)
            else:
                self.failures[name] = error or "It ended before its work was done."
                log.warning("%s failed. The others go on without it.", name)
        return bool(ended)

    def _stop(self) -> None:
        while self._running:
            for name, (_, _, child) in [*self._running.items()]:
                if child.has_ended:  # At once, since its id may soon be another process's.
                    del self._running[name]
                    child.close()
                else:
                    child.ask_to_stop()
            time.sleep(_POLL_SECONDS)
