"""Turn overrides with several values into a study's arms, and choose what ranks them."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import xxhash

from burnish.config import Recipe, RecipeSource, load_recipe
from burnish.config.loader import read_source
from burnish.config.overrides import assign, parse_override
from burnish.config.study import Study, load_study
from burnish.storage.summary import EVAL_PREFIX
from burnish.utils.errors import InputError, did_you_mean
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)

_HOLD_OUT = {"data.eval_ratio": 0.1, "eval.limit": 1000}
_RL_METRICS = ("eval_reward", "eval_accuracy", "eval_teacher_divergence")
_LONGEST_NAME = 54


class Grid(NamedTuple):
    study: Study
    """It has no tasks, since each run scores itself."""
    metric: str
    """Its name in metrics.jsonl."""
    of_task: bool


def load_grid(
    source: RecipeSource, overrides: Iterable[str], metric: str | None, workers: int | None
) -> Grid:
    _, name, base = read_source(source)
    words = [overrides] if isinstance(overrides, str) else overrides
    given = {word.partition("=")[0]: split_values(word) for word in words}
    outputs = [parse_override(word)[1] for word in given.pop("output", [])]
    seeds = [parse_override(word)[1] for word in given.pop("train.seed", [])]
    axes = [values for values in given.values() if len(values) > 1]
    if len(outputs) > 1:
        raise InputError("output: it is the sweep's folder, so give only one.")
    if not axes:
        raise InputError("Give a setting several values, like optimizer.lr=1e-5,1e-4,1e-3.")
    for (word,) in (values for values in given.values() if len(values) == 1):
        assign(base, *parse_override(word))
    arms = {_name(settings): settings for settings in product(*axes)}
    recipes = [load_recipe(base, settings) for settings in arms.values()]
    first = recipes[0]
    metric = EVAL_PREFIX + metric.removeprefix(EVAL_PREFIX) if metric else first.eval.best
    of_task = (metric or "").startswith(tuple(f"eval_{task.slug}_" for task in first.eval.tasks))
    if not (of_task or any(recipe.data.has("eval") for recipe in recipes)):
        log.info("The recipe has no held-out rows, so a tenth of data.train is held out.")
        for key, value in _HOLD_OUT.items():
            assign(base, key, value)
    base.pop("output", None)
    (base.get("train") or {}).pop("seed", None)
    study = {
        "recipe": base,
        "arms": arms,
        "seeds": seeds or [first.train.seed],
        "workers": "auto" if workers is None else workers,
        "output": outputs[0] if outputs else f"sweeps/{name or 'sweep'}",
    }
    unmeasured = load_study(study).model_copy(update={"tasks": [], "checkpoints": []})
    return Grid(unmeasured, metric if metric and of_task else _metric(recipes, metric), of_task)


def split_values(override: str) -> list[str]:
    """Return an override for each value. A comma in brackets, quotes or a sentence is kept."""
    key, equals, text = override.partition("=")
    values: dict[str, str] = {}
    pending: list[str] = []
    for piece in (pieces := re.split(r",(?!\s)", text)):
        pending.append(piece)
        word, value = key + equals + ",".join(pending), None
        with suppress(InputError):  # Its bracket or quote is still open.
            value = repr(parse_override(word)[1])
        if value in values or (value and len(pieces) > 1 and not any(pending)):
            raise InputError(f"{key}: a value is empty or repeated in {text}.")
        if value:
            values[value], pending = word, []
    return [override] if pending else [*values.values()]


def _name(settings: Sequence[str]) -> str:
    """Name a folder by the values, so that a longer sweep finds the runs of a shorter one."""
    values: Mapping[str, Any] = dict(map(parse_override, settings))
    name = redact("_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items()))
    safe = re.sub(r"[^\w.+-]+", "-", name)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{xxhash.xxh32_hexdigest(repr(values).encode())}"


def _metric(recipes: Sequence[Recipe], asked: str | None) -> str:
    first, method = recipes[0], recipes[0].method
    known = [*(method.held_out_metrics or _RL_METRICS)]
    if asked and asked not in known:
        raise InputError(f"metric: these runs have no {asked}. {did_you_mean(asked, known)}")
    if method.samples:
        metric = asked or (known[0] if first.reward or first.multi_turn else known[-1])
        varies = any(_scorer(recipe, metric) != _scorer(first, metric) for recipe in recipes)
        if any(_eval_sampling(recipe) != _eval_sampling(first) for recipe in recipes):
            raise InputError(
                "eval.temperature: the arms would sample their held-out responses in different "
                "ways, which alone changes their scores. Set it, to 0 if top_p or top_k is swept."
            )
    else:  # A preference loss depends on settings such as beta, and the ranking of a pair does not.
        unlike = method.row_kind != "text" and any(r.method != method for r in recipes)
        metric = asked or ("eval_accuracy" if unlike else "eval_loss")
        varies = unlike and metric != "eval_accuracy"
    if varies:
        raise InputError(
            f"metric: the swept settings change what {metric} means, so it cannot rank them. "
            "Rank by eval_accuracy, or by a metric of one of eval.tasks."
        )
    return metric


def _scorer(recipe: Recipe, metric: str) -> Any:
    """Return the settings that say what an RL metric measures."""
    if metric == "eval_teacher_divergence":
        return recipe.method.model_dump(include={"teacher", "divergence", "jsd_weight"})
    return recipe.reward if metric == "eval_reward" else None


def _eval_sampling(recipe: Recipe) -> Any:
    sampling, own = recipe.sampling, recipe.eval.temperature
    temperature = sampling.temperature if own is None else own
    return temperature and (temperature, sampling.top_p, sampling.top_k or None)
