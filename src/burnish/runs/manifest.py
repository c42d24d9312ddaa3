"""Describe a run, and decide from two descriptions whether one may continue the other."""

import logging
import math
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

from burnish.config import Recipe
from burnish.config.data import SPLITS
from burnish.config.loader import validate
from burnish.config.recipe import idle_sections
from burnish.config.resume import changes_on_resume, diff_settings
from burnish.config.rewards import reward_identity
from burnish.data import Dataset
from burnish.data.download import REVISIONS_KEY, is_unchanged_legacy_data
from burnish.data.legacy import LEGACY_MODE_KEY
from burnish.data.sources import is_hub_id
from burnish.runs.plan.lora import UNSERVED_KEY
from burnish.runs.plan.plan import Plan
from burnish.storage.summary import REWARD_CHANGES
from burnish.utils.errors import InputError, join_names
from burnish.utils.secrets import env_var_checksums, masked_variables, redact, unredact
from burnish.utils.user_code.fingerprints import is_unchanged

log = logging.getLogger(__name__)

ACCEPT_FLAG = "--accept-changed-reward"
_UNDO = (
    "Undo the change, or set another output. To carry on from the trained weights, give the run "
    "or one of its checkpoints as model.name."
)
_ACCEPT = (
    f"To go on with the changed reward and the same optimizer, add {ACCEPT_FLAG} (in Python, "
    "accept_changed_reward=True). Or undo the change, or set another output."
)
_CHANGED = "or their tokens, changed"
_ONLY_COPIED = (
    " Burnish 0.1 began this run, and read some rows differently. If the data was only copied, "
    "`touch {}` marks it as no newer than the run."
)
_LATER_AUTO = {
    "parallel": ("shard", "cpu_offload", "offload_while_sampling"),
    "engine": ("replicas", "tensor_parallel"),
}
_PACKAGES = ("burnish", "torch", "transformers", "tokenizers", "peft", "numpy", "math-verify")


def describe(plan: Plan) -> dict[str, Any]:
    model, recipe = plan.model, stored_form(plan.recipe)
    parts = {str(split): part for split, part in plan.data.items()} | plan.algorithm.extra_data
    return {
        "versions": {"python": python_version()} | {name: version(name) for name in _PACKAGES},
        "hardware": plan.hardware.describe(),
        "model": {
            "name": recipe["model"]["name"],
            "revision": (model.adapter or model.base).commit,
            "fingerprint": model.fingerprint(),
        },
        "data": {split: _describe_part(part) for split, part in parts.items()},
        "data_modified": {r: p.modified for r, p in parts.items() if p.modified < math.inf},
        LEGACY_MODE_KEY: plan.splits.reading._asdict(),
        UNSERVED_KEY: list(model.unserved),
        "epoch_rows": plan.epoch_rows,
        REVISIONS_KEY: dict(plan.revisions),
        "rewards": plan.rewards.fingerprints,
        "companions": plan.algorithm.fingerprints,
        "steps": plan.steps,
        "recipe": recipe,
        "variables": env_var_checksums(recipe),
    }


def _describe_part(part: Dataset[Any]) -> dict[str, Any]:
    dropped, truncated = (
        {reason: entry["rows"] for reason, entry in part.events(kind).items()}
        for kind in ("dropped", "truncated")
    )
    return {
        "rows": len(part),
        "dropped_overlong": dropped.get("too long", 0),  # Stored references are keyed by it too.
        "dropped": dropped,
        "truncated": truncated,
        "hub_datasets": redact([s.table.name for s in part.shares if is_hub_id(s.table.name)]),
        "fingerprint": part.fingerprint,
    }


def data_key(name: str) -> str:
    """Return the recipe key of a split, or of an algorithm's other data."""
    return f"data.{name}" if name in SPLITS else f"method.{name}.data"


def stored_form(recipe: Recipe) -> dict[str, Any]:
    return redact(recipe.model_dump(mode="json", exclude=set(idle_sections(recipe))))


def stored_recipe(manifest: Mapping[str, Any]) -> Recipe:
    """Read it through the schema, so that a setting added since counts as its default."""
    settings = unredact(manifest["recipe"])
    unset = join_names(masked_variables(settings))
    return validate(
        Recipe, settings, "the run's recipe" + f", which needs {unset} set" * bool(unset)
    )


