"""The plan's estimates beside the manual's step times: python -m benchmarks.time_estimates"""

import re
from pathlib import Path

import torch

import burnish
from benchmarks.random_models import write_if_missing
from benchmarks.run_burnish import recipe_of
from benchmarks.workloads import MODEL, WORKLOADS

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_NAMES = ("addition", "gsm8k", "long", "sft", "dpo", "hybrid", "dense")


def main() -> None:
    torch.set_num_threads(2)  # As in the measurements.
    page = _PAGE.read_text()
    print("| Workload | Estimated step, s | Measured, s | Error |\n|---|---|---|---|")
    for name in _NAMES:
        row = re.search(rf"^\| `{name}`[^|]*\|(?: Burnish \|)? ([\d.]+) \|", page, re.MULTILINE)
        write_if_missing(WORKLOADS[name].model, MODEL)
        estimate = burnish.plan(recipe_of(WORKLOADS[name], "bf16"), samples=0).step_seconds
        print(f"| `{name}` | {estimate:.1f} | {row[1]} | {estimate / float(row[1]) - 1:+.0%} |")


if __name__ == "__main__":
    main()
