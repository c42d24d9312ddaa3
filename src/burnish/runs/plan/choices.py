"""Settle the layout and the sizes, for a run that begins or is resumed."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from burnish.config import Recipe
from burnish.runs.manifest import earlier_choices, stored_recipe
from burnish.runs.plan.disk import disk_bytes
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import Plan
from burnish.runs.plan.report import as_overrides
from burnish.runs.plan.search import LAYOUT_KEYS, Choice, choose_layout, setting
from burnish.runs.plan.suggestions import fit_or_refuse
from burnish.runs.plan.warnings import disk_warnings, layout_warnings
from burnish.trainer.sizes import SAVINGS
from burnish.utils.console import format_gib
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

# The choices were made for these, so if one changes they are made again.
_GROUNDS = {
    *(
        f"parallel.{name}"
        for name in ("processes", "strategy", "sequence", "stage", "reduce_dtype")
    ),
    *("train.max_memory", "engine.name", "engine.starts_servers", *LAYOUT_KEYS),
}


class Settled(NamedTuple):
    recipe: Recipe
    """The plan's recipe with the choices filled in."""
    choices: dict[str, Any]
    """The settings that were `auto`, by their keys."""


def settle(plan: Plan, earlier: Mapping[str, Any]) -> Settled:
    """Make the choices, or refuse a run that cannot fit. `earlier` is a resumed run's manifest."""
    planner = MemoryPlanner.of(plan)
    choice = (_kept(planner, earlier) if earlier else None) or fit_or_refuse(planner)
    on_disk = () if earlier else disk_warnings(plan, disk_bytes(planner))
    for warning in (*layout_warnings(choice.planner), *on_disk):
        log.warning(warning)
    chosen = choice.settings
    if layout := as_overrides({key: chosen[key] for key in _acting(plan) if chosen.get(key)}):
        log.info("The layout is %s.", layout)
    if added := [text for key, text in SAVINGS.items() if chosen.get(key)]:
        log.info("To fit in %s, %s.", format_gib(choice.memory.limit), ", and ".join(added))
    return Settled(choice.recipe, chosen)


def _acting(plan: Plan) -> list[str]:
    """A run from before `auto` has a value for every key, whether or not it acts."""
    recipe = plan.recipe
    acts = {"parallel": recipe.parallel.processes > 1, "engine": recipe.engine.starts_servers}
    return [key for key in LAYOUT_KEYS if acts[key.partition(".")[0]] or "offload" in key]


def _kept(planner: MemoryPlanner, earlier: Mapping[str, Any]) -> Choice | None:
    """Return the run's earlier choices, which decide its rounding, if they still apply and fit."""
    before, now, choices = stored_recipe(earlier), planner.recipe, earlier_choices(earlier)
    layout = {k: choices[k] for k in LAYOUT_KEYS if k in choices and setting(now, k) == "auto"}
    is_changed = any(setting(before, key) != setting(now, key) for key in _GROUNDS - {*layout})
    lacks_gpus = "engine.devices" in layout and max(before.engine.gpus) >= planner.machine.gpus
    if is_changed or lacks_gpus or earlier["hardware"]["device"] != now.device:
        return None
    with suppress(InputError):
        if (choice := choose_layout(planner.with_settings(layout).keeping(choices))).memory.fits:
            return choice
    return None
