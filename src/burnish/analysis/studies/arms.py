"""Check an arm against its model, data and tasks, and against the runs that it already has."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from burnish.analysis.studies.study_dir import StudyDir
from burnish.config import Recipe
from burnish.config.data import SPLITS, InlineRows
from burnish.config.overrides import with_settings
from burnish.config.resume import diff_settings
from burnish.config.rewards import CALL_SETTINGS, RewardConfig
from burnish.config.study import Study
from burnish.data.sources import stable_json
from burnish.evaluation.tasks import EvalContext, EvalTask, build_task
from burnish.models.hf_config import context_length
from burnish.runs.manifest import check_resumable, describe, stored_form, stored_recipe
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import Plan, open_plan
from burnish.runs.plan.suggestions import fit_or_refuse
from burnish.runs.plan.warnings import data_warnings, layout_warnings, settings_warnings
from burnish.storage import RunDir
from burnish.storage.summary import REWARD_CHANGES, find_run
from burnish.utils.errors import InputError, rewrite_error
from burnish.utils.secrets import unredact

log = logging.getLogger(__name__)

_MAIN_SCORES = {"rouge": "rougeL"}
"""The main score of each metric that has no score of its own name."""


class StudyTask(NamedTuple):
    metric: str
    problems: int
    fingerprint: str
    """A hash of all that decides the scores, besides the weights, the seed and the precision."""
    rows_hash: str
    """A hash of the rows and their scoring, which arms must share to be compared."""
    scoring: str
    """What each of the arm's evaluations must record of its rows and rewards."""


@dataclass(frozen=True)
class ArmPlan:
    name: str
    recipe: Recipe
    """The recipe, with the device, precision and revision settled for all its runs."""
    steps: list[int]
    """The steps that are measured after step 0. The last one is the run's end."""
    tasks: dict[str, StudyTask]
    start: list[Any]
    """A key that is equal for arms whose step 0 has the same scores."""
    inputs: dict[str, str]
    """The fingerprints of its model, data and rewards, which each of its runs must have."""
    held_out: str | None
    """A hash of its held-out rows and their numbers of trained tokens, if it has any."""
    peak_bytes: int
    model_bytes: int

    @property
    def gpus(self) -> int:
        recipe = self.recipe
        servers = max(recipe.engine.gpus) + 1 if recipe.engine.starts_servers else 0
        return max(recipe.parallel.processes, servers) if recipe.device == "cuda" else 0


def plan_arm(study: Study, name: str, folder: StudyDir, only_planning: bool) -> ArmPlan:
    recipe = study.recipe_of(name)
    found = (find_run(folder.run(name, seed)) for seed in study.seeds)
    begun = [run for run in found if run and run.has_progress]
    earlier = begun[0].manifest if begun else {}
    with_arm_name = rewrite_error(lambda message: f"arm {name}: {message}")
    with with_arm_name, open_plan(recipe, earlier, only_planning) as plan:
        if study.tasks and (obstacle := next(_obstacles(study, plan), None)):
            raise InputError(obstacle)
        planner, manifest = MemoryPlanner.of(plan), describe(plan)
        fit = fit_or_refuse(planner)
        for warning in (
            *data_warnings(plan),
            *settings_warnings(plan),
            *layout_warnings(fit.planner),
        ):
            log.warning("arm %s: %s", name, warning)
        revision = recipe.model.revision or manifest["model"]["revision"]
        manifest["recipe"]["model"]["revision"] = revision
        for run in begun:
            alike = input_fingerprints(run.manifest) == input_fingerprints(earlier)
            now = manifest if alike else _manifest_like(recipe, run.manifest)
            _check_reusable(run, now | {"recipe": manifest["recipe"]}, study)
        tasks = _tasks(study, plan)
    named = {step for step in study.checkpoints if 0 < step < plan.steps}
    settled = {
        "device": plan.recipe.device,
        "precision": plan.recipe.precision,
        "model.revision": revision,
        "train.keep_steps": sorted(named | {*recipe.train.keep_steps}),
    }
    model = plan.recipe.model.model_dump(include={"config", "processor", "quantization"})
    return ArmPlan(
        name=name,
        recipe=with_settings(recipe, settled),
        steps=[*sorted(named), plan.steps],
        tasks=tasks,
        start=[plan.model.fingerprint(), model, [task.fingerprint for task in tasks.values()]],
        inputs=input_fingerprints(manifest),
        held_out=_held_out_hash(plan),
        peak_bytes=fit.memory.peak,
        model_bytes=planner.policy.saved_model,
    )


