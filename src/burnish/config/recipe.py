"""The recipe, with the checks for settings that are valid alone but not beside each other."""

from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from burnish.config.data import PROMPT_COLUMNS, SPLITS
from burnish.config.engine import EngineConfig
from burnish.config.methods import Method
from burnish.config.model import ModelConfig
from burnish.config.parallel import ParallelConfig
from burnish.config.schema import EvalConfig, OptimizerConfig, Sections
from burnish.utils.errors import did_you_mean


class Recipe(Sections):
    """A validated recipe. Make one with `burnish.load_recipe`."""

    method: Method

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if conflict := next(_conflicts(self), None):
            raise ValueError(conflict)
        return self


def idle_sections(recipe: Recipe) -> tuple[str, ...]:
    """Return the sections that the recipe's method does not read."""
    if recipe.method.samples:
        return ()
    sampling = () if recipe.showcase.prompts else ["sampling"]
    return ("reward", "environment", "agent", "engine", *sampling)


def _conflicts(recipe: Recipe) -> Iterator[str]:
    method = recipe.method
    if recipe.environment and recipe.agent:
        yield "agent: an agent runs its own tools, so it takes no environment. Remove one of them"
    yield from method.conflicts(recipe)
    recipe = recipe.model_copy(update={"eval": _for_rows(recipe.eval)})
    yield from _sampling_conflicts(recipe) if method.samples else _unused_sampling(recipe)
    yield from trainer_conflicts(recipe.model, recipe.optimizer, recipe.parallel, recipe.precision)
    metrics = method.held_out_metrics
    if metrics and (best := recipe.eval.best) and not best.startswith(metrics):
        yield f"eval.best: this run has no metric {best}. {did_you_mean(best, metrics)}".rstrip(".")
    if recipe.data.changed("truncate") and method.row_kind != "text":
        yield f"data.truncate: only sft cuts rows; {method.name} drops overlong ones"
    needs_rows = recipe.eval.changed()
    if recipe.data.has("test"):
        needs_rows = [name for name in needs_rows if name not in ("samples", "temperature")]
    if needs_rows and not recipe.data.has("eval"):
        yield "the eval settings need held-out rows; set data.eval or data.eval_ratio"


def trainer_conflicts(
    model: ModelConfig, optimizer: OptimizerConfig, parallel: ParallelConfig, precision: str
) -> Iterator[str]:
    if parallel.shard == "auto" and not parallel.changed("group", "reduce_dtype", "cpu_offload"):
        parallel = parallel.model_copy(update={"shard": "none"})  # That may yet be chosen.
    shards_state = parallel.shards_params or (
        parallel.processes > 1 and parallel.shard == "optimizer"
    )
    if optimizer.name in ("adamw8bit", "muon") and (shards_state or parallel.zero_stage):
        yield (
            f"optimizer.name: {optimizer.name} needs each weight whole, so its state cannot be "
            "sharded. Use parallel.strategy=fsdp with parallel.shard=none, or use adamw, whose "
            "state optimizer.moment_dtype=bf16 halves"
        )
    if optimizer.rounding != "nearest" and precision != "bf16-pure":
        yield "optimizer.rounding needs precision: bf16-pure; the other modes keep fp32 weights"
    if model.quantization in ("nf4", "mxfp4") and not model.lora:
        yield "model.quantization: such weights are frozen, so add an adapter: model.lora.rank=16"


def offload_conflicts(parallel: ParallelConfig, engine: EngineConfig) -> Iterator[str]:
    parts, key = parallel.offloaded, "parallel.offload_while_sampling"
    if "weights" in parts and not (engine.is_server or parallel.shards_params):
        yield f"{key}: here the local engine samples from the trainer's own weights. Remove weights"
    if parts and (ahead := engine.samples_ahead) and engine.sleep is not True:
        yield f"{key}: with {ahead}, training goes on during sampling. Set engine.sleep=true"
    if parts and parallel.cpu_offload is True:
        yield f"{key}: with cpu_offload, the shards are always on the host. Remove one of them"
    if parallel.adam_offload and "optimizer" in parts:
        yield f"{key}: with adam_offload, the optimizer is always on the host. Remove one of them"


def _for_rows(settings: EvalConfig) -> EvalConfig:
    """Return the eval settings without those that tasks use, which need no held-out rows."""
    if not settings.tasks:
        return settings
    of_tasks = tuple(f"eval_{task.slug}_" for task in settings.tasks)
    best = None if (settings.best or "").startswith(of_tasks) else settings.best
    kept = {name: getattr(settings, name) for name in ("limit", "samples", "temperature")}
    return type(settings)().model_copy(update={**kept, "best": best})


def _unused_sampling(recipe: Recipe) -> Iterator[str]:
    unused = [*recipe.changed(*idle_sections(recipe))]
    unused += [f"data.{name}" for name in recipe.data.changed("prompt")]
    unused += [f"eval.{name}" for name in recipe.eval.changed("samples", "temperature")]
    unused += [f"parallel.{name}" for name in recipe.parallel.changed("offload_while_sampling")]
    yield from (f"{key}: {recipe.method.name} samples nothing. Remove it" for key in unused)


def _sampling_conflicts(recipe: Recipe) -> Iterator[str]:
    yield from offload_conflicts(recipe.parallel, recipe.engine)
    if recipe.agent and recipe.data.prompt:
        yield "data.prompt: an agent gets the row, and writes its own prompts. Remove it"
    if recipe.engine.changed("lockstep") and not recipe.multi_turn:
        yield "engine.lockstep: only an environment or an agent has turns. Remove it"
    limit, length = recipe.sampling.max_new_tokens, recipe.train.max_length
    if limit != "auto" and length != "auto" and limit >= length:
        yield (
            f"sampling.max_new_tokens ({limit}) leaves no room for a prompt in train.max_length "
            f"({length}); lower the first or raise the second"
        )
    for source in (source for split in SPLITS for source in recipe.data.sources(split)):
        for name in set(recipe.data.columns_of(source).changed()) - {*PROMPT_COLUMNS}:
            read = ", ".join(PROMPT_COLUMNS)
            yield f"data.columns.{name}: {recipe.method.name} reads only {read}"
