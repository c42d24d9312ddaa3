"""Run each system on the CPU in a process of its own, and find TRL's best settings."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.measurement import Measurement
from benchmarks.trl_settings import TrlSettings
from benchmarks.workloads import WORKLOADS, Workload
from burnish.models import choose_hardware

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
ROOT = Path(__file__).parents[1]
_DTYPES = ("fp32", "mixed", "bf16")
_SEARCH_FILE = ROOT / "build" / "trl-search.json"
# What `search_trl` found on two cores of a Zen 4 or 5.
_RECORDED = {
    "addition": TrlSettings("bf16", 4, "static"),
    "gsm8k": TrlSettings("bf16", 2, "dynamic"),
    "long": TrlSettings("bf16", 2, "dynamic"),
    "hybrid": TrlSettings("bf16", 2, "dynamic"),  # These three take `gsm8k`'s.
    "dense": TrlSettings("bf16", 2, "dynamic"),
    "tools": TrlSettings("bf16", 2, "dynamic"),
    "sft": TrlSettings("bf16", 1),
    "dpo": TrlSettings("bf16", 1),
}
_MICRO_BATCHES = {
    "addition": (8, 4, 16),
    "gsm8k": (4, 2, 8),
    "long": (1, 2),
    "hybrid": (4, 2, 8),
    "dense": (4, 2, 8),
    "tools": (2, 1, 4),
    "sft": (1, 2, 4),
    "dpo": (1, 2),
}


def run_burnish(
    workload: Workload, precision: str, *overrides: str, checkout: Path = ROOT
) -> Measurement:
    arguments = [workload.name, workload.steps + 1, precision, *overrides]
    return _run("run_burnish", arguments, {"PYTHONPATH": str(checkout.resolve() / "src")})


def run_trl(workload: Workload, settings: TrlSettings, allocator: bool = False) -> Measurement:
    arguments = [workload.name, workload.steps + 1, json.dumps(asdict(settings))]
    return _run("run_trl", arguments, ALLOCATOR if allocator else {})


def recorded_trl(workload: Workload) -> tuple[TrlSettings, TrlSettings]:
    """Return what `search_trl` once did. Where bf16 is only emulated, both are in fp32."""
    best = _RECORDED[workload.name]
    if choose_hardware("cpu").precision == "fp32":
        return replace(best, dtype="fp32"), replace(best, dtype="fp32")
    return best, replace(best, dtype="mixed")


def search_trl(workload: Workload) -> tuple[TrlSettings, TrlSettings]:
    """TRL's fastest settings, and its fastest with fp32 weights. One setting varies at a time."""
    sizes = _MICRO_BATCHES[workload.name]
    if workload.method != "grpo":
        trials = [TrlSettings(dtype, sizes[0]) for dtype in _DTYPES]
        dtype, fp32_dtype = _fastest(workload, trials).dtype, _fastest(workload, trials[:2]).dtype
        best = _fastest(workload, [TrlSettings(dtype, n) for n in sizes])
        return best, replace(best, dtype=fp32_dtype)
    # The dtype, and whether continuous batching pays, depend on the processor rather than on the
    # work, so the quickest workload decides them.
    quickest = WORKLOADS["addition"]
    trials = [TrlSettings(dtype, _MICRO_BATCHES[quickest.name][0], "dynamic") for dtype in _DTYPES]
    dtype, fp32_dtype = _fastest(quickest, trials).dtype, _fastest(quickest, trials[:2]).dtype
    best = _fastest(workload, [TrlSettings(dtype, n, "dynamic") for n in sizes])
    modes = ["dynamic", "static"]
    if workload.name == quickest.name or search_trl(quickest)[0].generation == "continuous":
        modes.append("continuous")
    best = _fastest(workload, [replace(best, generation=mode) for mode in modes])
    return best, replace(best, dtype=fp32_dtype)


def _fastest(workload: Workload, candidates: list[TrlSettings]) -> TrlSettings:
    return min(candidates, key=lambda settings: _trial_seconds(workload, settings))


def _trial_seconds(workload: Workload, settings: TrlSettings) -> float:
    """The search takes longer than the benchmark, so its trials are kept for this machine."""
    known = json.loads(_SEARCH_FILE.read_text()) if _SEARCH_FILE.exists() else {}
    machine = "{name} x {threads}, {kernels}".format(**choose_hardware("cpu").describe())
    key = f"{machine}, TRL {version('trl')}, {workload.name}: {settings}"
    if key not in known:
        # The rest take minutes, so their warmup step is timed. That of `tools` is not a full one.
        trial = replace(workload, steps=int(workload.name in ("addition", "tools")))
        try:
            seconds = run_trl(trial, settings).seconds
            known[key] = seconds[-1] if workload.environment else min(seconds)
        except subprocess.CalledProcessError:
            print(f"TRL failed with {settings}, so that setting is left out.")
            return float("inf")
        print(f"Tried {key}: {known[key]:.1f} s", file=sys.stderr)
        _SEARCH_FILE.parent.mkdir(exist_ok=True)
        _SEARCH_FILE.write_text(json.dumps(known, indent=2))
    return known[key]


def _run(module: str, arguments: list[object], extra: dict[str, str]) -> Measurement:
    stock = {name: value for name, value in os.environ.items() if name not in ALLOCATOR}
    finished = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)],
        env=stock | {"HF_HUB_DISABLE_TELEMETRY": "1"} | extra,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        print(finished.stderr[-2000:], file=sys.stderr)
    finished.check_returncode()
    return Measurement(**json.loads(finished.stdout.splitlines()[-1]))
