"""All that a trainer is built from, and the sizes that it chooses for itself."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from burnish.config.fields import BaseConfig
from burnish.config.loader import validate
from burnish.config.model import ModelConfig
from burnish.config.parallel import ParallelConfig
from burnish.config.recipe import trainer_conflicts
from burnish.config.schema import OptimizerConfig, Precision, TrainConfig
from burnish.models import Hardware, ModelSpec, choose_hardware, open_loaded, open_model
from burnish.models.hf_config import context_length, working_length
from burnish.models.memory import MemoryEstimate
from burnish.models.shape import measure_shape
from burnish.models.sharding import ShardingPlan
from burnish.models.spec import locate_recorded
from burnish.models.tokenizer import PromptDefaults
from burnish.models.traffic import Passes, predict_traffic
from burnish.trainer.layouts import layout_choices
from burnish.trainer.optimizer import check_optimizer, state_bytes
from burnish.trainer.parallel.checks import check_layout
from burnish.trainer.sizes import (
    CHECKPOINTING,
    MICRO_BATCH,
    TILING,
    MemoryPlan,
    as_fields,
    asked_in,
    first_that_fits,
    host_limit,
    memory_limit,
    size_choices,
    workload,
)
from burnish.utils.console import format_gib
from burnish.utils.errors import InputError

MAX_SLOTS = {"cpu": 64, "mps": 64, "cuda": 512}
_RECIPE_KEYS = {
    "restarts": "a script cannot be resumed",
    "frozen_shards": "a trainer has no reward model or teacher",
    "timeout": "a script's is an argument of burnish.launch",
}
_SCHEDULE_KEYS = ("schedule", "min_lr_ratio", "warmup_steps", "warmup_ratio")


@dataclass(frozen=True)
class TrainerConfig:
    model: ModelSpec
    """The model that training starts from, which is also the reference."""
    hardware: Hardware
    optimizer: OptimizerConfig
    max_length: int
    """A longer sequence is refused."""
    longest: int
    """The longest sequence that is expected, which fixes length-dependent rotary positions."""
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    tiled_feed_forward: bool = False
    offload_activations: bool = False
    seed: int = 0
    parallel: ParallelConfig = field(default_factory=lambda: ParallelConfig().resolved())
    per_node: int = 1
    """The number of processes on each node."""
    checkpoint: Path | None = None
    """A checkpoint whose weights are loaded in place of the model's."""
    keep_reference: bool = False
    """Copy the reference's weights at the start, and not when they are first needed."""
    samples_locally: bool = False
    """The local engine will read this trainer's frozen weights, so they are not sharded."""

    def check_ids(self, tokens: Sequence[int], label: str) -> None:
        if (largest := max(tokens, default=0)) >= self.model.vocabulary:
            raise InputError(
                f"{label} has the token id {largest}, but the model knows only ids below "
                f"{self.model.vocabulary}. Use the trainer's tokenizer."
            )


class _Options(BaseConfig):
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Precision | Literal["auto"]


def resolve_hardware(device: str, precision: str) -> Hardware:
    options = validate(_Options, {"device": device, "precision": precision}, "Trainer")
    return choose_hardware(options.device, options.precision)


def resolve_config(
    spec: ModelSpec,
    hardware: Hardware,
    *,
    optimizer: Mapping[str, Any],
    parallel: ParallelConfig,
    per_node: int,
    train: Mapping[str, Any],
) -> TrainerConfig:
    """Check the arguments of `Trainer`, and choose what they leave automatic."""
    sizes = validate(TrainConfig, train, "Trainer")
    # sgd has no default learning rate, but here `optim_step` can give one.
    settings = validate(OptimizerConfig, {"lr": 0.0, **optimizer}, "optimizer")
    settings = settings.model_copy(update={} if "lr" in optimizer else {"lr": "auto"})
    if unused := settings.changed(*_SCHEDULE_KEYS):
        raise InputError(f"optimizer.{unused[0]}: pass each step's lr to optim_step instead.")
    if unused := parallel.changed(*_RECIPE_KEYS):
        raise InputError(f"parallel.{unused[0]} is for recipes, since {_RECIPE_KEYS[unused[0]]}.")
    for conflict in trainer_conflicts(spec.settings, settings, parallel, hardware.precision):
        raise InputError(f"{conflict}.")
    check_optimizer(settings, hardware)
    length = default_length(spec) if sizes.max_length == "auto" else sizes.max_length
    if length > (context := context_length(spec.config) or length):
        raise InputError(f"max_length: {length} is beyond the model's context of {context} tokens.")
    check_layout(parallel, spec, hardware)
    estimate = estimate_memory(spec, hardware, settings, parallel, per_node)
    # The script may yet ask for a local sampler.
    layouts = layout_choices(parallel, spec, hardware, settings, per_node, samples_locally=True)
    parallel, memory = _fastest_layout(estimate, [*layouts] or [parallel], sizes, length)
    return TrainerConfig(
        model=spec,
        hardware=hardware,
        optimizer=settings,
        max_length=length,
        longest=length,
        **as_fields(memory.sizes),
        seed=sizes.seed,
        parallel=parallel,
        per_node=per_node,
        keep_reference=spec.settings.lora is not None,  # It is tiny, and a later load is not.
    )


