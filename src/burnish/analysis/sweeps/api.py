"""`burnish.sweep`, which checks its settings before it imports torch."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from burnish.analysis.sweeps.grid import load_grid
from burnish.analysis.sweeps.result import RESULT_FILE, SweepResult, stored_threads
from burnish.config import RecipeSource
from burnish.storage.lock import lock_dir
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.imports import fast_imports
from burnish.utils.interrupt import stop_on_signals
from burnish.utils.secrets import redact_errors


def sweep(
    recipe: RecipeSource,
    overrides: Iterable[str],
    *,
    metric: str | None = None,
    workers: int | None = None,
) -> SweepResult:
    """Train every combination of overrides such as `optimizer.lr=1e-5,1e-4`, and rank the runs.

    `metric` is a held-out one, by default `eval.best` or else the method's own. `workers` runs
    train at once, by default as many as the GPUs hold. Calling it again does only what remains. A
    run that fails does not stop the others: it is in the result's `failures`.

    Raises `InputError` for wrong input, and `Interrupted` after Ctrl-C or SIGTERM.
    """
    with redact_errors(), ConsoleLogHandler(), stop_on_signals():
        grid = load_grid(recipe, overrides, metric, workers)
        folder = Path(grid.study.output).expanduser()
        check = partial(stored_threads, folder)
        with lock_dir(folder, "a sweep is already running", RESULT_FILE, check):
            with fast_imports():
                from burnish.analysis.sweeps.runner import run_sweep

            return run_sweep(grid)