def earlier_choices(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a run chose. One that began before a setting had `auto` chose what it used."""
    recipe = manifest["recipe"]
    used: dict[str, Any] = {}
    for name in {"tiled_feed_forward", "offload_activations"} - recipe["train"].keys():
        used[f"train.{name}"] = False
    if "expert" not in recipe.get("parallel", {}):
        used |= {"parallel.expert": 1, "parallel.frozen_shards": 1}
        for section, names in _LATER_AUTO.items():
            stored = recipe.get(section, {})
            used |= {f"{section}.{name}": stored[name] for name in names if name in stored}
    return used | manifest["choices"]


def check_resumable(
    earlier: Mapping[str, Any],
    now: Mapping[str, Any],
    folder: Path,
    advice: str | None = None,
    accept_changed_reward: bool = False,
) -> list[str]:
    """Refuse changes that would make the run a mixture of two experiments; note the others.

    Return the changes to its reward that were accepted.
    """
    sums = earlier.get("variables", {})
    moved = {name for name, value in now["variables"].items() if sums.get(name, value) != value}
    before = unredact(stored_form(stored_recipe(earlier)), moved)
    changed = changes_on_resume(before, unredact(now["recipe"]), earlier_choices(earlier))
    longer = now["steps"] > earlier["steps"]
    refused = {c.key: str(c) for c in changed if not c.allowed(longer)}
    anew = _read_anew(earlier, now, folder)
    if all(map(_is_of_the_reward, refused)):  # Other settings change the inputs as a consequence.
        inputs = _changed_inputs(earlier, now)
        refused = {key: text for key, text in inputs if key not in anew} | refused
    only_the_reward = all(map(_is_of_the_reward, refused))
    may_be_copied = REVISIONS_KEY not in earlier and any(
        _CHANGED in text for text in refused.values()
    )
    if refused and not (only_the_reward and accept_changed_reward):
        raise InputError(
            f"{folder} holds a run that began differently, so it cannot be resumed:\n  "
            + "\n  ".join(refused.values())
            + f"\n{advice or (_ACCEPT if only_the_reward else _UNDO)}"
            + _ONLY_COPIED.format(folder / "manifest.json") * may_be_copied
        )
    for text in ({change.key: str(change) for change in changed} | refused).values():
        log.info("Changed since the run began: %s.", text)
    for key, counts in anew.items():
        log.warning(
            "%s: the rows give other tokens than when the run began (%s). Burnish now reads some "
            "rows differently, and no file of theirs is newer than the run, so it goes on. Its "
            "scores do not compare with earlier ones.",
            key,
            counts,
        )
    if longer and now["recipe"]["optimizer"]["schedule"] != "constant":
        log.warning(
            "The schedule now stretches over %d steps, so the learning rate rises.", now["steps"]
        )
    for part in ("hardware", "versions"):
        for change in diff_settings(earlier[part], now[part]):
            log.warning("The run will not repeat bit for bit, because of a change in %s.", change)
    return redact(list(refused.values()))


def reward_changes(
    earlier: Mapping[str, Any], accepted: list[str], step: int
) -> list[dict[str, Any]]:
    """List each change with the last step that was trained before it. The run resumes at `step`."""
    if not step:
        return []
    entries = [past | {"step": min(past["step"], step)} for past in earlier.get(REWARD_CHANGES, ())]
    return [*entries, {"step": step, "changes": accepted}] if accepted else entries


def _is_of_the_reward(key: str) -> bool:
    return key.partition(".")[0] == "reward"


def _read_anew(earlier: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Return the row counts of each setting whose unchanged files are now read differently."""
    found = {}
    for split, part in now["data"].items():
        old = earlier["data"].get(split, part)
        is_other = (old["rows"], old["fingerprint"]) != (part["rows"], part["fingerprint"])
        if is_other and is_unchanged_legacy_data(
            now["data_modified"].get(split, math.inf), earlier, folder
        ):
            key = data_key(split)
            found[key] = f"{old['rows']} rows -> {part['rows']} rows"
    return found


def _changed_inputs(
    earlier: Mapping[str, Any], now: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield the key of each setting whose files have changed, and that change in words."""
    recipe = now["recipe"]
    if earlier["model"]["fingerprint"] != now["model"]["fingerprint"]:
        yield "model.name", f"model.name: the files of {recipe['model']['name']} changed"
    for split, part in now["data"].items():
        old = earlier["data"].get(split, {"rows": 0, "fingerprint": ""})
        same = (old["rows"], old["fingerprint"]) == (part["rows"], part["fingerprint"])
        if not same and split in SPLITS:  # The algorithm fingerprints its other data itself.
            origin = recipe["data"].get(split) or recipe["data"]["train"]
            counts = f"{old['rows']} rows -> {part['rows']} rows"
            yield (f"data.{split}", f"data.{split}: the rows of {origin}, {_CHANGED} ({counts})")
    codes = zip(
        unredact(recipe.get("reward", [])),
        earlier["rewards"].values(),
        now["rewards"].values(),
        strict=False,
    )
    for index, (spec, stored, code) in enumerate(codes):
        if not is_unchanged(stored, code):
            yield f"reward.{index}", f"reward: the contents of {reward_identity(spec)} changed"
    for key, stored in earlier.get("companions", {}).items():
        if not is_unchanged(stored, now["companions"].get(key, "")):
            # An environment or an agent may score, so its code counts as a reward's.
            yield (
                f"reward.{key}" if key in ("environment", "agent") else key,
                f"{key}: what it names changed",
            )
