"""`burnish.train` and `burnish.plan`. What can be refused without torch is refused before it."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from burnish.config import Recipe, RecipeSource, load_recipe
from burnish.distributed.launch import current_cluster, launch_resumable, restart_cause
from burnish.distributed.rank_info import find_rank_info
from burnish.runs.callbacks import Callbacks
from burnish.runs.plan.report import PlanReport
from burnish.runs.plan.target import Target
from burnish.runs.progress import ProgressDisplay
from burnish.runs.result import RunResult
from burnish.storage import RunDir
from burnish.storage.lock import is_locked
from burnish.storage.run_dir import RESTARTS
from burnish.utils import interrupt
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.imports import fast_imports
from burnish.utils.interrupt import stop_on_signals
from burnish.utils.secrets import redact_errors

log = logging.getLogger(__name__)

_LOCK_SECONDS = 120.0  # NFS keeps a dead node's lock until its lease ends, by default after 90.
_POLL_SECONDS = 0.2


def train(
    recipe: RecipeSource,
    overrides: Iterable[str] = (),
    *,
    callbacks: Iterable[Any] = (),
    accept_changed_reward: bool = False,
) -> RunResult:
    """Train a recipe to its end. If its output folder holds an unfinished run, resume that.

    `recipe` is a YAML or JSON file, a bundled recipe's name, a mapping or a `Recipe`. Each
    override is `dotted.key=value`. With `accept_changed_reward`, a run resumes although its rewards
    or its environment's code have changed, and its manifest records the step.

    A callback is a function that gets an `Event` after each step, or an object with any of
    `on_start`, `on_step`, `on_evaluate`, `on_checkpoint` and `on_end`. If a lost rank restarts the
    run, they start afresh too, and see the steps after the last checkpoint again.

    Raises `InputError` for wrong input, `Interrupted` after Ctrl-C or a signal, and
    `TrainingError` if the run cannot go on. Under your own torchrun, only rank 0 raises them, and
    only its result has the metrics.
    """
    checked = load_recipe(recipe, overrides)
    with redact_errors(), stop_on_signals():
        parallel = checked.parallel
        place = find_rank_info(parallel.processes)
        if place and place.rank == 0 and parallel.restarts and parallel.changed("restarts"):
            with ConsoleLogHandler():
                log.warning(
                    "parallel.restarts: Burnish did not start these processes, so it cannot "
                    "restart them. Give torchrun --max-restarts instead."
                )
        main = partial(
            _train,
            checked,
            callbacks=Callbacks(callbacks),
            accept_changed_reward=accept_changed_reward,
        )
        result = launch_resumable(
            main, parallel.processes, checked.device, parallel.timeout, parallel.restarts
        )
    folder = RunDir(Path(checked.output).expanduser())
    return result or RunResult(folder.path, folder.model, [])


def _train(recipe: Recipe, **options: Any) -> RunResult:
    cluster, loss = current_cluster(), restart_cause()
    if loss:
        _wait_for_lock(Path(recipe.output).expanduser())
    with RunDir.locked(recipe.output) as folder, ProgressDisplay() as display:
        if loss:
            _record_restart(folder, loss)
        run = cluster.run(_import_run) if cluster else _import_run()  # All ranks import at once.
        run(recipe, folder, display, cluster, **options)
    return RunResult.read(folder)


def _wait_for_lock(folder: Path) -> None:
    """The rank 0 that was lost may not have let go of the folder yet."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while is_locked(folder) and time.monotonic() < deadline:
        interrupt.check()
        time.sleep(_POLL_SECONDS)


def _record_restart(folder: RunDir, cause: str) -> None:
    log.warning("The processes were restarted. %s", cause)
    # A run that had not begun has no record yet, and one that was complete lost nothing.
    if (status := folder.manifest.get("status", "complete")) != "complete":
        entry = {"step": sum(1 for _ in folder.metrics), "cause": cause}
        folder.manifest.setdefault(RESTARTS, []).append(entry)
        folder.set_status(status)


def _import_run() -> Callable[..., None]:
    with fast_imports():
        from burnish.runs.run import run

    return run


def plan(
    recipe: RecipeSource,
    overrides: Iterable[str] = (),
    samples: int = 3,
    load_weights: bool = True,
    target: str | None = None,
) -> PlanReport:
    """Check a recipe and all of its data, and report what would be trained on.

    It writes no run folder. `samples` is the number of rows to show. Weights are loaded only to
    play an episode of an environment or agent, whose replies are made up without `load_weights`.
    `target`, such as "8xH100", plans for those GPUs in place of this machine.
    """
    gpus = None if target is None else Target.parse(target)
    checked = (gpus.load if gpus else load_recipe)(recipe, overrides)
    with redact_errors(), ConsoleLogHandler():
        with fast_imports():
            from burnish.runs.plan.preview import preview

        return preview(checked, samples, load_weights, gpus)
