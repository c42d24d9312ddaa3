"""Suggest the fewest changes that make a run fit, and prefer those that keep what it learns."""

from dataclasses import replace

from burnish.runs.plan.changes import Advice, Change, follow, layout_changes, learning_changes
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.report import as_overrides
from burnish.runs.plan.search import Choice, choose_layout
from burnish.runs.plan.target import USUAL_GPUS
from burnish.trainer.sizes import MemoryPlan
from burnish.utils.console import format_gib
from burnish.utils.errors import InputError

_MOST_GPUS = 256
_HELPFUL = 0.98  # A change must leave no more than this of what is needed.


def fit_or_refuse(planner: MemoryPlanner) -> Choice:
    if not (choice := choose_layout(planner)).memory.fits:
        raise InputError("\n  ".join(suggestions(planner, choice)))
    return choice


def suggestions(planner: MemoryPlanner, choice: Choice) -> list[str]:
    """Return what is wrong, and then changes that together make the run fit, or come nearest."""
    if choice.memory.fits:
        return []
    advice = _one_change(planner) or _several_changes(planner, choice)
    lines = [_shortage(choice), *(_describe(*step) for step in advice)]
    is_solved = bool(advice) and advice[-1][1].memory.fits
    if not is_solved or any(change.alters_learning for change, _ in advice):
        lines[0] += _more_gpus(planner)
    return lines if is_solved else [*lines, "Use a smaller model, or a device with more memory."]


def _shortage(choice: Choice) -> str:
    memory, plan = choice.memory, choice.planner.plan
    if not memory.fits_host:
        return memory.host_shortage
    if memory.engine_shortage and memory.peak <= memory.limit:
        needed, share = format_gib(memory.engine_shortage), choice.recipe.engine.memory_share
        room = format_gib(int(float(share) * choice.planner.machine.device_bytes))
        return f"A server needs over {needed} on each of its GPUs, but its share is {room}."
    device = plan.target.gpu.name if plan.target else plan.recipe.device
    is_set = plan.recipe.train.max_memory == memory.limit
    room = "train.max_memory allows" if is_set else f"the {device} has"
    awake = memory.parts.get("engine", 0) * (memory.serving_peak == memory.peak)
    servers = f", with {format_gib(awake)} for a server" if awake else ""
    needed, limit = format_gib(memory.peak), format_gib(memory.limit)
    return f"The run needs about {needed} of memory{servers}, but {room} {limit}."


def _describe(change: Change, after: Choice) -> str:
    effect = " That changes what is learned." if change.alters_learning else ""
    left = format_gib(after.memory.peak)
    return f"Set {as_overrides(change.settings)}, which leaves {left}.{effect}"


def _more_gpus(planner: MemoryPlanner) -> str:
    count = planner.parallel.processes
    while planner.on_gpus and (count := 2 * count) <= _MOST_GPUS:
        gpus = max(planner.machine.gpus, min(count, USUAL_GPUS))
        more = replace(planner, machine=replace(planner.machine, gpus=gpus))
        for _, found in follow(more, [Change({"parallel.processes": count})]):
            if found.memory.has_room and not found.planner.parallel.cpu_offload:
                return f" It would fit as it is on {count} GPUs, with parallel.processes={count}."
    return ""


def _one_change(planner: MemoryPlanner) -> Advice:
    tried = (follow(planner, [change]) for change in layout_changes(planner))
    return next(filter(_fits, tried), [])


def _several_changes(planner: MemoryPlanner, choice: Choice) -> Advice:
    """Take each change that helps, from the mildest on, and then drop those that are not needed."""
    advice: Advice = []
    changed = planner
    while not choice.memory.fits:
        for change in (*layout_changes(changed), *learning_changes(changed)):
            step = follow(changed, [change])
            if step and _is_nearer(step[0][1].memory, choice.memory):
                break
        else:
            break
        advice, choice = advice + step, step[0][1]
        changed = change.apply(changed, change.settings)
    for change, _ in advice[-2::-1]:
        fewer = follow(planner, [other for other, _ in advice if other is not change])
        if fewer and (_fits(fewer) or not _is_nearer(advice[-1][1].memory, fewer[-1][1].memory)):
            advice = fewer
    return advice


def _fits(advice: Advice) -> bool:
    return bool(advice) and advice[-1][1].memory.fits


def _is_nearer(after: MemoryPlan, before: MemoryPlan) -> bool:
    return after.fits or after.overuse < _HELPFUL * before.overuse
