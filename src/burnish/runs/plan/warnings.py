"""Find what a user should hear about a plan before it runs."""

import logging
import shutil
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from burnish.data import Dataset
from burnish.runs.manifest import data_key
from burnish.runs.plan.lora import frozen_warnings
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import Plan
from burnish.utils.console import format_gib, pluralize

log = logging.getLogger(__name__)

# Half a unit in the last place of a bf16 weight of ordinary size, about 0.03.
_SMALLEST_BF16_STEP = 6e-5
_MANY_REPEATS = 100
_FOR_SEVERAL = ["shard", "group", "reduce_dtype", "cpu_offload", "timeout", "restarts"]
_FOR_CUDA = ["cpu_offload", "adam_offload", "overlap", "offload_while_sampling"]


def log_plan(plan: Plan) -> None:
    log.info(overview(plan))
    for warning in (*data_warnings(plan), *settings_warnings(plan)):
        log.warning(warning)


def overview(plan: Plan, processes: int | None = None) -> str:
    recipe, lora = plan.recipe, plan.recipe.model.lora
    weights = f"LoRA rank {lora.rank}" if lora else "all weights"
    weights += (
        f" over {packing}" if (packing := recipe.model.quantization) in ("nf4", "mxfp4") else ""
    )
    if packing == "none" and plan.model.stored_format:
        weights += f", decoded from {plan.model.stored_format}"
    rollouts = plan.algorithm.rollouts
    unit = f"prompts x {rollouts.method.group_size} samples" if rollouts else "rows"
    count = processes or recipe.parallel.processes
    device = plan.target.gpu.name if plan.target else recipe.device
    devices = f"{count} x {device}" if count > 1 else device
    return (
        f"Training {recipe.model.name} ({weights}) with {recipe.method.name} on {devices} in "
        f"{recipe.precision}: {pluralize(plan.steps, 'step')} of {recipe.train.batch_size} {unit}, "
        f"from {pluralize(len(plan.data['train']), 'row')}."
    )


def data_warnings(plan: Plan) -> Iterator[str]:
    for name, part in (*plan.algorithm.extra_data.items(), *plan.data.items()):
        yield from _row_warnings(data_key(name), part)
    yield from plan.splits.warnings(plan.data)
    if {"eval", "test"} <= plan.data.keys() and (
        both := plan.data["test"].count_overlap(plan.data["eval"])
    ):
        yield f"data.test: {both} prompts are also in data.eval, so it is no independent test."


def _row_warnings(key: str, part: Dataset[Any]) -> Iterator[str]:
    forms = {"dropped": "dropped {} as {}", "truncated": "cut {} {}", "noted": "{} {}"}
    for kind, form in forms.items():
        for reason, entry in part.events(kind).items():
            rows = pluralize(entry["rows"], "row")
            rows = f"each of {rows}" if kind == "noted" and entry["rows"] > 1 else rows
            yield f"{key}: {form.format(rows, reason)}. First: {entry['first']}."


def disk_warnings(plan: Plan, needed: int) -> Iterator[str]:
    if plan.target:
        return
    output = Path(plan.recipe.output).expanduser().resolve()
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    if needed > free:
        yield (
            f"Checkpoints will take up to {format_gib(needed)}, but the disk has "
            f"{format_gib(free)} free. Lower train.keep_checkpoints, or choose another output."
        )


def settings_warnings(plan: Plan) -> Iterator[str]:
    yield from plan.algorithm.warnings()
    if not plan.model.tokens.stop_ids:
        yield "The model has no end-of-sequence token, so it can never stop by itself."
    size, rows = plan.recipe.train.batch_size, len(plan.data["train"])
    if plan.recipe.train.steps and size > _MANY_REPEATS * rows:
        yield (
            f"train.batch_size: it counts rows, and the data has {rows:,}, so every step repeats "
            f"each row {size // rows:,} times. Lower it."
        )
    yield from frozen_warnings(plan.model, plan.recipe)
    yield from _numerics_warnings(plan)
    yield from _ineffective_settings(plan)


