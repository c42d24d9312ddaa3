"""Put the sections together, and fill the template."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from burnish.analysis.episodes import ASSETS as SHARED
from burnish.analysis.reports.components import Cell, ReportSection, ReportTable, is_number
from burnish.analysis.reports.curves import training_section
from burnish.analysis.reports.inputs import ReportInputs, ReportRun, RunGroup, differing_settings
from burnish.analysis.reports.responses import response_sections
from burnish.analysis.reports.scores import scores_section, verdicts_section
from burnish.analysis.reports.sparsity import weights_section
from burnish.runs.result import RunResult
from burnish.utils.console import escape_control, pluralize
from burnish.utils.secrets import redact

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = (*(SHARED / f"{name}.js" for name in ("dom", "format", "episodes")), _ASSETS / "page.js")
_STYLES = (_ASSETS / "page.css", SHARED / "episodes.css")


def render(
    inputs: ReportInputs, weights: bool, trust_remote_code: bool, episodes: int | None
) -> str:
    sections = [
        *([verdicts_section(inputs.study)] if inputs.study else []),
        scores_section(inputs),
        weights_section(inputs, weights, trust_remote_code),
        training_section(inputs),
        *response_sections(inputs, episodes),
        _runs_section(inputs),
    ]
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_sanitize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["redact"] = redact
    script, style = ("".join(p.read_text("utf-8") for p in paths) for paths in (_SCRIPTS, _STYLES))
    script = re.sub(r"^import .*\n", "", script, flags=re.MULTILINE)  # They become one module.
    return environment.get_template("page.html").render(
        inputs=inputs,
        facts=list(_facts(inputs)),
        notes=[*inputs.notes, *_status_notes(inputs)],
        sections=sections,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
        version=version("burnish"),
    )


def _sanitize(value: Any) -> Any:
    """Mask secrets, since a page is passed around, and show control characters."""
    return escape_control(redact(value)) if type(value) is str else value


def _facts(inputs: ReportInputs) -> Iterator[str]:
    recipes = [run.recipe for run in inputs.runs]
    yield from dict.fromkeys(recipe["model"]["name"] for recipe in recipes)
    yield from dict.fromkeys(
        recipe["method"]["name"] + (" with LoRA" if recipe["model"].get("lora") else "")
        for recipe in recipes
    )
    if inputs.study:
        yield pluralize(len(inputs.study.arms), "arm")
        yield pluralize(len(inputs.study.seeds), "seed")
    yield pluralize(inputs.steps, "step")


def _status_notes(inputs: ReportInputs) -> Iterator[str]:
    for run in inputs.runs:
        if run.status != "complete":
            planned = run.folder.manifest["steps"]
            yield f"{run.name} is unfinished ({run.status}), at step {run.steps} of {planned}."
        elif run.best_step not in (None, run.steps):
            yield f"The result of {run.name} is its best step, {run.best_step}."
        yield from (f"{run.name}: {note}" for note in RunResult.read(run.folder).notes)


def _runs_section(inputs: ReportInputs) -> ReportSection:
    headings = ["Run", "Status", "Seed", "Steps", "Precision", "Time in steps", "Hardware"]
    rows = [_run_row(group, run) for group in inputs.groups for run in group.runs]
    section = ReportSection("runs", "Runs", tables=[ReportTable(headings, rows)])
    groups = [group for group in inputs.groups if group.runs]
    if keys := differing_settings([group.runs[0] for group in groups]):
        rows = [
            [Cell(key), *(_setting_cell(g.runs[0].recipe, key) for g in groups)] for key in keys
        ]
        headings = ["Setting", *(group.name for group in groups)]
        section.tables.append(ReportTable(headings, rows, "Settings that differ"))
    return section


def _run_row(group: RunGroup, run: ReportRun) -> list[Cell]:
    seconds = sum(line["seconds"] for line in run.lines if is_number(line.get("seconds")))
    time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
    hardware = run.folder.manifest.get("hardware", {}).get("name", "")
    values = run.status, run.seed, f"{run.steps:,}", run.recipe.get("precision"), time, hardware
    return [Cell(run.name, color=group.color), *(Cell(str(value)) for value in values)]


def _setting_cell(recipe: Any, key: str) -> Cell:
    for name in key.split("."):
        if isinstance(recipe, list) and name.isdecimal():  # One reward, shown whole.
            recipe = recipe[int(name)] if int(name) < len(recipe) else None
            break
        recipe = recipe.get(name) if isinstance(recipe, Mapping) else None
    if recipe is None:
        return Cell("-")
    return Cell(recipe if isinstance(recipe, str) else json.dumps(recipe, ensure_ascii=False))
