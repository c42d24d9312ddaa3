"""Find a change that would make a run much faster, but that `auto` may not make by itself."""

from collections.abc import Iterator

from burnish.config.engine import EngineConfig
from burnish.runs.plan.changes import Change, changes_to_auto, follow, other_engine
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.report import as_overrides
from burnish.runs.plan.search import Choice, is_short_of_cache
from burnish.utils.console import pluralize

_MUCH_FASTER = 1.5
_SERVING_FRACTIONS = (0.25, 0.5, 0.75)


def speed_warnings(planner: MemoryPlanner, choice: Choice) -> Iterator[str]:
    """Yield the one with the greatest gain, if any."""
    if not (choice.memory.fits and planner.on_gpus):
        return
    gains = {
        words: choice.duration.step / other.duration.step
        for words, change in (*_on_these_gpus(planner, choice), *_on_own_nodes(planner))
        for _, other in follow(planner, [change])
        if other.memory.has_room
    }
    if gains and gains[best := max(gains, key=gains.__getitem__)] >= _MUCH_FASTER:
        yield f"With {best}, a step is estimated to be {gains[best]:.1f} times as fast."


def _on_these_gpus(planner: MemoryPlanner, choice: Choice) -> Iterator[tuple[str, Change]]:
    # GPUs of their own help servers only if they would be idle, or if sampling overlaps training.
    may_move = planner.machine.gpus > planner.per_node or planner.recipe.engine.samples_ahead
    changes = [
        c for c in changes_to_auto(planner) if may_move or "engine.devices" not in c.settings
    ]
    # A run may fit only by leaving the local engine next to no cache.
    if planner.steps.group and not planner.servers and is_short_of_cache(choice):
        changes.append(other_engine(planner))
    return ((as_overrides(change.settings), change) for change in changes)


def _on_own_nodes(planner: MemoryPlanner) -> Iterator[tuple[str, Change]]:
    """Burnish starts servers only on the first node. The user can start them on any."""
    target, engine, per_node = planner.plan.target, planner.recipe.engine, planner.per_node
    if not (target and planner.servers and engine.starts_servers):
        return
    nodes = target.gpus // per_node if planner.parallel.processes > per_node else 0
    for count in sorted({int(fraction * nodes) for fraction in _SERVING_FRACTIONS} - {0}):
        processes = {"parallel.processes": (nodes - count) * per_node}
        lag = {} if engine.samples_ahead else {"engine.lag": 1}
        theirs = EngineConfig(
            name=engine.name,
            url=[f"http://server-{n}.invalid" for n in range(count)],  # They are only counted.
            lag=engine.lag or len(lag),
            max_staleness=engine.max_staleness,
        )
        servers = f"your own servers on {pluralize(count, 'other node')} as engine.url"
        words = f"{as_overrides(processes | lag)} and {servers}"
        yield words, Change(processes | {"engine": theirs})
