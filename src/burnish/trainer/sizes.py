"""Choose the micro-batch size and the ways of saving memory that are left to `auto`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from burnish.config.schema import TrainConfig
from burnish.models import Hardware
from burnish.models.hardware import host_memory_bytes
from burnish.models.memory import MemoryEstimate, Workload, peak_bytes
from burnish.utils.console import format_gib
from burnish.utils.errors import InputError

MICRO_BATCH = "train.micro_batch_tokens"
CHECKPOINTING = "train.gradient_checkpointing"
TILING = "train.tiled_feed_forward"
OFFLOADING = "train.offload_activations"
SAVINGS = {
    TILING: "feed-forward blocks run in tiles",
    CHECKPOINTING: "layers are recomputed in the backward pass",
    OFFLOADING: "the layers' inputs wait in CPU memory",
}
# Tiling repeats part of the forward pass, and checkpointing all of it. Together they repeat that
# part twice, whereas offloading's copies overlap with the computation.
_BY_COST = (
    (),
    (TILING,),
    (CHECKPOINTING,),
    (CHECKPOINTING, OFFLOADING),
    (CHECKPOINTING, TILING),
    (CHECKPOINTING, TILING, OFFLOADING),
)

USABLE_MEMORY = 0.9
"""Automatic choices leave the rest of the limit for the error of the prediction."""
_MAX_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
# On a CPU, matrix products reach their peak at a few hundred rows, and more only costs memory.
_CPU_ACTIVATION_BYTES, EFFICIENT_TOKENS = 6 * 10**8, 512
# An H100's products fill it with this many rows, and each expert's with the second number.
_GPU_ROWS, _GPU_EXPERT_ROWS = 4096, 512
# It computes about 500 TFLOP/s, and a host takes about 2.5 ms to launch a layer's two passes.
_GPU_FLOPS_PER_LAUNCHED_LAYER = 500e12 * 2.5e-3


@dataclass(frozen=True)
class MemoryPlan:
    sizes: dict[str, Any]
    """The settings, by their keys, with no auto left."""
    parts: dict[str, int]
    limit: int
    host: dict[str, int]
    """What a node keeps in CPU memory beside its GPUs."""
    host_limit: float
    engine: dict[str, int] = field(default_factory=dict)
    """What each GPU of an inference server holds."""
    serving_peak: int = 0
    """What a training GPU holds while servers are awake, with any that shares it."""
    engine_shortage: int = 0
    """What a server needs on each GPU, if that is more than it is given."""

    @cached_property
    def peak(self) -> int:
        awake = self.parts.get("engine", 0) if self.serving_peak else 0
        return max(peak_bytes(self.parts) - awake, self.serving_peak)

    @property
    def fits_host(self) -> bool:
        return sum(self.host.values()) <= self.host_limit

    @property
    def host_shortage(self) -> str:
        needed, room = format_gib(sum(self.host.values())), format_gib(int(self.host_limit))
        uses = ", and ".join(name for name, size in self.host.items() if size).capitalize()
        return f"{uses} need {needed} of CPU memory, but a node can spare {room}."

    @property
    def shortages(self) -> tuple[bool, bool, bool]:
        return not self.fits_host, self.engine_shortage > 0, self.peak > self.limit

    @property
    def fits(self) -> bool:
        return not any(self.shortages)

    @property
    def has_room(self) -> bool:
        """Whether it leaves room for the error of the prediction."""
        return self.fits and self.peak <= USABLE_MEMORY * self.limit

    @property
    def overuse(self) -> float:
        """A measure of how far it is from having room, in fractions of each kind of memory."""
        host = max(0, sum(self.host.values()) / self.host_limit - 1)
        return host + max(USABLE_MEMORY, self.peak / self.limit) + self.engine_shortage / self.limit


def memory_limit(hardware: Hardware, per_node: int) -> int:
    """Return what one process may use. The processes of a node share its CPU's memory."""
    return hardware.memory_bytes // (per_node if hardware.device.type == "cpu" else 1)


def host_limit() -> float:
    """Without a GPU here, a plan that offloads is for a machine of which nothing is known."""
    return USABLE_MEMORY * host_memory_bytes() if torch.cuda.is_available() else math.inf


def first_that_fits(plans: Iterable[MemoryPlan]) -> MemoryPlan:
    """Return the first that leaves room for error, or else the smallest."""
    tried = []
    for plan in plans:
        if plan.has_room:
            return plan
        tried.append(plan)
    return smallest(tried)


