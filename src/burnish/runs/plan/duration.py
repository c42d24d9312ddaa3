"""Estimate a run's time from its arithmetic and the hardware's figures, never from timing.

docs/performance.md says how far off it is.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from burnish.config.data import Split
from burnish.models.memory import MemoryEstimate
from burnish.models.shape import ModelShape, measure_shape
from burnish.runs.plan.memory import SLOTS, MemoryPlanner
from burnish.runs.plan.plan import Plan
from burnish.runs.plan.target import find_gpu
from burnish.trainer.sizes import CHECKPOINTING, MICRO_BATCH, TILING, MemoryPlan

# The fractions of a GPU's nominal arithmetic and bandwidths that training is assumed to reach.
_GPU_ARITHMETIC, _GPU_BANDWIDTH = 0.4, 0.6
_BETWEEN_NODES = 50e9
# Whole steps get this much from one core, by its instructions. The first was fitted on Zen 5.
_CORE_FLOPS = {"half": 200e9, "AVX512": 80e9, "other": 45e9}
_CORE_BYTES, _MOST_CPU_BYTES, _BETWEEN_CPU_RANKS = 15e9, 80e9, 2e9
_LORA_PASSES = 2 * 7 / 6  # It needs no gradients of the base, and adds a sixth to each product.
_UPDATE_BYTES = 40  # Zeroing, clipping and AdamW read or write this many for each weight.


class Rates(NamedTuple):
    """What one process does in a second, and the seconds that a layer takes at least."""

    flops: float
    memory: float
    link: float
    layer_training: float = 0.0
    layer_decoding: float = 0.0

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """Return None for a device of which too little is known."""
        hardware, processes = plan.hardware, plan.recipe.parallel.processes
        is_half = hardware.dtype.itemsize == 2
        if hardware.device.type == "cpu":
            kind = torch.backends.cpu.get_cpu_capability()
            kind = "half" if is_half and not hardware.matmul.widen else kind
            cores = torch.get_num_threads()
            flops = cores * _CORE_FLOPS.get(kind, _CORE_FLOPS["other"])
            memory = min(cores * _CORE_BYTES, _MOST_CPU_BYTES)
            return cls(flops / plan.per_node, memory / plan.per_node, _BETWEEN_CPU_RANKS)
        gpu = plan.target.gpu if plan.target else None
        if not gpu and hardware.device.type == "cuda" and torch.cuda.is_available():
            gpu = find_gpu(torch.cuda.get_device_name(hardware.device))
        if not gpu:
            return None
        peak = gpu.half_tflops / 2 if plan.recipe.train.tf32 and gpu.has_bf16 else gpu.fp32_tflops
        if is_half:
            is_emulated = hardware.dtype == torch.bfloat16 and not gpu.has_bf16
            peak = gpu.fp32_tflops if is_emulated else gpu.half_tflops
        link = min(gpu.link_gb_s * 1e9, _BETWEEN_NODES if processes > plan.per_node else math.inf)
        memory = _GPU_BANDWIDTH * gpu.memory_gb_s * 1e9
        return cls(_GPU_ARITHMETIC * peak * 1e12, memory, _GPU_BANDWIDTH * link, 2.5e-3, 1e-4)


class _Tokens(NamedTuple):
    """What a pass computes: tokens, those that the head predicts, and pairs that attend."""

    inputs: float
    targets: float
    pairs: float

    def flops(self, shape: ModelShape) -> float:
        attending = max(0, shape.layers - shape.recurrent.layers)
        products = self.inputs * (shape.linear + _routed(shape))
        head = self.targets * shape.head * shape.width
        return 2 * (products + head) + 4 * self.pairs * attending * shape.query_width


@dataclass(frozen=True)
class _Estimator:
    planner: MemoryPlanner
    memory: MemoryPlan
    rates: Rates

    @property
    def plan(self) -> Plan:
        return self.planner.plan

    def step(self) -> float:
        plan, algorithm = self.plan, self.plan.algorithm
        size, epoch = plan.recipe.train.batch_size, len(plan.data["train"])
        rows = size if plan.recipe.train.steps else epoch / math.ceil(epoch / size)
        method = algorithm.rollouts.method if algorithm.rollouts else None
        updates, epochs = (method.updates, method.epochs) if method else (1, 1)
        group = method.group_size if method else 0
        tokens, policy = self._tokens("train", rows, group), self.planner.policy
        trained = [policy, *self.planner.others.values()]
        learning = epochs * sum(self._learn(model, tokens, updates) for model in trained)
        learning = max(learning, self.planner.traffic_bytes(self.memory) / self.rates.link)
        # A reference, a critic, a teacher and the policy before its updates each score the batch.
        own = algorithm.keeps_reference + getattr(algorithm, "uses_reference", False)
        scorers = [policy.shape] * (own + (updates * epochs > 1))
        scorers += [model.shape for model in self.planner.others.values()]
        scorers += map(measure_shape, algorithm.frozen_models.values())
        scoring = sum(self._seconds(tokens.flops(shape)) for shape in scorers)
        return self._sample("train", rows, group) + scoring + learning

    def evaluation(self, split: Split) -> float:
        if not (rows := len(self.plan.data.get(split, ()))):
            return 0.0
        if self.plan.algorithm.rollouts:
            return self._sample(split, rows, self.plan.recipe.eval.samples)
        return self._seconds(self._tokens(split, rows, 0).flops(self.planner.policy.shape))

    def _seconds(self, flops: float) -> float:
        return flops / self.rates.flops / self.plan.recipe.parallel.processes

    def _tokens(self, split: Split, rows: float, responses: int) -> _Tokens:
        """Count so many average rows, each with so many responses that reach their limit."""
        facts, rollouts = self.plan.data[split].facts, self.plan.algorithm.rollouts
        given = float(facts["tokens"].mean()) + (rollouts.added_to_prompts if rollouts else 0)
        pairs = float((facts["tokens"] * (facts["longest"] / 2)).mean())
        length = rollouts.response_limit if rollouts else 0
        new, targets = responses * length, float(facts["trained"].mean())
        pairs += new * (given + length / 2)
        return _Tokens(rows * (given + new), rows * (targets + new), rows * pairs)

    def _learn(self, model: MemoryEstimate, tokens: _Tokens, updates: int) -> float:
        shape, sizes = model.shape, self.memory.sizes
        passes = _LORA_PASSES if shape.adapter else 3
        passes += sizes[CHECKPOINTING] + 2 / 3 * sizes[TILING]
        local = tokens.inputs / updates / self.plan.recipe.parallel.processes
        launching = updates * math.ceil(local / sizes[MICRO_BATCH]) * shape.layers
        computing = self._seconds(passes * tokens.flops(shape))
        updating = updates * _UPDATE_BYTES * shape.trainable / model.sharding.shard_degree
        return max(computing, launching * self.rates.layer_training) + updating / self.rates.memory

    def _sample(self, split: Split, prompts: float, responses: int) -> float:
        """A decoding step waits for its arithmetic, or for reading the weights and the cache."""
        if not (rollouts := self.plan.algorithm.rollouts):
            return 0.0
        model, engine, rates = self.planner.policy, self.plan.recipe.engine, self.rates
        shape, length = model.shape, rollouts.response_limit
        copies = max(engine.replica_count, len(engine.url))
        copies = copies if engine.is_server else self.plan.recipe.parallel.processes
        local = math.ceil(prompts * responses / copies)
        rows = min(local, self.memory.sizes[SLOTS])
        prompt = self._tokens(split, 1, 0)
        context = prompt.inputs + length / 2
        unread = max(0, shape.experts - rows * _routed(shape)) / shape.parameters
        cached = int(rows * (prompt.inputs / responses + length / 2))
        read = model.weights * (1 - unread) + model.cache_bytes(cached, rows)
        flops = _Tokens(rows, rows, rows * context).flops(shape)
        one = max(flops / rates.flops, read / rates.memory)
        one = max(one / engine.gpus_per_replica, shape.layers * rates.layer_decoding)
        prefill = prompts * prompt.flops(shape) / rates.flops / copies / engine.gpus_per_replica
        return prefill + local / rows * length * one


def estimate_seconds(planner: MemoryPlanner, memory: MemoryPlan) -> tuple[float, float] | None:
    """Return the seconds of a step, and of all steps with their held-out evaluations."""
    plan = planner.plan
    if not (rates := Rates.of(plan)):
        return None
    estimator = _Estimator(planner, memory, rates)
    step = estimator.step()
    evaluations = 1 + math.ceil(plan.steps / (plan.eval_every or plan.steps))
    held_out = evaluations * estimator.evaluation("eval") + estimator.evaluation("test")
    return step, plan.steps * step + held_out


def _routed(shape: ModelShape) -> int:
    """Return the experts' weights that one token passes through."""
    return min(shape.experts, 3 * shape.inner * shape.width * shape.layers)
