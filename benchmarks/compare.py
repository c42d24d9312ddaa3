"""Burnish and TRL in turn on the same work, on the CPU: python -m benchmarks.compare --help"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import corridor
from benchmarks.arithmetic import peak_flops, step_flops
from benchmarks.measurement import Measurement, same_work
from benchmarks.random_models import write_if_missing
from benchmarks.runs import recorded_trl, run_burnish, run_trl, search_trl
from benchmarks.workloads import MODEL, WORKLOADS, Workload
from burnish.models import choose_hardware

# They hold torch, oneDNN and MKL to the instructions of a processor without native bf16.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
LOCKSTEP = "Burnish, with `engine.lockstep: true`"


def measure(
    workload: Workload, options: argparse.Namespace
) -> tuple[Measurement, dict[str, Measurement]]:
    """Return Burnish's measurement, and its peers' by name. The first peer is the main one."""
    precision = choose_hardware("cpu").precision
    write_if_missing(workload.model, tokenizer_of=MODEL)
    if workload.environment:
        corridor.teach_if_missing(MODEL)
    best, with_fp32_weights = (search_trl if options.search else recorded_trl)(workload)
    # Burnish runs on both sides of its peer, so that a machine whose speed drifts favours neither.
    before = run_burnish(workload, precision)
    if other := options.against:
        peers = {f"Burnish in {other}": run_burnish(workload, precision, checkout=other)}
    else:
        peers = {f"TRL ({best})": run_trl(workload, best)}
    ours = _pooled(before, run_burnish(workload, precision))
    if workload.environment:
        peers[LOCKSTEP] = run_burnish(workload, precision, "engine.lockstep=true")
    if not (options.against or options.stock):
        peers["TRL, with a tuned allocator"] = run_trl(workload, best, allocator=True)
        if with_fp32_weights != best:
            peers[f"TRL ({with_fp32_weights})"] = run_trl(workload, with_fp32_weights)
    return ours, peers


def _pooled(first: Measurement, second: Measurement) -> Measurement:
    seconds, tokens = first.seconds + second.seconds[1:], first.tokens + second.tokens[1:]
    return Measurement(seconds, tokens, max(first.peak_bytes, second.peak_bytes))


def compare(workload: Workload, peak: float, options: argparse.Namespace) -> bool:
    """Print the figures, and return whether both sides did the same work."""
    ours, peers = measure(workload, options)
    print(f"\n{workload.name}\n")
    print(
        "| System | Step, s | Range, s | Burnish's speedup | Tokens in a step | Peak memory, GB "
        "| Utilization |\n" + "|---" * 7 + "|"
    )
    for name, run in {"Burnish": ours, **peers}.items():
        share = step_flops(workload, run.step_tokens) / run.step_seconds / peak
        utilization = "" if workload.environment else f"{share:.0%}"  # Its steps also wait.
        speedup = "" if run is ours else f"{run.step_seconds / ours.step_seconds:.2f}x"
        print(
            f"| {name} | {run.step_seconds:.2f} | {run.spread} | {speedup} | {run.step_tokens:.0f} "
            f"| {run.peak_bytes / 1e9:.2f} | {utilization} |",
            flush=True,
        )
    return same_work(ours, next(iter(peers.values())))


def compare_all(options: argparse.Namespace) -> bool:
    hardware, peak = choose_hardware("cpu"), peak_flops()
    machine = "{name}, {threads} threads, {kernels}".format(**hardware.describe())
    simulated = ", SIMULATED: held to AVX2" if AVX2.items() <= os.environ.items() else ""
    print(
        f"\n{machine}, {hardware.precision}, peak {peak / 1e9:.0f} GFLOP/s{simulated}", flush=True
    )
    workloads = (WORKLOADS[name] for name in options.workloads or WORKLOADS)
    fair = [compare(replace(w, steps=options.steps or w.steps), peak, options) for w in workloads]
    if not all(fair):
        print("The tokens differ by more than 5%, so the comparison does not hold.")
    return all(fair)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare")
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(WORKLOADS)}")
    add(
        "--processor",
        choices=["native", "avx2"],
        help="this processor as it is, or held to AVX2; by default both, if it has native bf16",
    )
    add("--steps", type=int, help="the number of timed steps in each run")
    add("--stock", action="store_true", help="skip TRL's tuned allocator and fp32 weights")
    add("--search", action="store_true", help="search for TRL's best settings on this machine")
    add("--against", type=Path, metavar="CHECKOUT", help="compare with that Burnish, not with TRL")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}. Choose from: {', '.join(WORKLOADS)}.")
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1.")
    if options.against and not (options.against / "src" / "burnish").is_dir():
        parser.error(f"{options.against} is no checkout of Burnish.")
    return options


def main() -> None:
    options, fair = parse_options(), True
    if options.processor != "avx2":
        fair &= compare_all(options)
    has_bf16 = choose_hardware("cpu").precision == "bf16"
    if options.processor == "avx2" or (has_bf16 and not options.processor):
        # The libraries read their variables as they load, so this takes a new process.
        command = [sys.executable, "-m", "benchmarks.compare", *sys.argv[1:], "--processor=native"]
        fair &= subprocess.run(command, env=os.environ | AVX2).returncode == 0
    sys.exit(not fair)


if __name__ == "__main__":
    main()
