"""Check a recipe against its model, data and rewards, and settle what it leaves open."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from burnish.algorithms.common.base import Algorithm, RunSpec
from burnish.config import Recipe
from burnish.config.overrides import with_settings
from burnish.data import Encoder, needs_chat_template
from burnish.data.download import REVISIONS_KEY, pinned_sources
from burnish.evaluation.showcase import showcase_requests
from burnish.evaluation.splits import RunSplits
from burnish.evaluation.tasks import EvalContext, EvalTask, build_task
from burnish.models import Hardware, ModelSpec, choose_hardware, open_model
from burnish.models.moe.routing import find_routers
from burnish.models.runtime import without_progress_bars
from burnish.models.shape import meta_model
from burnish.models.spec import locate_recorded
from burnish.models.tokenizer import PromptDefaults, inherit_prompt_defaults
from burnish.rewards import WeightedRewards
from burnish.runs.plan.lengths import with_lengths
from burnish.runs.plan.lora import with_run_targets
from burnish.runs.plan.target import USUAL_GPUS, Target
from burnish.runs.tracking.dispatch import check_tracking
from burnish.storage import check_starting_point
from burnish.trainer import LrSchedule
from burnish.trainer.optimizer import check_optimizer
from burnish.trainer.parallel.checks import check_layout, check_local_sampling
from burnish.utils.console import pluralize
from burnish.utils.errors import InputError
from burnish.utils.secrets import unredact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan(RunSpec):
    tasks: Sequence[EvalTask]
    """The tasks of `eval.tasks`."""
    revisions: Mapping[str, str]
    """The revision at which each URL and Hub dataset was read."""
    epoch_rows: int
    """How many training rows there were when the run began, which fixes its length."""
    target: Target | None
    """The GPUs that it is for, if not this machine's."""

    @cached_property
    def algorithm(self) -> Algorithm[Any]:
        algorithm = resolve_name(f"burnish.algorithms.{self.recipe.method.algorithm}")
        return algorithm(self)

    @property
    def samples_locally(self) -> bool:
        return samples_locally(self.recipe)

    @property
    def eval_every(self) -> int | None:
        if epochs := self.recipe.eval.every_epochs:
            return _steps_in(epochs, self.recipe, self.epoch_rows)
        return self.recipe.eval.every


@contextmanager
def open_plan(
    recipe: Recipe,
    earlier: Mapping[str, Any],
    only_planning: bool = False,
    nodes: int | None = None,
    target: Target | None = None,
) -> Iterator[Plan]:
    """Yield the plan, and then close its rewards, environment and servers.

    `earlier` is the manifest of the run that is resumed, whose choices hold, or else empty.
    """
    with without_progress_bars(), ExitStack() as closing:
        with pinned_sources(earlier.get(REVISIONS_KEY) if earlier else {}) as revisions:
            plan = _make_plan(recipe, earlier, only_planning, nodes, target, revisions, closing)
            plan.algorithm  # noqa: B018 (building it runs its checks)
        yield plan


def _make_plan(
    recipe: Recipe,
    earlier: Mapping[str, Any],
    only_planning: bool,
    nodes: int | None,
    target: Target | None,
    revisions: Mapping[str, str],
    closing: ExitStack,
) -> Plan:
    choices = earlier.get("choices", {})
    precision = choices.get("precision", "auto") if recipe.precision == "auto" else recipe.precision
    hardware = choose_hardware(
        recipe.device, precision, only_planning and bool(target or recipe.train.max_memory)
    )
    if not target:  # These ask what is installed here.
        check_optimizer(recipe.optimizer, hardware)
        check_tracking(recipe.tracking)
    recipe, model = _open_model(recipe, earlier)
    recorded, device = WeightedRewards.recorded_fingerprints(earlier), hardware.device.type
    rewards = WeightedRewards(recipe.reward, device, tokenizer=model.tokenizer, recorded=recorded)
    closing.callback(rewards.close)
    recipe = with_lengths(recipe, model)
    encoder = replace(Encoder.of(model, recipe.data.system_prompt), final_token=model.final_token)
    splits = RunSplits.load(recipe, encoder, earlier)
    data = splits.for_training(earlier.get("data", {}))
    model = _with_router_replay(model if only_planning else model.kept(), recipe, earlier)
    has_images = any(rows.image_fraction for rows in data.values())
    model = model.for_images() if has_images else model
    model = model if data["train"].image_fraction or recipe.multi_turn else model.for_text()
    for rows in data.values() if recipe.method.samples else ():
        rewards.check(rows)
    showcase_requests(recipe, model)  # So that a faulty prompt is found now, not after training.
    epoch_rows = len(data["train"])
    if earlier:
        epoch_rows = earlier.get("epoch_rows", earlier["data"]["train"]["rows"])
    steps = _count_steps(recipe, epoch_rows)
    schedule = _schedule(recipe, steps, choices.get("warmup_updates"))
    recipe = _resolved(recipe, model, hardware, schedule)
    check_layout(recipe.parallel, model, hardware, has_images, elsewhere=bool(target))
    if samples_locally(recipe):
        check_local_sampling(recipe.parallel, model)
    length, held_out = int(recipe.train.max_length), cache(splits.held_out)
    context = EvalContext(model, length, recipe.device, recipe, held_out, recorded)
    tasks = [_announced(build_task(t, context, closing), only_planning) for t in recipe.eval.tasks]
    for scorer in () if only_planning else (rewards, *(task.generator.rewards for task in tasks)):
        scorer.pin_models()
    return Plan(
        recipe=recipe,
        model=model,
        hardware=hardware,
        data=data,
        splits=splits,
        rewards=rewards,
        steps=steps,
        schedule=schedule,
        per_node=processes_per_node(recipe, nodes),
        longest_task=max((task.longest for task in tasks), default=0),
        recorded=earlier.get("companions", {}),
        only_planning=only_planning,
        elsewhere=bool(target),
        closing=closing,
        tasks=tasks,
        revisions=revisions,
        epoch_rows=epoch_rows,
        target=target,
    )


