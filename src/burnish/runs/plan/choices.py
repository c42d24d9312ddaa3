"""Settle the settings that depend on memory, for a run that begins or is resumed."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.config import Recipe
from burnish.config.overrides import with_settings
from burnish.runs.plan.memory import MemoryPlanner, asked_sizes
from burnish.runs.plan.plan import Plan
from burnish.runs.plan.suggestions import fit_or_refuse
from burnish.runs.plan.warnings import disk_warnings
from burnish.trainer.sizes import SAVINGS
from burnish.utils.console import format_gib

log = logging.getLogger(__name__)


class Settled(NamedTuple):
    recipe: Recipe
    """The plan's recipe with the choices filled in."""
    choices: dict[str, Any]
    """The settings that were `auto`, by their keys."""
    headroom: int
    """The bytes of its device that a process is predicted to leave free."""


def settle(plan: Plan, earlier: Mapping[str, Any]) -> Settled:
    """Make the choices, or refuse a run that cannot fit. `earlier` is a resumed run's manifest."""
    planner = MemoryPlanner.of(plan)
    same_room = earlier and earlier["hardware"]["device"] == plan.recipe.device
    limit = plan.recipe.train.max_memory
    if same_room and earlier["recipe"]["train"].get("max_memory") == limit:
        stored = {f"train.{name}" for name in earlier["recipe"]["train"]}
        newer = dict.fromkeys(SAVINGS.keys() - stored, False)  # The run began without them.
        kept = planner.keeping(newer | earlier["choices"])
        planner = kept if kept.choose().fits else planner
    memory = fit_or_refuse(planner)
    for warning in disk_warnings(plan, planner.disk_bytes()) if not earlier else ():
        log.warning(warning)
    chosen = {key: memory.sizes[key] for key, value in asked_sizes(plan).items() if value == "auto"}
    if added := [text for key, text in SAVINGS.items() if chosen.get(key)]:
        log.info("To fit in %s, %s.", format_gib(memory.limit), ", and ".join(added))
    return Settled(with_settings(plan.recipe, memory.sizes), chosen, memory.limit - memory.peak)