def input_fingerprints(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Return a fingerprint of each thing that a recipe names, by what a message calls it."""
    return {
        "the starting model": manifest["model"]["fingerprint"],
        **{f"data.{role}": part["fingerprint"] for role, part in manifest["data"].items()},
        **{f"the reward {name}": code for name, code in manifest["rewards"].items()},
        **manifest.get("companions", {}),
    }


def finished_run(path: Path) -> RunDir | None:
    run = find_run(path)
    return run if run and run.manifest.get("status") == "complete" else None


def _held_out_hash(plan: Plan) -> str | None:
    if "eval" not in plan.data:
        return None
    facts = plan.data["eval"].facts
    return xxhash.xxh3_128_hexdigest(facts["opening"].tobytes() + facts["trained"].tobytes())


def _manifest_like(recipe: Recipe, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest as `earlier` would record it, which depends on its release."""
    with open_plan(recipe, earlier) as plan:
        return describe(plan)


def _obstacles(study: Study, plan: Plan) -> Iterator[str]:
    """Yield what would let a run train to its end, and then keep it from being measured."""
    source, recipe, model = plan.model, plan.recipe, plan.model.settings
    held_out = [task for task in study.tasks if task.is_held_out]
    if source.value_head:
        yield "a reward model writes no text, so no task can score it."
    if model.lora and model.lora.dora and model.quantization == "nf4":
        yield "the update of DoRA on a quantized base cannot be measured. Drop one of the two."
    grows = source.vocabulary > source.config.get_text_config().vocab_size and not source.adapter
    if study.diff.kl and grows:
        yield "diff.kl: its template adds tokens, so its KL is not defined. Set diff.kl=false."
    rows = any(isinstance(s, InlineRows) for split in SPLITS for s in recipe.data.sources(split))
    if rows and study.diff.kl:
        yield "a run keeps no rows from Python for diff.kl. Give the data as files."
    code: list[Any] = recipe.environment.code if recipe.environment and held_out else []
    code += [recipe.agent.run] if recipe.agent and held_out else []
    if any(not task.reward for task in held_out):
        code += [RewardConfig.of(item).source for item in recipe.reward]
    if any(map(callable, code)):
        yield "a run keeps no code from Python for held_out. Give it as file.py:name."


def _check_reusable(run: RunDir, now: Mapping[str, Any], study: Study) -> None:
    """Refuse a run that began differently. Unlike a resume, this allows no change of length."""
    earlier = run.manifest
    before, recipe = stored_form(stored_recipe(earlier)), now["recipe"]
    per_run = {key: before["train"][key] for key in ("seed", "keep_steps")}
    recipe = {**recipe, "output": before["output"], "train": recipe["train"] | per_run}
    strict = {"train.steps", "train.epochs", "train.max_steps", "train.max_steps_per_epoch"}
    strict |= {key for overrides in study.arms.values() for key in overrides}
    strict |= {"eval"} if recipe["eval"]["best"] else set()
    refused = [
        str(change)
        for change in diff_settings(unredact(before), unredact(recipe))
        if any(f"{change.key}.".startswith(f"{key}.") for key in strict)
        and not (change.new == "auto" and change.key in earlier["choices"])
    ]
    refused += [text for entry in earlier.get(REWARD_CHANGES, ()) for text in entry["changes"]]
    advice = f"Undo the change, rename the arm, choose another output, or remove {run.path}."
    if refused:
        lines = "\n  ".join([f"{run.path} holds a run that began differently:", *refused])
        raise InputError(f"{lines}\n{advice}")
    same_machine = {part: earlier[part] for part in ("hardware", "versions")}  # Its job checks it.
    check_resumable(earlier, {**now, **same_machine, "recipe": recipe}, run.path, advice)


def _tasks(study: Study, plan: Plan) -> dict[str, StudyTask]:
    context = context_length(plan.model.config) or int(plan.recipe.train.max_length)
    held_out = cache(plan.splits.final_held_out)
    eval_context = EvalContext(plan.model, context, "cpu", plan.recipe, held_out)
    with ExitStack() as stack:
        return {t.name: _describe_task(build_task(t, eval_context, stack)) for t in study.tasks}


def _describe_task(built: EvalTask) -> StudyTask:
    configs = map(RewardConfig.of, built.config.reward)
    rewards = [config.model_dump(exclude={*CALL_SETTINGS}) for config in configs]
    rows = [[problem.row, problem.answer] for problem in built.problems]
    rows_hash = xxhash.xxh3_128_hexdigest(stable_json([rewards, built.config.metrics, rows]))
    fingerprint = f"{built.config.name} {built.fingerprint} {rows_hash}"
    main = _MAIN_SCORES.get(built.config.metrics[0], built.config.metrics[0])
    return StudyTask(main, len(rows), fingerprint, rows_hash, built.scoring_fingerprint)
