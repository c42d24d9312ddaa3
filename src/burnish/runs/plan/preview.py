"""What `burnish plan` reports: the resolved recipe, and what the data becomes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from burnish.batch import TokenSequence
from burnish.config import Recipe
from burnish.config.data import Split
from burnish.data import Prompt, TokenizedRow
from burnish.data.dataset import quotas
from burnish.runs.manifest import stored_form
from burnish.runs.plan.disk import disk_bytes, staged_bytes
from burnish.runs.plan.episode import play_episode
from burnish.runs.plan.fast_paths import fast_paths
from burnish.runs.plan.machine import network_rate
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import Plan, open_plan
from burnish.runs.plan.report import PlanReport
from burnish.runs.plan.search import Choice, choose_layout
from burnish.runs.plan.speedups import speed_warnings
from burnish.runs.plan.suggestions import suggestions
from burnish.runs.plan.target import Target
from burnish.runs.plan.warnings import (
    data_warnings,
    disk_warnings,
    layout_warnings,
    overview,
    settings_warnings,
)
from burnish.utils.secrets import redact, redact_samples

_CONTEXT_TOKENS, _END_SEQUENCES = 16, 4


def preview(recipe: Recipe, samples: int, load_weights: bool, target: Target | None) -> PlanReport:
    with open_plan(recipe, {}, only_planning=True, target=target) as plan:
        return _report(plan, samples, load_weights)


def _report(plan: Plan, samples: int, load_weights: bool) -> PlanReport:
    planner = MemoryPlanner.of(plan)
    choice, disk, train = choose_layout(planner), disk_bytes(planner), plan.data["train"]
    memory, duration, is_timed = choice.memory, choice.duration, planner.machine.is_known
    rows = [train[plan.order[cursor]] for cursor in range(min(samples, len(train)))]
    first = train[plan.order[0]]
    episode = play_episode(plan, first, load_weights) if isinstance(first, Prompt) else None
    shown = [_sides(row, plan) for row in rows[bool(episode) :] if not plan.recipe.agent]
    if episode and samples:
        shown.insert(0, {"episode": list(episode.trajectory.sequences)})
    warnings = [*data_warnings(plan), *settings_warnings(plan)]
    warnings += [*layout_warnings(choice.planner), *speed_warnings(planner, choice)]
    warnings += disk_warnings(plan, disk)
    staged = {"checkpoint": staged_bytes(choice.planner)} if planner.on_gpus else {}
    deterministic = plan.recipe.train.deterministic
    return PlanReport(
        overview=redact(overview(plan, choice.recipe.parallel.processes)),
        recipe=stored_form(choice.recipe),
        steps=plan.steps,
        data=redact({split: _describe(split, plan) for split in plan.data}),
        warnings=redact(warnings + (episode.warnings if episode else [])),
        samples=redact_samples([list(_sequences(sides, plan)) for sides in shown]),
        peak_bytes=memory.peak,
        memory=memory.parts,
        limit_bytes=memory.limit,
        fits=memory.fits,
        advice=suggestions(planner, choice),
        disk_bytes=disk,
        rewards=redact(episode.rewards if episode else _trials(plan, train[0])),
        episode=redact(episode.lines if episode else []),
        traffic_bytes=duration.traffic.total,
        fast_paths=[
            *fast_paths(planner.policy.shape, plan.hardware, deterministic, plan.elsewhere)
        ],
        target=str(plan.target) if plan.target else None,
        step_seconds=duration.step if is_timed else None,
        seconds=duration.run if is_timed else None,
        step_parts=duration.parts if is_timed else {},
        network_bytes=duration.traffic.between_nodes,
        choices=choice.settings,
        needed_settings=_needed_there(planner, choice) if plan.target else {},
        engine_memory=memory.engine,
        host_memory=memory.host | staged,
    )


def _needed_there(planner: MemoryPlanner, choice: Choice) -> dict[str, Any]:
    """A run knows neither how many GPUs a target has nor its network's speed."""
    processes, machine = choice.recipe.parallel.processes, planner.machine
    needed: dict[str, Any] = {"parallel.processes": processes} if processes > 1 else {}
    if (planner.recipe.train.max_memory or 0) > machine.limit:  # A run would go by the recipe's.
        needed["train.max_memory"] = f"{machine.limit / 2**30:g}GiB"
    if machine.rates.network == network_rate() and planner.recipe.engine.devices != "auto":
        return needed
    usual = replace(machine, rates=machine.rates._replace(network=network_rate()))
    there = replace(planner, machine=usual).with_settings({"parallel.processes": processes})
    return needed if choose_layout(there).settings == choice.settings else needed | choice.settings


def _trials(plan: Plan, row: Any) -> list[str]:
    return plan.rewards.dry_run(row) if plan.algorithm.rollouts else []


def _describe(split: Split, plan: Plan) -> dict[str, Any]:
    part = plan.data[split]
    sources = [{"name": share.table.name, "rows": len(share.rows)} for share in part.shares]
    if weights := [share.weight for share in part.shares if share.weight]:
        counts = quotas(len(part), weights)
        sources = [source | {"rows_an_epoch": n} for source, n in zip(sources, counts, strict=True)]
    return {
        "rows": len(part),
        "tokens": int(part.facts["tokens"].sum(dtype="int64")),
        "trained_tokens": int(part.facts["trained"].sum(dtype="int64")),
        "longest": int(part.facts["longest"].max()),
        "sources": sources,
        "formats": {name: entry["rows"] for name, entry in part.events("format").items()},
        **{kind: part.events(kind) for kind in ("dropped", "truncated", "noted")},
        **({} if split == "train" else {"also_in_train": plan.splits.count_trained_on(split)}),
    }


def _sides(row: TokenizedRow | Prompt, plan: Plan) -> dict[str, list[TokenSequence]]:
    if isinstance(row, Prompt):
        rollouts = plan.algorithm.rollouts
        tokens = rollouts.trajectories.opening(row) if rollouts else row.tokens
        return {"prompt": [TokenSequence(tokens, (False,) * len(tokens))]}
    if row.rejected:
        return {"chosen": list(row.sequences), "rejected": list(row.rejected)}
    is_labeled = plan.recipe.method.row_kind == "labeled"
    label = ("desirable" if row.label else "undesirable") if is_labeled else "text"
    return {label: list(row.sequences)}


def _sequences(sides: dict[str, list[TokenSequence]], plan: Plan) -> Iterator[dict[str, Any]]:
    for label, sequences in sides.items():
        count = len(sequences)
        for number, sequence in enumerate(sequences, start=1):
            # Where each turn repeats all before it, showing them all would take quadratic time.
            if _END_SEQUENCES < number <= count - _END_SEQUENCES:
                continue
            name = f"{label} {number} of {count}" if count > 2 * _END_SEQUENCES else label
            if plan.model.value_head:  # The score is trained, and is read at the last token.
                *context, last = sequence.inputs
                sequence = TokenSequence((*context, last), (*[False] * len(context), True))
            yield {"label": name, "pieces": list(_pieces(sequence, plan.model.tokenizer))}


def _pieces(sequence: TokenSequence, tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Each is decoded after the tokens just before it, since its spacing may depend on them."""
    stop = 0
    for trained, run in groupby((False, *sequence.trained[1:])):
        start, stop = stop, stop + len(list(run))
        first = max(0, start - _CONTEXT_TOKENS)
        before, text = (tokenizer.decode(sequence.tokens[first:end]) for end in (start, stop))
        yield {"text": text[len(before) :], "trained": trained}