def estimate_memory(
    model: ModelSpec,
    hardware: Hardware,
    optimizer: OptimizerConfig,
    parallel: ParallelConfig,
    per_node: int,
    image_fraction: float = 0.0,
) -> MemoryEstimate:
    quantization = model.settings.quantization if model.settings.lora else "none"
    sharding = ShardingPlan(parallel.resolved(), per_node)
    shape = measure_shape(model)
    moments = state_bytes(optimizer, shape) / shape.trainable
    return MemoryEstimate(shape, hardware, quantization, image_fraction, sharding, moments)


def _fastest_layout(
    estimate: MemoryEstimate, layouts: Sequence[ParallelConfig], train: TrainConfig, length: int
) -> tuple[ParallelConfig, MemoryPlan]:
    """With no batch size to go by, take the least recomputation, and then the least traffic."""
    # Only a sampler with weights of its own lets the trainer's be offloaded.
    layouts = [
        layout for layout in layouts if layout.shards_params or "weights" not in layout.offloaded
    ] or layouts
    found = []
    for layout in map(ParallelConfig.resolved, layouts):
        model = replace(estimate, sharding=replace(estimate.sharding, settings=layout))
        memory = _fastest_sizes(model, train, length)
        tokens = memory.sizes[MICRO_BATCH]
        sent = predict_traffic(model, Passes(tokens, 1, updates=0)).total / tokens
        # Half of the device stays free between passes, where it can, for a sampler.
        is_crowded = memory.peak - memory.parts["activations"] > memory.limit / 2
        is_crowded &= not layout.shards_params and estimate.hardware.device.type == "cuda"
        recomputed = [memory.sizes[key] for key in (CHECKPOINTING, TILING)]
        rank = (0, layout.cpu_offload, is_crowded, recomputed, sent)
        found.append((rank if memory.has_room else (1, memory.overuse), layout, memory))
    _, layout, memory = min(found, key=itemgetter(0))
    if not memory.fits_host:
        raise InputError(f"{memory.host_shortage} Set offload_activations to auto.")
    if not memory.fits:
        raise InputError(
            f"Training needs about {format_gib(memory.peak)} of memory, but the device has "
            f'{format_gib(memory.limit)}. Try lora={{"rank": 16}}, and then quantization="nf4".'
        )
    return layout, memory


def _fastest_sizes(estimate: MemoryEstimate, train: TrainConfig, max_length: int) -> MemoryPlan:
    per_node = estimate.sharding.per_node
    limit, room = memory_limit(estimate.hardware, per_node), host_limit()

    def predict(sizes: dict[str, Any]) -> MemoryPlan:
        # A length that was asked for is expected, and a sequence is never split.
        whole = 0 if train.max_length == "auto" else max_length
        tokens = max(sizes[MICRO_BATCH], math.ceil(whole / estimate.sharding.settings.sequence))
        parts = estimate.parts(workload(sizes, tokens, min(tokens, max_length)))
        return MemoryPlan(sizes, parts, limit, {"activations": parts["host"] * per_node}, room)

    return first_that_fits(map(predict, size_choices(estimate, asked_in(train))))


def default_length(model: ModelSpec) -> int:
    """Past this length, length-dependent RoPE would change for short sequences too."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("longrope", "dynamic"):
        return rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return working_length(model.config)


def open_spec(model: Any, tokenizer: Any, settings: dict[str, Any]) -> ModelSpec:
    value_head = settings.pop("value_head", None)
    prompting = {k: settings.pop(k) for k in ("system_prompt", "template_args") if k in settings}
    if isinstance(model, str | PathLike):
        config = validate(ModelConfig, {**settings, "name": model, "tokenizer": tokenizer}, "model")
        stored = PromptDefaults.stored_in(locate_recorded(fspath(model), config.revision, None))
        spec = open_model(config, value_head=value_head, prompting=replace(stored, **prompting))
    else:
        options = {"value_head": value_head, "prompting": PromptDefaults(**prompting)}
        spec = open_loaded(model, tokenizer, settings, **options)
    spec = replace(spec.kept(), final_token=spec.adapter_stop)
    # A vision tower that sees no images would only be worn down by weight decay.
    return spec.for_images() if settings.get("freeze_vision") is False else spec.for_text()