def smallest(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """If none fits, a little more memory does not matter, and earlier plans are faster."""
    least = min(plans, key=lambda plan: (not plan.fits, plan.shortages[:2], plan.overuse))
    most = least.overuse * (1 if least.fits else 1.01)
    return next(p for p in plans if p.shortages == least.shortages and p.overuse <= most)


def asked_in(train: TrainConfig) -> dict[str, Any]:
    return {key: getattr(train, key.removeprefix("train.")) for key in (MICRO_BATCH, *SAVINGS)}


def as_fields(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sizes as keyword arguments of `TrainerConfig`."""
    return {key.removeprefix("train."): sizes[key] for key in (MICRO_BATCH, *SAVINGS)}


def workload(
    sizes: Mapping[str, Any], tokens: int, longest: int, slots: int = 0, cached: int = 0
) -> Workload:
    return Workload(
        tokens, longest, sizes[CHECKPOINTING], slots, cached, sizes[TILING], sizes[OFFLOADING]
    )


def size_choices(
    estimate: MemoryEstimate, asked: Mapping[str, Any], at_least: int = 1
) -> Iterator[dict[str, Any]]:
    """Yield the values that settings which may be "auto" allow, from fastest to smallest."""
    levels = _allowed_savings(estimate, asked)
    on_gpu = estimate.hardware.device.type == "cuda"
    for level in levels:
        budgets = [asked[MICRO_BATCH]]
        if asked[MICRO_BATCH] == "auto":
            fastest = _gpu_tokens(estimate) if on_gpu else _cpu_tokens(estimate, level)
            # Tiny micro-batches are slower than recomputing.
            fewest = fastest // 4 if on_gpu else EFFICIENT_TOKENS
            last = EFFICIENT_TOKENS if on_gpu else 1  # Fewer free next to nothing on a GPU.
            budgets = halving(max(fastest, at_least), last if level is levels[-1] else fewest)
        yield from ({MICRO_BATCH: budget, **level} for budget in budgets)


def halving(start: int, fewest: int) -> list[int]:
    return [start >> n for n in range(start.bit_length()) if n == 0 or start >> n >= fewest]


def _allowed_savings(estimate: MemoryEstimate, asked: Mapping[str, Any]) -> list[dict[str, bool]]:
    wanted, obstacles = {key: asked[key] for key in SAVINGS}, {}
    if (device := estimate.hardware.device.type) != "cuda":
        obstacles[OFFLOADING] = f"the {device} has no memory apart from the host's"
    if not estimate.shape.tileable:
        obstacles[TILING] = "this model has no feed-forward blocks that read only their own tokens"
    for key, obstacle in obstacles.items():
        if wanted[key] is True:
            raise InputError(f"{key}: {obstacle}. Remove it.")
        wanted[key] = False
    levels = ({key: key in used for key in SAVINGS} for used in _BY_COST)
    return [level for level in levels if all(wanted[k] in ("auto", level[k]) for k in SAVINGS)]


def _cpu_tokens(estimate: MemoryEstimate, savings: Mapping[str, bool]) -> int:
    most = _MAX_TOKENS[device := estimate.hardware.device.type]
    # Experts are read, or dequantized, once for each micro-batch, so those should be few.
    if device != "cpu" or estimate.shape.experts:
        return most
    cheap = _CPU_ACTIVATION_BYTES // estimate.token_bytes(workload(savings, 1, 1))
    return min(most, max(cheap, EFFICIENT_TOKENS))


def _gpu_tokens(estimate: MemoryEstimate) -> int:
    """Return the smallest power of two past which a larger micro-batch would only take memory."""
    shape, parallel = estimate.shape, estimate.sharding.settings
    if parallel.shards_params or parallel.zero_stage > 1:  # Each micro-batch sends the whole model.
        return _MAX_TOKENS["cuda"]
    # Adding up all weights' gradients, or decoding the weights, costs the same for any size.
    rows = _GPU_ROWS * (2 if not shape.adapter or estimate.quantization != "none" else 1)
    active = shape.linear + shape.head * shape.width
    if shape.experts:
        routed = 3 * shape.inner * shape.width * shape.layers
        active, rows = active + routed, max(rows, _GPU_EXPERT_ROWS * shape.experts // routed)
    layer_flops = (4 if shape.adapter else 6) * active / shape.layers
    tokens = max(rows, _GPU_FLOPS_PER_LAUNCHED_LAYER / layer_flops)
    return min(_MAX_TOKENS["cuda"], 1 << math.ceil(math.log2(tokens)))
