"""The report's stages, and how they share its time."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

from benchmarks.gpu_report import gpu_tests
from benchmarks.gpu_report.inputs import Size, workloads
from benchmarks.gpu_report.markdown import render
from benchmarks.gpu_report.trl_trials import trials
from benchmarks.gpu_report.worker import OUT_OF_TIME, Worker

# A stage has all the time that is left, except these shares of it for the stages after it. The
# profile comes before TRL, because it uses the kernels that Burnish's runs have compiled.
SHARES = {"tests": 0.25, "burnish": 0.37, "profile": 0.08, "trl": 0.30}
WORKLOADS = ("grpo", "decode", "sft", "dpo", "sft-7b", "hybrid")
STAGES = (*SHARES, "sync")  # The last has time of its own, since each server takes long to start.
# Each server, route, and whether an adapter is trained.
ROUTES = (
    *(("vllm", route, False) for route in ("ipc", "nccl", "disk")),
    *(("sglang", route, False) for route in ("ipc", "nccl", "disk", "http")),
    ("vllm", "disk", True),
    ("sglang", "http", True),
)
_SECONDS_PER_ROUTE = 360.0
_COMPARED = ("grpo", "sft", "dpo", "hybrid")
_WARMED_UP = ("grpo", "sft", "dpo", "sft-7b")  # One layer stands for all of theirs.
# No job may take more of its stage's time while others wait, so that one that hangs spares them.
_JOB_SHARE = 0.6
_RELEASE_SECONDS = 10.0
_JOBS = "benchmarks.gpu_report.jobs"


class Report:
    def __init__(
        self, size: Size, names: Sequence[str], scratch: Path, output: Path, log: TextIO
    ) -> None:
        self.results: dict[str, Any] = {}
        self._size, self._names, self._scratch, self._output = size, names, scratch, output
        self._workloads, self._log = workloads(size, scratch), log
        self._worker = Worker(log)

    def run(self, stages: Sequence[str], seconds: float) -> None:
        started, end = time.monotonic(), time.monotonic() + seconds
        stages = [stage for stage in stages if stage in SHARES]
        unit = seconds / (sum(SHARES[stage] for stage in stages) or 1)
        deadlines = {
            stage: end - unit * sum(SHARES[later] for later in stages[index + 1 :])
            for index, stage in enumerate(stages)
        }
        try:
            if "tests" in stages:
                self._set_up_during_tests(stages, deadlines.pop("tests"), end)
            else:
                self._set_up(stages, end)
            if "error" not in self.results["setup"]:
                for stage, deadline in deadlines.items():
                    getattr(self, f"_{stage}")(deadline)
        finally:
            self._worker.end()
        self._record(self.results, "seconds", round(time.monotonic() - started))

    def sync(self, programs: Mapping[str, str | None], environment: Mapping[str, str]) -> None:
        """Try each route of the servers that have a program. `environment` shows every GPU."""
        started, results = time.monotonic(), self.results.setdefault("sync", {})
        self._worker, size = Worker(self._log, environment), self._size
        for server, route, lora in ROUTES:
            key = f"{server}, {'an adapter' if lora else 'all weights'} by {route}"
            if not programs[server]:
                self._record(results, key, {"skipped": f"no program; give --{server}"})
            elif size.device != "cuda" and route in ("ipc", "nccl"):
                self._record(results, key, {"skipped": "it needs CUDA"})
            else:
                engine = {"name": server, "command": programs[server], "sync": route}
                arguments = self._workloads["grpo"].model, size.device, size.precision, engine, lora
                try:
                    deadline = time.monotonic() + _SECONDS_PER_ROUTE
                    self._measure(results, key, deadline, "sync", *arguments)
                finally:
                    self._worker.end()
        seconds = self.results["seconds"] + round(time.monotonic() - started)
        self._record(self.results, "seconds", seconds)

    def _set_up(self, stages: Sequence[str], deadline: float) -> None:
        large = "sft-7b" in self._names and "burnish" in stages
        models = {name: s for name, s in self._size.models.items() if large or name != "7b"}
        size = replace(self._size, models=models)
        self._measure(self.results, "setup", deadline, "prepare", size, self._scratch)

    def _set_up_during_tests(self, stages: Sequence[str], deadline: float, end: float) -> None:
        """Only this overlaps with the tests. All that is timed has the GPU to itself."""
        tests, record = Worker(self._log), self._output / "tests.jsonl"
        record.unlink(missing_ok=True)
        tests.start(f"{gpu_tests.__name__}:run", self._size.tests, record)
        try:
            self._set_up(stages, end)
            if "burnish" in stages and "error" not in self.results["setup"]:
                trained = [self._workloads[name] for name in self._names if name in _WARMED_UP]
                arguments = trained, self._size.precision
                self._measure(self.results, "warm_up", deadline, "warm_up", *arguments)
            result = tests.result(deadline)
        finally:
            tests.end()
        self._record(self.results, "tests", result | {"outcomes": gpu_tests.outcomes(record)})

    def _burnish(self, deadline: float) -> None:
        results, longest = self.results.setdefault("burnish", {}), _longest_job(deadline)
        for name in self._names:
            job, work = ("decode", "grpo") if name == "decode" else ("train", name)
            limit = deadline if name == self._names[-1] else longest()
            self._measure(results, name, limit, job, self._workloads[work], self._size.precision)

    def _profile(self, deadline: float) -> None:
        arguments = self._workloads["grpo"], self._size.precision
        self._measure(self.results, "profile", deadline, "profile", *arguments)

    def _trl(self, deadline: float) -> None:
        """Every workload has its first trial before any has its second."""
        self._worker.end()  # Burnish has changed the allocator's settings in this one.
        results, longest = self.results.setdefault("trl", {}), _longest_job(deadline)
        compared = [self._workloads[name] for name in self._names if name in _COMPARED]
        rounds = zip_longest(*([(work, each) for each in trials(work)] for work in compared))
        for workload, settings in (trial for round_ in rounds for trial in round_ if trial):
            runs = results.setdefault(workload.name, {})
            if workload.method == "grpo":
                workload = replace(
                    workload, steps=1
                )  # Each takes many seconds, and they are alike.
            if settings.compiled:
                self._worker.end()  # Liger's patches outlast a model.
            self._measure(runs, str(settings), longest(), "train_trl", workload, settings)
            if settings.liger and runs[str(settings)].get("error") not in (None, OUT_OF_TIME):
                plain = replace(settings, liger=False)
                self._measure(runs, str(plain), longest(), "train_trl", workload, plain)

    def _measure(
        self, results: dict[str, Any], key: str, deadline: float, job: str, *arguments: Any
    ) -> None:
        label = f"{job} ({key})" if job.startswith(("train", "sync")) else job
        print(f"\n=== {label}", file=self._log, flush=True)
        started = time.monotonic()
        self._release_memory()
        result = self._worker.run(deadline, f"{_JOBS}:{job}", *arguments)
        seconds = round(time.monotonic() - started)
        self._record(results, key, result | {"job_seconds": seconds})
        print(f"{label}: {result.get('error', 'done')} ({seconds} s)", flush=True)

    def _release_memory(self) -> None:
        """A process that still holds the GPU's memory after a job is not used for the next."""
        if self._worker.is_running:
            deadline = time.monotonic() + _RELEASE_SECONDS
            if not self._worker.run(deadline, f"{_JOBS}:release_memory").get("is_clear"):
                self._worker.end()

    def _record(self, results: dict[str, Any], key: str, result: Any) -> None:
        results[key] = result
        texts = {"json": json.dumps(self.results, indent=1), "md": render(self.results)}
        for ending, text in texts.items():
            (draft := self._output / "draft").write_text(text + "\n")
            draft.replace(self._output / f"report.{ending}")


def _longest_job(deadline: float) -> Callable[[], float]:
    seconds = _JOB_SHARE * (deadline - time.monotonic())
    return lambda: min(deadline, time.monotonic() + seconds)
