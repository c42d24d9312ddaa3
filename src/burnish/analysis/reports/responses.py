"""What the models wrote: how long it was, and samples with the base beside the tuned model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from burnish.analysis.episodes.index import EpisodeIndex
from burnish.analysis.episodes.view import episode_view, showcase_sample
from burnish.analysis.reports import plots
from burnish.analysis.reports.components import Cell, Chart, ReportSection
from burnish.analysis.reports.curves import LENGTH_TITLES, curves
from burnish.analysis.reports.episodes import episodes_section
from burnish.analysis.reports.inputs import ReportInputs, ReportRun, RunGroup
from burnish.evaluation.results import TaskResult
from burnish.storage.samples import Record

_Column = tuple[Cell, TaskResult]
"""A model's label, and its result on a task."""

_BASE_COLOR = "#7b8494"
_MAX_SAMPLES, _MAX_UNSCORED = 24, 12
_SHARED_KEYS = (
    *("prompt", "opening", "response", "tool_calls", "messages", "branches", "failure"),
    *("tokens", "stop_reason"),
)


def response_sections(inputs: ReportInputs, episodes: int | None) -> list[ReportSection]:
    lengths = ReportSection("lengths", "Response lengths", charts=[*curves(inputs, LENGTH_TITLES)])
    samples, sets, has_both = ReportSection("samples", "Samples"), [], False
    for (name, _), by_seed in _evaluated(inputs.groups).items():
        lengths.charts += _task_lengths(name, [c for columns in by_seed.values() for c in columns])
        for seed, columns in by_seed.items():
            title = f"{name}, seed {seed}" if len(by_seed) > 1 else name
            sets.append(_side_by_side(title, columns))
            has_both |= {label.color for label, _ in columns} > {_BASE_COLOR}
    if not has_both:
        samples.notes.append(
            "No evaluation holds the base's and the tuned model's responses to the same prompts."
            + ("" if inputs.study else " `burnish eval RUN --task NAME --against base` adds them.")
        )
    by_color: dict[str, list[int]] = defaultdict(list, {_BASE_COLOR: []})
    indexes = {}
    for color, run in [(group.color, run) for group in inputs.groups for run in group.runs]:
        sets.append(_showcase(run, color))
        (index := EpisodeIndex(run.folder.samples.path)).refresh()
        if len(index.entries):
            indexes[run.name], tenth = index, max(1, run.steps // 10)
            by_color[_BASE_COLOR] += _lengths(index, 0, tenth)
            by_color[color] += _lengths(index, max(tenth, run.steps - tenth), run.steps)
    caption = "Gray is the first tenth of the steps, and color the last."
    lengths.charts += _histograms("Lengths in training", by_color, caption)
    samples.data = [sample_set for sample_set in sets if sample_set["cards"]]
    if not lengths.charts:
        lengths.notes.append("No response has been sampled, in training or in an evaluation.")
    return [lengths, samples, *([episodes_section(indexes, episodes)] if indexes else [])]


def _evaluated(groups: Sequence[RunGroup]) -> dict[tuple[str, str], dict[int, list[_Column]]]:
    """Return, by task, rows and seed, each base's result and then each run's best or latest."""
    found: dict[tuple[str, str], dict[int, dict[str, _Column]]] = defaultdict(dict)
    for color, run in [(group.color, run) for group in groups for run in group.runs]:
        base = run.recipe["model"]["name"]
        for evaluation in sorted(run.evaluations, key=lambda e: e.step == run.best_step):
            key = f"run {run.name}" if evaluation.step else f"base {base}"
            label = Cell(run.name, f"step {evaluation.step}", color)
            if not evaluation.step:
                label = Cell("Base", base.rstrip("/").split("/")[-1], _BASE_COLOR)
            for task in evaluation.tasks.values():
                found[task.name, task.rows].setdefault(run.seed, {})[key] = label, task
    return {
        task: {
            seed: sorted(columns.values(), key=lambda column: column[0].color != _BASE_COLOR)
            for seed, columns in by_seed.items()
        }
        for task, by_seed in found.items()
    }


def _task_lengths(name: str, columns: Iterable[_Column]) -> list[Chart]:
    by_color: dict[str, list[int]] = defaultdict(list)
    for label, task in {task.folder: (label, task) for label, task in columns}.values():
        by_color[label.color] += [r["tokens"] for r in task.responses() if r["stop_reason"]]
    return _histograms(f"Lengths on {name}", by_color, "Gray is the base.")


def _histograms(title: str, by_color: Mapping[str, list[int]], caption: str) -> list[Chart]:
    known = {color: lengths for color, lengths in by_color.items() if lengths}
    return [Chart(title, plots.histograms(known), caption)] if known else []


def _lengths(index: EpisodeIndex, after: int, last: int) -> list[int]:
    steps, tokens = index.entries["step"], index.entries["tokens"]
    return tokens[(after < steps) & (steps <= last) & np.isfinite(tokens)].astype(int).tolist()


def _side_by_side(title: str, columns: Sequence[_Column]) -> Record:
    """Show the first problems, and later ones on which a response got no score."""
    total = columns[0][1].counts["problems"]
    first = {(problem, 0) for problem in range(min(total, _MAX_SAMPLES))}
    unscored = {_key(r) for _, task in columns for r in task.responses() if r.get("unscored")}
    added = sorted(unscored - first)[:_MAX_UNSCORED]
    by_key: dict[tuple[int, int], list[Record]] = {key: [] for key in (*sorted(first), *added)}
    for label, task in columns:
        for record in (record for record in task.responses() if _key(record) in by_key):
            by_key[_key(record)].append(_labeled(label, _as_sample(record)))
    cards = [
        {"title": f"Problem {problem}" + f", sample {sample}" * bool(sample), "episodes": episodes}
        for (problem, sample), episodes in by_key.items()
        if episodes
    ]
    caption = f"The first response to the first {len(first)} of {total:,} problems"
    if added:
        caption += f", then {len(added)} of the {len(unscored - first):,} others that have no score"
    return {"title": title, "caption": f"{caption}.", "cards": cards}


def _key(response: Record) -> tuple[int, int]:
    return response["problem"], response["sample"]


def _as_sample(response: Record) -> Record:
    """Return a line of an evaluation's responses in the form of samples.jsonl."""
    own = {key: response.get(key) for key in _SHARED_KEYS}
    own |= {"reward": response["score"], "answer": response.get("reference")}
    if [*(parts := response.get("rewards") or {}).values()] != [response["score"] or 0]:
        own["rewards"] = parts
    if not response["stop_reason"]:
        own |= {"stop_reason": "failure", "failure": f"The prompt is {response['unscored']}."}
    return response.get("logged", {}) | own


def _showcase(run: ReportRun, color: str) -> Record:
    replies = islice(run.folder.showcase, _MAX_SAMPLES)
    label = Cell(run.name, color=color)
    cards = [{"title": "", "episodes": [_labeled(label, showcase_sample(r))]} for r in replies]
    caption = "Replies of the finished model."
    return {"title": f"{run.name}: showcase", "caption": caption, "cards": cards}


def _labeled(model: Cell, sample: Record) -> Record:
    return episode_view(sample) | {"model": list(model)}
