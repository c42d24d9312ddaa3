"""Wire a run together: plan it, pick up where it stopped, load the model and start the loop."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from burnish.console import gibibytes
from burnish.errors import InputError, Interrupted, WriteError
from burnish.evaluation.offline import Scorer
from burnish.model import load_policy
from burnish.model.process import numerics, release_memory, reusing_memory, without_progress_bars
from burnish.recipe import Recipe
from burnish.recipe.methods import Dpo
from burnish.recipe.schema import Eval
from burnish.runs import Checkpoint, RunFolder
from burnish.runs.tracking import Trackers
from burnish.training.assembly import build_trainer
from burnish.training.display import Display
from burnish.training.fitting import CHECKPOINTING, MICRO_BATCH, Fitter, asked_sizes
from burnish.training.loop import Loop
from burnish.training.manifest import check_resumable, describe, stored_form
from burnish.training.notices import about_disk, announce, too_large
from burnish.training.plan import Plan, make_plan, with_settings
from burnish.training.reference import Reference

log = logging.getLogger(__name__)

Check = Callable[[], None]


def run(recipe: Recipe, folder: RunFolder, display: Display, check: Check) -> None:
    # A folder in which nothing was trained binds nothing, so a first mistake can just be fixed.
    earlier = folder.manifest if folder.has_progress else {}
    with without_progress_bars(), closing(make_plan(recipe, earlier, check)) as plan:
        manifest = describe(plan)
        if earlier:
            check_resumable(earlier, manifest, folder.path)
            if _is_complete(plan, earlier, folder):
                stopped_early = sum(1 for _ in folder.metrics) < plan.steps
                key = "eval.patience" if stopped_early else "train.steps"
                log.info("This run is already complete. Raise %s to train it further.", key)
                return
        sizes = _sizes(plan, earlier)
        announce(plan)
        check()
        with numerics(recipe.train.deterministic, recipe.train.tf32), ExitStack() as servers:
            _train(plan, sizes, manifest, folder, display, check, servers)


def _is_complete(plan: Plan, earlier: Mapping[str, Any], folder: RunFolder) -> bool:
    before, now = Eval.model_validate(earlier["recipe"]["eval"]), plan.recipe.eval
    same_stop = (before.patience, before.min_delta) == (now.patience, now.min_delta)
    shown = earlier["recipe"].get("showcase", {"prompts": [], "system_prompts": []})
    same_stop = same_stop and shown == stored_form(plan.recipe)["showcase"]
    same_end = same_stop and earlier["steps"] == plan.steps
    return earlier["status"] == "complete" and same_end and folder.model.is_dir()


def _train(
    plan: Plan,
    sizes: Mapping[str, Any],
    manifest: Mapping[str, Any],
    folder: RunFolder,
    display: Display,
    check: Check,
    servers: ExitStack,
) -> None:
    recipe, checkpoint = plan.recipe, _checkpoint_to_resume(folder)
    reference = Reference(plan, manifest, folder.path) if isinstance(recipe.method, Dpo) else None
    tokens = sizes[MICRO_BATCH]
    if checkpoint and reference and not reference.complete:
        _complete_reference(plan, reference, tokens, check)
    trainer = build_trainer(plan, sizes, checkpoint, reference, check, servers)
    chosen = {key: sizes[key] for key, value in asked_sizes(plan).items() if value == "auto"}
    choices = {"precision": recipe.precision, "warmup_updates": plan.schedule.warmup, **chosen}
    resolved, step = stored_form(with_settings(recipe, sizes)), checkpoint.step if checkpoint else 0
    folder.begin({**manifest, "choices": choices, "recipe": resolved}, step)
    with (
        Trackers(recipe.tracking, folder, step) as trackers,
        _recording_status(folder),
        reusing_memory(),
    ):
        if reference:
            reference.fill(Scorer(trainer.learner.policy, tokens, check))
        Loop(plan, trainer, folder, display, trackers, check, checkpoint).run()


def _checkpoint_to_resume(folder: RunFolder) -> Checkpoint | None:
    checkpoint = folder.checkpoints.newest_intact()
    if checkpoint:
        log.info("Resuming from step %d.", checkpoint.step)
    elif folder.model.exists():
        raise InputError(
            f"{folder.path} has a trained model but no checkpoint to resume from. To train that "
            f"model further, start a new run with model.name={folder.model} and another output."
        )
    elif folder.has_progress:
        log.warning("The run stopped before its first checkpoint, so it starts again.")
    return checkpoint


def _complete_reference(plan: Plan, reference: Reference, tokens: int, check: Check) -> None:
    """A run that was extended reaches new rows, for which the starting weights are needed again."""
    seed = plan.recipe.train.seed
    policy = load_policy(plan.source, plan.hardware, plan.longest_sequence, seed)[0]
    with reusing_memory():
        reference.fill(Scorer(policy, tokens, check))
        del policy
        release_memory()


def _sizes(plan: Plan, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a run that cannot fit."""
    fitter = Fitter.of(plan)
    same_room = earlier and earlier["hardware"]["device"] == plan.recipe.device
    limit = plan.recipe.train.max_memory
    if same_room and earlier["recipe"]["train"].get("max_memory") == limit:
        kept = fitter.keeping(earlier["choices"])
        fitter = kept if kept.fit().fits else fitter
    if not (fit := fitter.fit()).fits:
        raise InputError("\n  ".join([too_large(plan, fit), *fitter.advice()]))
    for warning in about_disk(plan, fitter.disk_bytes()) if not earlier else ():
        log.warning(warning)
    if fit.sizes[CHECKPOINTING] and plan.recipe.train.gradient_checkpointing == "auto":
        log.info("To fit in %s, layers are recomputed in the backward pass.", gibibytes(fit.limit))
    return fit.sizes


@contextmanager
def _recording_status(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        with suppress(WriteError):  # On a full disk, the first failure is the one to report.
            folder.set_status("interrupted" if stopped else "failed")
        raise
    folder.set_status("complete")
