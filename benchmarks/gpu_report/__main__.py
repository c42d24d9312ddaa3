"""The report's command line."""

import argparse
import os
import shutil
import signal
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gpu_report import ROOT
from benchmarks.gpu_report.inputs import SIZES, has_gsm8k
from benchmarks.gpu_report.markdown import render
from benchmarks.gpu_report.stages import STAGES, WORKLOADS, Report

_PACKAGES = ("torch", "triton", "transformers", "trl", "liger-kernel", "flash-attn", "vllm")
_SERVERS = ("vllm", "sglang")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_report",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--output", type=Path, default=Path("build/gpu-report"), help="the folder for the results")
    add("--stages", nargs="+", choices=STAGES, default=[*STAGES], help="the stages to run")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="the work to time")
    add("--minutes", type=float, default=9.5, help="the time limit, which the stages share")
    add("--size", choices=SIZES, default="full", help="tiny is a rehearsal on the CPU")
    for server in _SERVERS:
        add(
            f"--{server}",
            type=_program,
            default=shutil.which(server),
            help="its program, for the sync stage",
        )
    options = parser.parse_args()
    if options.minutes <= 0:
        parser.error("--minutes must be above 0.")
    if has_gsm8k() and not Path(os.environ["GSM8K"], "train.jsonl").exists():
        parser.error(f"GSM8K is set, but {os.environ['GSM8K']} has no train.jsonl.")
    return options


def set_up_environment(scratch: Path) -> None:
    """Let every child process, and theirs, run this checkout without a network."""
    if has_gsm8k():
        os.environ["GSM8K"] = os.path.abspath(os.environ["GSM8K"])
    os.chdir(ROOT)
    if not _version("burnish"):  # A run's manifest asks for the installed version.
        version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        (record := scratch / f"burnish-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: burnish\nVersion: {version}\n")
        sys.path.append(str(scratch))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}


def has_failed(results: dict[str, Any]) -> bool:
    """A setting of TRL's may fail, and a target may be missed. Burnish's own work must be done."""
    parts = [results.get(key, {}) for key in ("setup", "tests", "profile")]
    outcomes = [outcome for outcome, _ in results.get("tests", {}).get("outcomes", {}).values()]
    jobs = [*results.get("burnish", {}).values(), *results.get("sync", {}).values()]
    return "failed" in outcomes or any("error" in part for part in (*parts, *jobs))


def _program(name: str) -> str:
    if not (found := shutil.which(os.path.expanduser(name))):
        raise argparse.ArgumentTypeError(f"there is no program {name}")
    return os.path.abspath(found)


def _version(package: str) -> str | None:
    return next((found.version for found in distributions(name=package)), None)


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the models are deleted.
    (output := options.output.resolve()).mkdir(parents=True, exist_ok=True)
    stages = [stage for stage in STAGES if stage in options.stages]
    names = [name for name in WORKLOADS if name in options.workloads]
    with TemporaryDirectory() as scratch, (output / "report.log").open("w") as log:
        set_up_environment(Path(scratch))
        every_gpu = dict(os.environ)
        # TRL refuses to run in one process that sees several GPUs.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        report = Report(SIZES[options.size], names, Path(scratch), output, log)
        report.results |= {
            "size": options.size,
            "rows": "GSM8K's own" if has_gsm8k() else "random words in GSM8K's lengths",
            "versions": {package: _version(package) for package in _PACKAGES},
        }
        report.run(stages, 60 * options.minutes)
        if "sync" in stages and "error" not in report.results["setup"]:
            report.sync({server: getattr(options, server) for server in _SERVERS}, every_gpu)
    print(f"\n{render(report.results)}\n\nThe results and the log are in {output}.")
    sys.exit(has_failed(report.results))


if __name__ == "__main__":
    main()
