"""Check a recipe against its model, data and rewards, and settle what it leaves open."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.data import ProblemSet, load_problems
from burnish.data.sources import Role
from burnish.errors import InputError
from burnish.learner import Schedule
from burnish.model import Hardware, ModelSource, choose_hardware, open_model
from burnish.model.configuring import context_length
from burnish.recipe import Recipe
from burnish.rewards import Rewards
from burnish.runs import check_starting_point
from burnish.sampling import SamplingSettings

_DEFAULT_RATES = {"full": 2e-6, "lora": 2e-5}
_DEFAULT_NEW_TOKENS = 512
_LENGTH_WITHOUT_CONTEXT = 8192


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """Resolved, but for the sizes that depend on the loaded model."""
    source: ModelSource
    hardware: Hardware
    data: Mapping[Role, ProblemSet]
    rewards: Rewards
    sampling: SamplingSettings
    steps: int
    schedule: Schedule

    @property
    def longest_prompt(self) -> int:
        return max(len(p.tokens) for part in self.data.values() for p in part.problems)

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompt + self.sampling.max_new_tokens


def make_plan(recipe: Recipe, earlier: Mapping[str, Any]) -> Plan:
    """`earlier` is the manifest of the run being resumed, whose choices hold; or empty."""
    choices = earlier.get("choices", {})
    precision = choices.get("precision", "auto") if recipe.precision == "auto" else recipe.precision
    hardware = choose_hardware(recipe.device, precision)
    rewards = Rewards(recipe.reward)
    check_starting_point(Path(recipe.model.name).expanduser())
    same_model = earlier and earlier["model"]["name"] == recipe.model.name
    source = open_model(recipe.model, earlier["model"]["revision"] if same_model else None)
    max_length, max_new_tokens = _lengths(recipe, source)
    data = _load_data(recipe, source, max_length - max_new_tokens)
    for part in data.values():
        rewards.check(part.problems)
    sampling = SamplingSettings(
        **recipe.sampling.model_dump() | {"max_new_tokens": max_new_tokens},
        stop_ids=source.stop_ids,
    )
    steps = _steps(recipe, len(data["train"].problems))
    schedule = _schedule(recipe, steps, choices.get("warmup_updates"))
    resolved = with_settings(
        recipe,
        {
            "model": source.settings,
            "method.overlong_buffer": _overlong_buffer(recipe, max_new_tokens),
            "sampling.max_new_tokens": max_new_tokens,
            "train.max_length": max_length,
            "train.epochs": None if recipe.train.steps else recipe.train.epochs or 1.0,
            "optimizer.lr": schedule.peak,
            "device": hardware.device.type,
            "precision": hardware.precision,
        },
    )
    return Plan(resolved, source, hardware, data, rewards, sampling, steps, schedule)


def with_settings(section: Any, settings: Mapping[str, Any]) -> Any:
    """A copy of a recipe with the given dotted keys set."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        inner = with_settings(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: inner})
    return section


def _lengths(recipe: Recipe, source: ModelSource) -> tuple[int, int]:
    context, limit = context_length(source.config), recipe.sampling.max_new_tokens
    length = recipe.train.max_length
    if length == "auto":
        length = context or _LENGTH_WITHOUT_CONTEXT
    if context and length > context:
        raise InputError(
            f"train.max_length: {length} is beyond the model's context of {context} tokens. "
            f"Set it to {context} or less."
        )
    if limit == "auto":
        limit = max(1, min(_DEFAULT_NEW_TOKENS, length // 2))
    if limit >= length:
        raise InputError(
            f"sampling.max_new_tokens: {limit} leaves no room for a prompt in the model's context "
            f"of {length} tokens. Lower it."
        )
    return length, limit


def _load_data(recipe: Recipe, source: ModelSource, room: int) -> dict[Role, ProblemSet]:
    settings, tokenizer = recipe.data, source.tokenizer
    data: dict[Role, ProblemSet] = {
        "train": load_problems(settings.train, "train", settings.columns, tokenizer, room)
    }
    if settings.eval is not None:
        held_out = load_problems(settings.eval, "eval", settings.columns, tokenizer, room)
        data["eval"] = replace(held_out, problems=held_out.problems[: recipe.eval.limit])
    vocabulary = source.config.get_text_config().vocab_size
    for problem in (problem for part in data.values() for problem in part.problems):
        if max(problem.tokens) >= vocabulary:
            raise InputError(
                f"{problem.place}: the tokenizer makes token {max(problem.tokens)} of this prompt, "
                f"but the model knows only {vocabulary} tokens. Check model.tokenizer."
            )
    return data


def _steps(recipe: Recipe, rows: int) -> int:
    per_epoch = math.ceil(rows / recipe.train.batch_size)
    return recipe.train.steps or max(1, _round_up((recipe.train.epochs or 1) * per_epoch))


def _schedule(recipe: Recipe, steps: int, earlier_warmup: int | None) -> Schedule:
    settings, updates = recipe.optimizer, steps * recipe.method.updates
    default_rate = _DEFAULT_RATES["lora" if recipe.model.lora else "full"]
    peak = default_rate if settings.lr == "auto" else settings.lr
    warmup = settings.warmup_steps or _round_up(settings.warmup_ratio * updates)
    # A run that is extended does not warm up again.
    warmup = warmup if earlier_warmup is None else earlier_warmup
    return Schedule(peak, updates, warmup, settings.schedule, settings.min_lr_ratio)


def _round_up(value: float) -> int:
    return math.ceil(round(value, 9))  # 0.07 * 100 is a little over 7.


def _overlong_buffer(recipe: Recipe, max_new_tokens: int) -> int:
    buffer = recipe.method.buffer_tokens(max_new_tokens)
    if buffer > max_new_tokens:
        raise InputError(
            f"method.overlong_buffer: {buffer} exceeds sampling.max_new_tokens ({max_new_tokens}), "
            "so every response would be penalised. Lower it."
        )
    return buffer
