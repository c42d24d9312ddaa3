"""How a job did: its held-out scores, and what it warned of."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.evaluation.intervals import Estimate, estimates_in, is_proportion
from burnish.server.job_files import Record
from burnish.server.jobs import JobRecord
from burnish.server.workspace import Workspace
from burnish.storage.summary import STOPPED_EARLY, eval_metrics_of, find_run, held_out_scores
from burnish.utils.console import WARNING_PREFIX

_HEADLINES = ("accuracy", "reward", "teacher_divergence", "loss")
_MAX_WARNINGS = 20


def summarize(workspace: Workspace, job: JobRecord) -> dict[str, Any]:
    folder = workspace.folder(job)
    manifest = run.manifest if (run := find_run(folder.run.path)) else {}
    held_out = manifest.get("data", {}).get("eval", {})
    logged = (workspace.redactor.hide(text, job.snapshots) for text in _warnings_in(folder.log))
    return _scores(workspace.metrics(job), job.status == "completed") | {
        "rows": held_out.get("rows"),
        "rows_hash": held_out.get("fingerprint"),
        "stopped_early": workspace.redactor.hide(manifest.get(STOPPED_EARLY, "")),
        "warnings": [*dict.fromkeys([*job.warnings, *logged])],
    }


def _scores(lines: list[Record], has_result: bool) -> dict[str, Any]:
    """Return the scores of the delivered model, or else the latest. The main one is first."""
    if not lines:
        return {"scores": [], "step": None}
    evaluated = (line["step"] for line in reversed(lines) if eval_metrics_of(line))
    found = held_out_scores(lines, None if has_result else next(evaluated, None))
    stages = {"before": found.before, "after": found.after, "test": found.test}
    names = dict(estimates_in(found.after or found.before)) | dict(estimates_in(found.test))
    scores = [
        {"name": name, "is_percent": is_proportion(name)}
        | {
            stage: estimate.as_json()
            for stage, metrics in stages.items()
            if f"{name}_low" in metrics and (estimate := Estimate.from_metrics(metrics, name))
        }
        for name in dict.fromkeys([*(name for name in _HEADLINES if name in names), *names])
    ]
    return {"scores": scores, "step": found.step if found.after or found.test else None}


def _warnings_in(log: Path) -> Iterator[str]:
    """Yield the first of each kind, since one that names its step may come in every step."""
    first: dict[str, str] = {}
    counts: Counter[str] = Counter()
    with suppress(FileNotFoundError), log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith(WARNING_PREFIX):
                text = line.removeprefix(WARNING_PREFIX).rstrip()
                first.setdefault(kind := re.sub(r"\d+", "", text), text)
                counts[kind] += text != first[kind]
    for kind, text in [*first.items()][:_MAX_WARNINGS]:
        yield f"{text} The log has {counts[kind]:,} more like this." if counts[kind] else text
    if len(first) > _MAX_WARNINGS:
        yield f"The log has {len(first) - _MAX_WARNINGS:,} other warnings."
