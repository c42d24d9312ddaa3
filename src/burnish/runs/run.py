"""Plan a run, pick up where it stopped, load its models and start the loop."""

import logging
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from burnish.algorithms.common.base import LoadContext
from burnish.config import Recipe
from burnish.config.schema import TrainConfig
from burnish.models.files.bases import BASES_FOLDER, keep_legacy_models
from burnish.models.runtime import numerics, without_progress_bars
from burnish.models.vision.processor import needs_processor
from burnish.runs.callbacks import Callbacks
from burnish.runs.loop import Loop
from burnish.runs.manifest import (
    ACCEPT_FLAG,
    check_resumable,
    describe,
    reward_changes,
    stored_form,
    stored_recipe,
)
from burnish.runs.plan.choices import Settled, settle
from burnish.runs.plan.plan import Plan, open_plan
from burnish.runs.plan.warnings import log_plan
from burnish.runs.progress import ProgressDisplay
from burnish.runs.tracking.dispatch import Trackers
from burnish.storage import Checkpoint, RunDir
from burnish.storage.summary import REWARD_CHANGES, STOPPED_EARLY
from burnish.trainer import TrainerConfig
from burnish.trainer.sizes import as_fields, asked_in
from burnish.trainer.worker import allocator_for
from burnish.utils import interrupt
from burnish.utils.errors import InputError, Interrupted, WriteError, report_write_errors

if TYPE_CHECKING:
    from burnish.distributed.cluster import Cluster

log = logging.getLogger(__name__)


def run(
    recipe: Recipe,
    folder: RunDir,
    display: ProgressDisplay,
    cluster: "Cluster | None",
    *,
    callbacks: Callbacks,
    accept_changed_reward: bool,
) -> None:
    # A folder in which nothing was trained binds nothing, so a first mistake can just be fixed.
    earlier = folder.manifest if folder.has_progress else {}
    with open_plan(recipe, earlier, nodes=cluster.place.nodes if cluster else 1) as plan:
        manifest, accepted = describe(plan), []
        if earlier:
            accepted = check_resumable(earlier, manifest, folder.path, None, accept_changed_reward)
            has_steps_left = sum(1 for _ in folder.metrics) < plan.steps
            if accepted and earlier["status"] == "complete" and not has_steps_left:
                raise InputError(
                    f"{ACCEPT_FLAG}: {folder.path} is complete, so no step would use the changed "
                    "reward. Raise train.steps too, or set another output."
                )
            if not accepted and _is_complete(plan, earlier, folder):
                _say_complete(plan, earlier, folder)
                return
        settled = settle(plan, earlier)
        log_plan(plan)
        interrupt.check()
        everywhere = cluster.entering if cluster else operator.call
        with everywhere(_process_settings, recipe.train):
            checkpoint = _checkpoint_to_resume(folder)
            config = _trainer_config(plan, settled.recipe, checkpoint)
            step, sharded = checkpoint.step if checkpoint else 0, config.parallel.shards_params
            context = LoadContext(
                config=config,
                engine=settled.recipe.engine,
                cluster=cluster,
                checkpoint=checkpoint,
                folder=folder,
                manifest=manifest,
            )
            # A block of its own hands back the memory that only loading needed.
            with everywhere(allocator_for, sharded):
                plan.algorithm.load(context)
            changes = reward_changes(folder.manifest, accepted, step)
            _begin(plan, settled, {**manifest, REWARD_CHANGES: changes}, folder, step)
            with (
                Trackers(recipe.tracking, folder, step) as trackers,
                _recording_status(folder),
                everywhere(allocator_for, sharded),
            ):
                plan.algorithm.prepare()
                loop = Loop(
                    plan,
                    folder,
                    checkpoint,
                    display=display,
                    trackers=trackers,
                    callbacks=callbacks,
                )
                loop.run()


def _trainer_config(plan: Plan, recipe: Recipe, checkpoint: Checkpoint | None) -> TrainerConfig:
    return TrainerConfig(
        model=plan.model,
        hardware=plan.hardware,
        optimizer=recipe.optimizer,
        max_length=int(recipe.train.max_length),
        longest=plan.algorithm.longest_sequence,
        **as_fields(asked_in(recipe.train)),
        seed=recipe.train.seed,
        parallel=recipe.parallel.resolved(),
        per_node=plan.per_node,
        checkpoint=checkpoint.path if checkpoint else None,
        keep_reference=plan.algorithm.keeps_reference,
        samples_locally=plan.samples_locally,
    )


@contextmanager
def _process_settings(train: TrainConfig) -> Iterator[None]:
    with without_progress_bars(), numerics(train.deterministic, train.tf32):
        yield


def _is_complete(plan: Plan, earlier: Mapping[str, Any], folder: RunDir) -> bool:
    before, now = (
        (recipe.eval.patience, recipe.eval.min_delta, stored_form(recipe)["showcase"])
        for recipe in (stored_recipe(earlier), plan.recipe)
    )
    same_end = before == now and earlier["steps"] == plan.steps
    return earlier["status"] == "complete" and same_end and folder.model.is_dir()


def _say_complete(plan: Plan, earlier: Mapping[str, Any], folder: RunDir) -> None:
    stopped_early = sum(1 for _ in folder.metrics) < plan.steps
    if stopped_early and not plan.recipe.eval.patience:
        log.info("This run is already complete. It stopped early: %s", earlier.get(STOPPED_EARLY))
    else:
        key = "eval.patience" if stopped_early else "train.steps"
        log.info("This run is already complete. Raise %s to train it further.", key)
    before, now = (stored_form(r)["tracking"] for r in (stored_recipe(earlier), plan.recipe))
    if plan.recipe.tracking.changed() and before != now:
        log.warning("tracking: trackers follow only steps that are trained, so nothing was sent.")


def _begin(
    plan: Plan, settled: Settled, manifest: Mapping[str, Any], folder: RunDir, step: int
) -> None:
    choices = {"precision": plan.recipe.precision, "warmup_updates": plan.schedule.warmup}
    choices |= settled.choices
    if plan.model.settings.quantization == "nf4":
        choices["nf4_experts"] = plan.model.nf4_experts
    if plan.model.processor and not needs_processor(plan.model.config):
        choices["optional_images"] = True
    if plan.model.final_token is not None:
        choices["final_token"] = plan.model.final_token
    if step and "variables" not in folder.manifest:
        with report_write_errors(folder.path):
            keep_legacy_models(folder.path)
        log.info(
            "Other runs may have started from this one, so its models so far are kept in %s. "
            "Delete that folder if none did.",
            folder.path / BASES_FOLDER,
        )
    resolved = stored_form(settled.recipe)
    folder.begin({**manifest, "choices": choices, "recipe": resolved}, step)
    plan.splits.keep(folder.path, is_resumed=step > 0)


def _checkpoint_to_resume(folder: RunDir) -> Checkpoint | None:
    checkpoint = folder.checkpoints.latest_intact()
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


@contextmanager
def _recording_status(folder: RunDir) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        with suppress(WriteError):  # On a full disk, the first failure is the one to report.
            folder.set_status("interrupted" if stopped else "failed")
        raise
    folder.set_status("complete")
