"""Wire a run together: plan it, pick up where it stopped, load the model and start the loop."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from transformers.utils import logging as transformers_logging

from burnish.errors import InputError, Interrupted, WriteError
from burnish.learner import Learner
from burnish.model import Policy, load_policy
from burnish.model.process import numerics, reusing_memory
from burnish.model.sizing import auto_micro_batch_tokens, auto_slots
from burnish.recipe import Recipe
from burnish.runs import RunFolder
from burnish.sampling import LocalSampler
from burnish.training.display import Display
from burnish.training.loop import Loop
from burnish.training.manifest import check_resumable, describe, stored_form
from burnish.training.notices import announce
from burnish.training.online import OnlineTrainer
from burnish.training.plan import Plan, make_plan, with_settings

log = logging.getLogger(__name__)

_MICRO_BATCH, _SLOTS = "train.micro_batch_tokens", "engine.slots"


def run(recipe: Recipe, folder: RunFolder, display: Display, check: Callable[[], None]) -> None:
    # A folder in which nothing was trained binds nothing, so a first mistake can just be fixed.
    earlier = folder.manifest if folder.has_progress else {}
    with _without_progress_bars():
        plan = _with_earlier_sizes(make_plan(recipe, earlier), earlier)
        manifest = describe(plan)
        if earlier:
            check_resumable(earlier, manifest, folder.path)
            same_end = earlier["steps"] == plan.steps
            if earlier["status"] == "complete" and same_end and folder.model.is_dir():
                log.info("This run is already complete. Raise train.steps to train it further.")
                return
        announce(plan)
        check()
        with closing(plan.rewards), numerics(recipe.train.deterministic, recipe.train.tf32):
            _train(plan, manifest, folder, display, check)


def _train(
    plan: Plan,
    manifest: Mapping[str, Any],
    folder: RunFolder,
    display: Display,
    check: Callable[[], None],
) -> None:
    recipe, train = plan.recipe, plan.recipe.train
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
    source = plan.source.resumed_from(checkpoint.path) if checkpoint else plan.source
    with reusing_memory():  # A block of its own, which hands back what only loading needed.
        policy, masters = load_policy(source, plan.hardware, plan.longest_sequence, train.seed)
        tokens, slots = _sizes(plan, policy)
        learner = Learner(
            policy, masters, recipe.optimizer, tokens, train.seed, train.gradient_checkpointing
        )
    trainer = OnlineTrainer(plan, learner, LocalSampler(policy, slots, tokens, check), check)
    loop = Loop(plan, trainer, folder, display, check, checkpoint)
    sizes = {_MICRO_BATCH: tokens, _SLOTS: slots}
    choices = {"precision": recipe.precision, "warmup_updates": plan.schedule.warmup, **sizes}
    resolved = stored_form(with_settings(recipe, sizes))
    folder.begin(
        {**manifest, "choices": choices, "recipe": resolved}, checkpoint.step if checkpoint else 0
    )
    with _recording_status(folder), reusing_memory():
        loop.run()


def _with_earlier_sizes(plan: Plan, earlier: Mapping[str, Any]) -> Plan:
    """Sizes change rounding, so a resumed run keeps its own unless told otherwise."""
    recipe = plan.recipe
    if not earlier or earlier["hardware"]["device"] != recipe.device:
        return plan
    asked = {_MICRO_BATCH: recipe.train.micro_batch_tokens, _SLOTS: recipe.engine.slots}
    kept = {key: earlier["choices"][key] for key, value in asked.items() if value == "auto"}
    return replace(plan, recipe=with_settings(recipe, kept))


def _sizes(plan: Plan, policy: Policy) -> tuple[int, int]:
    train, slots = plan.recipe.train, plan.recipe.engine.slots
    tokens = train.micro_batch_tokens
    if tokens == "auto":
        tokens = auto_micro_batch_tokens(
            policy, train.gradient_checkpointing, plan.longest_prompt, plan.sampling.max_new_tokens
        )
    return tokens, auto_slots(policy, plan.longest_sequence) if slots == "auto" else slots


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


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """transformers draws a bar for every load and save, which would tear ours apart."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
