"""The hardware that a plan is for: its memory, and its nominal speeds. Nothing is timed."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import psutil
import torch

from burnish.runs.plan.plan import Plan
from burnish.runs.plan.target import NETWORK_GBIT_S, USUAL_GPU, USUAL_GPUS, Gpu, find_gpu
from burnish.trainer.sizes import USABLE_MEMORY, host_limit, memory_limit

# The fractions of a GPU's nominal arithmetic and bandwidths that training is assumed to reach.
_GPU_ARITHMETIC, _GPU_BANDWIDTH = 0.4, 0.6
# Whole steps get this much from one core, by its instructions. The first was fitted on Zen 5.
_CORE_FLOPS = {"half": 200e9, "AVX512": 80e9, "other": 45e9}
_CORE_BYTES, _MOST_CPU_BYTES, _BETWEEN_CPU_RANKS = 15e9, 80e9, 2e9
_SAME_GPU = 1.05  # Cards of one model differ by less than this in the memory that they report.


def network_rate(gbit_s: float = NETWORK_GBIT_S) -> float:
    return _GPU_BANDWIDTH * gbit_s * 1e9 / 8


class Rates(NamedTuple):
    """What one process does in a second, and the seconds that a layer takes at least."""

    flops: float
    memory: float
    link: float
    """The bytes that it sends within its node."""
    network: float = math.inf
    host_link: float = math.inf
    """The bytes that it copies to or from CPU memory."""
    host_memory: float = _MOST_CPU_BYTES
    layer_training: float = 0.0
    layer_decoding: float = 0.0

    @classmethod
    def of(cls, plan: Plan, gpu: Gpu) -> Self:
        hardware, is_half = plan.hardware, plan.hardware.dtype.itemsize == 2
        if hardware.device.type == "cpu":
            kind = torch.backends.cpu.get_cpu_capability()
            kind = "half" if is_half and not hardware.matmul.widen else kind
            cores = torch.get_num_threads()
            if plan.per_node > 1:  # A rank has only its part of the threads, and a plan has all.
                cores = psutil.cpu_count(logical=False) or 1
            flops = cores * _CORE_FLOPS.get(kind, _CORE_FLOPS["other"]) / plan.per_node
            memory = min(cores * _CORE_BYTES, _MOST_CPU_BYTES) / plan.per_node
            return cls(flops, memory, _BETWEEN_CPU_RANKS, _BETWEEN_CPU_RANKS, host_memory=memory)
        peak = gpu.half_tflops / 2 if plan.recipe.train.tf32 and gpu.has_bf16 else gpu.fp32_tflops
        if is_half:
            is_emulated = hardware.dtype == torch.bfloat16 and not gpu.has_bf16
            peak = gpu.fp32_tflops if is_emulated else gpu.half_tflops
        network = network_rate(plan.target.network_gbit_s) if plan.target else network_rate()
        nominal = gpu.memory_gb_s, gpu.link_gb_s, gpu.pcie_gb_s
        memory, link, pcie = (_GPU_BANDWIDTH * rate * 1e9 for rate in nominal)
        flops, host = _GPU_ARITHMETIC * peak * 1e12, _MOST_CPU_BYTES / plan.per_node
        return cls(flops, memory, link, network, pcie, host, 2.5e-3, 1e-4)


@dataclass(frozen=True)
class Machine:
    rates: Rates
    is_known: bool
    """Whether the rates are this device's. If not, choices are made as for the usual GPU."""
    device_bytes: int
    """The whole of a process's device, of which a server takes a fraction."""
    limit: int
    """What a process may use of it."""
    host_limit: float
    """What a node's processes may fill of its CPU memory."""
    gpus: int
    """The GPUs of the first node, which is where servers start."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        hardware, target, cap = plan.hardware, plan.target, plan.recipe.train.max_memory
        has_gpu = hardware.device.type == "cuda" and torch.cuda.is_available()
        if target:
            gpu, size, gpus = target.gpu, target.memory_bytes, min(target.gpus, USUAL_GPUS)
            limit, host = min(size, cap or size), USABLE_MEMORY * target.host_bytes
            return cls(Rates.of(plan, gpu), True, size, int(limit), host, gpus)
        found = find_gpu(torch.cuda.get_device_name(hardware.device)) if has_gpu else None
        is_elsewhere = hardware.device.type == "cuda" and not has_gpu
        size = int(cap) if cap and is_elsewhere else memory_limit(hardware, plan.per_node)
        if found and 1 <= size / found.memory_bytes < _SAME_GPU:
            size = found.memory_bytes  # So that a plan for this GPU makes the same choices.
        return cls(
            rates=Rates.of(plan, found or USUAL_GPU),
            is_known=bool(found) or hardware.device.type == "cpu",
            device_bytes=size,
            limit=int(cap or size),
            host_limit=host_limit(),
            gpus=torch.cuda.device_count() if has_gpu else plan.per_node,
        )
