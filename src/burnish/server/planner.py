"""Check recipes in a child process, which is kept warm, and replaced if it hangs or dies."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from burnish.server import worker_tasks
from burnish.server.resources import host_memory
from burnish.server.settings import ServerSettings
from burnish.server.worker_tasks import ResourceEstimate
from burnish.server.workers import child_environment
from burnish.utils.child_process import ChildCrashed, ChildProcess
from burnish.utils.console import format_gib
from burnish.utils.errors import BurnishError
from burnish.utils.http_error import HTTPError

log = logging.getLogger(__name__)

T = TypeVar("T")

# Uploads cannot change under a recipe, but the operator's files can. Training checks all again.
_CACHE_SECONDS = 60.0
_POLL_SECONDS = 0.2


class Planner:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._max_memory = settings, host_memory() // 2
        self._executor = ThreadPoolExecutor(1, "planner")
        self._child: ChildProcess | None = None
        self._is_closed, self._child_lock = False, threading.Lock()
        self._cache: dict[str, tuple[float, ResourceEstimate]] = {}

    def warm_up(self) -> None:
        self._executor.submit(self._call, worker_tasks.warm_up)

    async def estimate(self, recipe: Mapping[str, Any], cache: Path) -> ResourceEstimate:
        """Plan a recipe, one at a time. One that has just passed does not wait for the others."""
        key = json.dumps(recipe, sort_keys=True)

        def plan() -> ResourceEstimate:
            if cached := self._cached(key):
                return cached
            estimate = self._call(partial(worker_tasks.estimate, recipe, cache=cache))
            fresh = {key: entry for key, entry in self._cache.items() if self._cached(key)}
            self._cache = fresh | {key: (time.monotonic() + _CACHE_SECONDS, estimate)}
            return estimate

        if cached := self._cached(key):
            return cached
        return await asyncio.wrap_future(self._executor.submit(plan))

    def close(self) -> None:
        with self._child_lock:
            self._is_closed = True
            if self._child:
                self._child.end()
        self._executor.shutdown()

    def _cached(self, key: str) -> ResourceEstimate | None:
        expiry, estimate = self._cache.get(key, (0.0, None))
        return estimate if time.monotonic() < expiry else None

    def _call(self, function: Callable[[], T]) -> T:
        with suppress(ChildCrashed):  # It may not have been this call's doing.
            return self._attempt(function)
        try:
            return self._attempt(function)
        except ChildCrashed as crash:
            log.warning("The planner crashed twice on one recipe: %s", crash)
            raise BurnishError(f"Checking the recipe crashed. {crash}") from None

    def _attempt(self, function: Callable[[], T]) -> T:
        with self._child_lock:
            if self._is_closed:
                raise HTTPError(503, "The server is stopping. Submit the job again later.")
            if self._child and self._child.has_ended:
                self._child.end()
                self._child = None
            child = self._child = self._child or ChildProcess(child_environment(self._settings))
        child.start(function, partial(log.debug, "planner: %s"))
        started = time.monotonic()
        while not child.wait(_POLL_SECONDS):
            if limit := self._exceeded_limit(child, time.monotonic() - started):
                child.end()
                raise BurnishError(
                    f"Checking the recipe and its data took over {limit}, this server's limit."
                )
        return child.result()

    def _exceeded_limit(self, child: ChildProcess, seconds: float) -> str | None:
        if seconds > self._settings.plan_timeout:
            return f"{self._settings.plan_timeout:g} seconds"
        with suppress(psutil.Error):  # A small compressed upload may expand without bound.
            if child.process.memory_info().rss > self._max_memory:
                return f"{format_gib(self._max_memory)} of memory"
        return None
