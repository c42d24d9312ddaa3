"""Each rank's traffic and peak memory against the plan: python -m benchmarks.sharding [CASE ...]

It trains random models of 400M weights on CPU processes, and needs Linux, 14 GB of memory and 7 GB
in the temporary folder. It fails if the plan is more than 15% off, or if rank 0 ever needs more
than 1.2 times the memory of the others.
"""

import os
import random
import re
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import burnish
from benchmarks.collectives import CollectiveCounter, received_bytes
from benchmarks.random_models import FOLDER, write_if_missing
from benchmarks.workloads import MODEL
from burnish.distributed.cluster import Cluster
from burnish.distributed.launch import current_cluster

# Each is a model, its layout, and other settings.
CASES = {
    "full-2": ("dense-400m", "processes: 2, shard: full"),
    "full-4": ("dense-400m", "processes: 4, shard: full"),
    "optimizer-2": ("dense-400m", "processes: 2, shard: optimizer"),
    "lora-hybrid-4": ("dense-400m", "processes: 4, shard: hybrid, group: 2", "model.lora.rank=16"),
    "experts-2": ("moe-400m", "processes: 2, shard: optimizer, expert: 2"),
    "experts-4": ("moe-400m", "processes: 4, shard: full, expert: 4"),
}
_LETTERS = "abcdefghijklmnopqrstuvwxyz    "
PHASES = "loading", "training", "saving"
_TOKENS, _MICRO_BATCHES, _TOLERANCE, _RANK_0_RATIO = 128, 2, 0.15, 1.2


@dataclass
class Readings:
    """What one rank has measured."""

    peaks: dict[str, int] = field(default_factory=dict)
    """Its largest resident size in each phase."""
    called: int = 0
    """The bytes that its collectives send in a step."""
    received: int = 0
    """The bytes that reached its sockets in a step."""


class _Meter:
    """Every rank has one."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._readings = cluster, Readings()
        self._counter = CollectiveCounter(cluster.place.per_node)

    def after(self, step: int) -> None:
        readings = self._readings
        if step == 0:
            self.end("loading")
            readings.received = -received_bytes()
            self._counter.__enter__()
        else:
            self._counter.__exit__(None, None, None)
            readings.called = self._counter.sent.total()
            readings.received += received_bytes()
            self.end("training")

    def end(self, phase: str) -> list[Readings]:
        (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        self._readings.peaks[phase] = 1024 * int(kib)
        return self._cluster.gather(self._readings)


class _Phases:
    def __init__(self, cluster: Cluster, meter: _Meter) -> None:
        self._cluster, self._meter = cluster, meter

    def on_step(self, event: Any) -> None:
        self._cluster.run(_Meter.after, self._meter, event.step)

    on_start = on_step


def measure(recipe: burnish.Recipe) -> list[Readings]:
    """Load, train for one step, and save a checkpoint and the model."""
    cluster = current_cluster()
    assert cluster is not None
    meter = cluster.create(_Meter, cluster)
    burnish.train(recipe, callbacks=[_Phases(cluster, meter)])
    return cluster.run(_Meter.end, meter, "saving")


def recipe_of(case: str, folder: Path) -> burnish.Recipe:
    model, layout, *settings = CASES[case]
    write_if_missing(str(FOLDER / model), MODEL)
    chance = random.Random(0)
    rows = [{"text": "".join(chance.choices(_LETTERS, k=4 * _TOKENS))} for _ in range(32)]
    train = {"steps": 1, "max_length": _TOKENS, "micro_batch_tokens": _TOKENS}
    recipe = burnish.load_recipe(
        {
            "model": {"name": str(FOLDER / model)},
            "method": {"name": "sft"},
            "data": {"train": rows},
            "train": train,
            "device": "cpu",
            "precision": "bf16",
            "output": str(folder / "run"),
        },
        [f"parallel={{{layout}}}", *settings],
    )
    size = _MICRO_BATCHES * recipe.parallel.processes
    return burnish.load_recipe(recipe, [f"train.batch_size={size}"])


def compare(case: str) -> bool:
    """Print the case's row, and say whether it is within the limits."""
    with TemporaryDirectory() as folder:
        recipe = recipe_of(case, Path(folder))
        plan = burnish.plan(recipe)
        ranks = burnish.launch(partial(measure, recipe), recipe.parallel.processes, device="cpu")
    assert ranks is not None
    called, received = fmean(r.called for r in ranks), fmean(r.received for r in ranks)
    first = [ranks[0].peaks[phase] for phase in PHASES]
    others = [max(rank.peaks[phase] for rank in ranks[1:]) for phase in PHASES]
    ratio = max(ours / theirs for ours, theirs in zip(first, others, strict=True))
    errors = plan.traffic_bytes / received - 1, plan.peak_bytes / max(*first, *others) - 1
    peaks = [f"{a / 2**30:.2f}, {b / 2**30:.2f}" for a, b in zip(first, others, strict=True)]
    cells = [
        *(f"{size / 2**20:,.0f}" for size in (plan.traffic_bytes, called, received)),
        f"{errors[0]:+.1%}",
        *peaks,
        f"{plan.peak_bytes / 2**30:.2f}",
        f"{errors[1]:+.0%}",
        f"{ratio:.2f}",
    ]
    print(f"| `{case}` | {' | '.join(cells)} |", flush=True)
    return max(map(abs, errors)) <= _TOLERANCE and ratio <= _RANK_0_RATIO


def main(cases: list[str]) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"No case {min(unknown)!r}. Choose from: {', '.join(CASES)}.")
    # torch then asks for huge pages, which spares most page faults and saves no memory.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    columns = ["Case", "Planned, MiB", "Calls", "Sockets", "Error", *map(str.title, PHASES)]
    columns += ["Planned, GiB", "Error", "Rank 0"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    if missed := [case for case in cases or CASES if not compare(case)]:
        sys.exit(f"Outside the limits: {', '.join(missed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