def layout_warnings(planner: MemoryPlanner) -> Iterator[str]:
    """Yield those that depend on the layout that was chosen."""
    engine, servers, parallel = planner.recipe.engine, planner.servers, planner.parallel
    if engine.lag and (not servers or servers.spec.sleeps):
        why = "servers that sleep cannot" if servers else "the local engine cannot"
        yield f"engine.lag: {why} sample during training, so rollouts are older but no faster."
    if parallel.changed("frozen_shards") and not any(planner.frozen.values()):
        yield (
            "parallel.frozen_shards acts only on reward models and local teachers, so it has no "
            "effect here."
        )
    if planner.on_gpus and (limit := planner.machine.limit) > (
        size := planner.machine.device_bytes
    ):
        yield (
            f"train.max_memory: the run is laid out for {format_gib(limit)}, but the GPU has "
            f"{format_gib(size)}. If it runs out of memory, remove the setting."
        )
    if not (servers and planner.on_gpus):
        return
    if engine.starts_servers and (idle := parallel.processes - planner.per_node):
        yield (
            f"engine: servers are started only on the first node, so the other nodes' {idle} GPUs "
            "wait while they sample. To use more, start servers yourself and list them in "
            "engine.url."
        )
    if engine.url and servers.spec.sleeps:
        yield (
            "engine.url: the memory plan leaves out servers that you start. If they share "
            "training's GPUs, lower train.max_memory by what they keep there."
        )


def _numerics_warnings(plan: Plan) -> Iterator[str]:
    recipe = plan.recipe
    rounds_to_nearest = recipe.precision == "bf16-pure" and recipe.optimizer.rounding == "nearest"
    if rounds_to_nearest and plan.schedule.peak < _SMALLEST_BF16_STEP:
        yield (
            f"precision: without master weights, most updates at rate {plan.schedule.peak:g} round "
            "away. Use precision=bf16 or optimizer.rounding=stochastic, unless that is the point."
        )
    if recipe.model.lora and recipe.model.config:
        yield "model.config: PEFT does not store it, so pass it again when you load the base."
    if (warmup := plan.schedule.warmup) > (updates := plan.schedule.updates):
        yield (
            f"optimizer.warmup_steps: it is {warmup}, but the run has only "
            f"{pluralize(updates, 'update')}, so the rate reaches just "
            f"{100 * updates / warmup:.3g}% of its peak. Lower it."
        )
    if recipe.eval.best and (plan.eval_every or plan.steps) >= plan.steps:
        yield "eval.best: only the last step is evaluated, so it is the best. Set eval.every."


def _ineffective_settings(plan: Plan) -> Iterator[str]:
    """These are not errors, so that one recipe serves every device and every arm of a study."""
    recipe = plan.recipe
    alone, sharded = recipe.parallel.processes == 1, recipe.parallel.shard_degree(plan.per_node) > 1
    conditions = [
        (recipe.device == "cuda", "on CUDA", "train", ["tf32"]),
        (not alone, "with several processes", "parallel", _FOR_SEVERAL),
        (alone or sharded, "on shards", "parallel", ["reduce_dtype", "cpu_offload"]),
        (recipe.device == "cuda", "on CUDA", "parallel", _FOR_CUDA),
        (recipe.optimizer.weight_decay > 0, "with weight decay", "optimizer", ["no_decay"]),
        (recipe.sampling.temperature > 0, "above temperature 0", "sampling", ["top_p", "top_k"]),
    ]
    for holds, condition, section, names in conditions:
        for name in () if holds else attrgetter(section)(recipe).changed(*names):
            yield f"{section}.{name} acts only {condition}, so it has no effect here."
    for name, condition in recipe.method.ineffective():
        yield f"method.{name} acts only {condition}, so it has no effect here."
