"""The calls that the server's child processes run. Only they import torch."""

import math
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.storage.lock import wait_until_unlocked
from burnish.utils.cache import DATA_CACHE_VARIABLE
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.errors import BurnishError, InputError, first_line
from burnish.utils.imports import fast_imports
from burnish.utils.user_code.loader import temporary_imports

_SAMPLES = 3
_COUNTS = ("rows", "tokens", "trained_tokens", "longest", "formats")


@dataclass(frozen=True)
class ResourceEstimate:
    """What the server needs of a plan."""

    device: str
    processes: int
    peak_bytes: int
    steps: int
    steps_per_epoch: int
    warnings: list[str]
    disk_bytes: int = 0
    data: dict[str, dict[str, Any]] = field(default_factory=dict)
    """It has the counts of rows and tokens in each split."""
    samples: list[list[dict[str, Any]]] = field(default_factory=list)
    """These are the first rows, in pieces of text that are trained or not."""


def warm_up() -> None:
    with ConsoleLogHandler():
        import burnish.runs.plan.preview  # noqa: F401


def estimate(recipe: Mapping[str, Any], *, cache: Path) -> ResourceEstimate:
    from burnish.runs.api import plan

    try:
        with temporary_imports(), _caching_in(cache):
            report = plan(recipe, samples=_SAMPLES, load_weights=False)
    except BurnishError:
        raise
    except Exception as error:  # It leaves the process sound, and a new one is slow to start.
        traceback.print_exc()
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise BurnishError(f"The recipe could not be checked. {cause}.") from None
    if not report.fits:
        raise InputError("\n  ".join(report.advice))
    resolved = report.recipe
    batches = math.ceil(report.data["train"]["rows"] / resolved["train"]["batch_size"])
    return ResourceEstimate(
        device=resolved["device"],
        processes=resolved["parallel"]["processes"],
        peak_bytes=report.peak_bytes,
        steps=report.steps,
        steps_per_epoch=min(batches, resolved["train"].get("max_steps_per_epoch") or batches),
        warnings=report.warnings,
        disk_bytes=report.disk_bytes,
        data={split: {key: part[key] for key in _COUNTS} for split, part in report.data.items()},
        samples=report.short_samples(),
    )


def train(recipe: Mapping[str, Any], merge_into: Path | None, *, cache: Path) -> None:
    """Train a job. Called again after a crash at any point, it does only what is left."""
    from burnish.runs import api
    from burnish.runs.export.api import export

    wait_until_unlocked(Path(recipe["output"]))  # For a process of an earlier attempt to end.
    # The next job of this process must not find a reward's state.
    with temporary_imports(), _caching_in(cache):
        result = api.train(recipe)
    print(result.summary())
    if merge_into and not merge_into.exists():
        print(export(result.output, merge_into, merge=True).summary())
    from burnish.models.runtime import release_memory

    release_memory()  # The process may wait for another job.


def serve_chat(descriptor: int) -> None:
    with ConsoleLogHandler():
        with fast_imports():
            from burnish.server.chat.worker import ChatWorker
        ChatWorker(descriptor).serve()


def serve_tinker(location: str, precision: str, scratch: Path, descriptor: int) -> None:
    with ConsoleLogHandler():
        with fast_imports():
            from burnish.server.tinker.worker import TinkerWorker
        TinkerWorker(location, precision, scratch, descriptor).serve()


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    """Set the data cache in the environment, so that the other ranks of a job inherit it."""
    before = os.environ.get(DATA_CACHE_VARIABLE, "")
    os.environ[DATA_CACHE_VARIABLE] = str(folder)
    try:
        yield
    finally:
        os.environ[DATA_CACHE_VARIABLE] = before