def _announced(task: EvalTask, only_planning: bool) -> EvalTask:
    problems, metrics = pluralize(len(task.problems), "problem"), ", ".join(task.config.metrics)
    log.info("Task %s: %s, scored by %s.", task.config.name, problems, metrics)
    for line in task.try_rewards() if only_planning else ():
        log.info("  %s", line)
    return task


def _open_model(recipe: Recipe, earlier: Mapping[str, Any]) -> tuple[Recipe, ModelSpec]:
    """Return the model, and the recipe with the prompt defaults that it inherits from it."""
    method, name = recipe.method, recipe.model.name
    start = earlier["model"] if earlier and unredact(earlier["model"]["name"]) == name else {}
    if not start:
        check_starting_point(Path(name).expanduser())
    recorded = start.get("fingerprint")
    place = locate_recorded(name, start.get("revision") or recipe.model.revision, recorded)
    recipe = inherit_prompt_defaults(recipe, place, earlier)

    def needs_template() -> bool:
        """RL cannot teach a template: the model must already follow one to earn any reward."""
        return not method.samples and needs_chat_template(recipe.data, method.row_kind)

    prompting = PromptDefaults(recipe.data.system_prompt, recipe.data.template_args)
    model = open_model(
        recipe.model, place.commit, method.value_head, prompting, needs_template, recorded
    )
    model = model.as_in_run(earlier["choices"]) if earlier else model
    model = with_run_targets(model, recipe, earlier)
    final_token = model.adapter_stop if method.row_kind == "text" else None
    final_token = earlier["choices"].get("final_token") if earlier else final_token
    nf4_experts = earlier["choices"].get("nf4_experts", False) if earlier else model.nf4_experts
    return recipe, replace(model, final_token=final_token, nf4_experts=nf4_experts)


def _with_router_replay(model: ModelSpec, recipe: Recipe, earlier: Mapping[str, Any]) -> ModelSpec:
    """Resolve the setting where it can act. A resumed run goes on as it began."""
    asked, samples = recipe.model.router_replay, recipe.method.samples
    if asked is True and not samples:
        raise InputError(f"model.router_replay: {recipe.method.name} samples nothing. Remove it.")
    if asked != "auto" or not samples or not find_routers(meta_model(model)):
        return model
    began = earlier["recipe"]["model"].get("router_replay", False) if earlier else True
    replays = began and recipe.engine.name != "sglang"
    return replace(model, settings=model.settings.model_copy(update={"router_replay": replays}))


def _resolved(recipe: Recipe, model: ModelSpec, hardware: Hardware, schedule: LrSchedule) -> Recipe:
    settings = {
        "model": model.settings,
        "train.epochs": None if recipe.train.steps else recipe.train.epochs or 1.0,
        "optimizer.lr": schedule.peak,
        "device": hardware.device.type,
        "precision": hardware.precision,
    }
    if model.settings.quantization == "nf4" and not model.settings.lora:
        settings["model.quantization"] = "auto"  # It is only the base of an adapter to be merged.
    return with_settings(recipe, settings | recipe.method.resolve(recipe))


def samples_locally(recipe: Recipe) -> bool:
    """Say whether the local engine runs. A showcase uses it even beside servers."""
    samples = recipe.method.samples or bool(recipe.eval.tasks)
    return bool(recipe.showcase.prompts) or (samples and not recipe.engine.is_server)


def processes_per_node(recipe: Recipe, nodes: int | None) -> int:
    """Without `nodes`, a job on GPUs is taken to have eight on each."""
    processes = recipe.parallel.processes
    if nodes:
        return processes // nodes
    is_spread = processes > USUAL_GPUS and recipe.device == "cuda"
    return math.gcd(processes, USUAL_GPUS) if is_spread else processes


def _count_steps(recipe: Recipe, rows: int) -> int:
    steps = recipe.train.steps or _steps_in(recipe.train.epochs or 1, recipe, rows)
    steps = min(steps, recipe.train.max_steps or steps)
    if (late := max(recipe.train.keep_steps, default=0)) > steps:
        raise InputError(f"train.keep_steps: the run has {steps} steps, so none is step {late}.")
    return steps


def _steps_in(epochs: float, recipe: Recipe, rows: int) -> int:
    whole = math.ceil(rows / recipe.train.batch_size)
    return max(1, _round_up(epochs * min(whole, recipe.train.max_steps_per_epoch or whole)))


def _schedule(recipe: Recipe, steps: int, earlier_warmup: int | None) -> LrSchedule:
    settings, updates = recipe.optimizer, recipe.method.count_updates(steps)
    default = recipe.method.learning_rates[bool(recipe.model.lora)]
    peak = default if settings.lr == "auto" else settings.lr
    warmup = settings.warmup_steps or _round_up(settings.warmup_ratio * updates)
    # A run that is extended does not warm up again.
    warmup = warmup if earlier_warmup is None else earlier_warmup
    return LrSchedule(peak, updates, warmup, settings.schedule, settings.min_lr_ratio)


def _round_up(value: float) -> int:
    return math.ceil(round(value, 9))  # 0.07 * 100 is a little over 7.
